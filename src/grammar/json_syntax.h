#pragma once

// How JSON is written, given the rules for its parts. White space is what people write, but of bounded
// length, since a model that is kept from what it wants to say would otherwise fill the reply with it.

#include <optional>
#include <string_view>
#include <vector>

#include "grammar/rules.h"

namespace tonic {

class JsonSyntax {
 public:
  struct Member {
    Rule name;  // With its quotes.
    Rule value;
    bool required = false;
  };

  explicit JsonSyntax(Rules& rules);

  // These are for the inside of a string. The first allows every spelling of a character; the others only the
  // one of in_json_string().
  Rule characters(int32_t least, int32_t most);
  Rule matching(std::string_view pattern);
  std::optional<Rule> in_format(std::string_view name);

  Rule quoted(Rule inside);

  // Items are `first` in order and then `others`.
  Rule array(std::vector<Rule> first, Rule others, int32_t least, int32_t most);

  // The members in order, and then any number of `others`.
  Rule object(const std::vector<Member>& members, const Member& others);

 private:
  Rule enclosed(std::string_view open, Rule contents, bool may_be_empty, std::string_view close);

  Rules& rules_;
  Rule character_;
  Rule space_;
  Rule comma_;
  Rule colon_;
};

}  // namespace tonic
