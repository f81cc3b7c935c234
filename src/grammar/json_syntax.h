#pragma once

// How JSON is written, given the rules for its parts. White space is what people write, but of bounded
// length, since a model that is kept from what it wants to say would otherwise fill the reply with it.

#include <string_view>
#include <vector>

#include "grammar/rules.h"

namespace tonic {

struct Counts {
  int32_t least = 0;
  int32_t most = kUnbounded;
};

class JsonSyntax {
 public:
  struct Listed {
    Rule member;
    bool required;
  };

  explicit JsonSyntax(Rules& rules);

  // These are for the inside of a string. The first allows every spelling of a character; the second only the
  // one of in_json_string().
  Rule characters(Counts counts);
  Rule matching(std::string_view pattern);

  Rule quoted(Rule inside);

  // In one spelling each.
  Rule any_string() { return quoted(matching("")); }

  // Items are `first` in order and then `others`.
  Rule array(std::vector<Rule> first, Rule others, Counts counts);

  // An array in which no value comes twice.
  Rule set(Rule scalars, Counts counts);

  // The name has its quotes.
  Rule member(Rule name, Rule value);

  // The members in order, and then `other` up to `most_others` times.
  Rule object(const std::vector<Listed>& members, Rule other, int32_t most_others, bool may_be_empty);

 private:
  Rule enclosed(std::string_view open, Rule contents, bool may_be_empty, std::string_view close);

  Rules& rules_;
  Rule character_;
  Rule space_;
  Rule comma_;
  Rule colon_;
};

}  // namespace tonic
