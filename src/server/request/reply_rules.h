#pragma once

#include <map>
#include <string>
#include <string_view>

#include "chat/parameters.h"
#include "engine/request.h"
#include "grammar/grammar.h"
#include "server/request/served_model.h"
#include "server/request/tools.h"

namespace tonic {

// A GrammarBuilder that knows a model's tags.
class ReplyRules : public GrammarBuilder {
 public:
  ReplyRules(const ServedModel& model, const Limits& limits)
      : GrammarBuilder(model.vocabulary(limits.vocabulary)), tokenizer_(model.tokenizer) {}

  // Its token, if it is one.
  Rule tag(std::string_view spelling);

  // Markup (chat/markup.h) whose slots for names and keys have been filled.
  Rule markup(std::string_view markup);

  // Any text that does not spell the marker.
  Rule text_without(std::string_view marker);

  // Any tokens up to a tag.
  Rule tokens_without(std::string_view tag);

  bool has_token(std::string_view spelling) const { return tokenizer_.find_token(spelling).has_value(); }

  // Words the builder's errors as those of a parameter.
  template <class MakeRule>
  static Rule blaming(std::string_view parameter, MakeRule make_rule) {
    try {
      return make_rule();
    } catch (const Error& error) {
      refuse_parameter(parameter, fmt::format("cannot be enforced: {}", error.what()));
    }
  }

 private:
  const Tokenizer& tokenizer_;
  std::map<std::string, Rule> texts_without_;
};

// A tool's arguments as a JSON object, which fits the schema if the tool is strict or a call is forced.
Rule json_arguments(ReplyRules& rules, const Tool& tool, const ToolOffer& offer);

// One call, or as many as the offer and the format allow. Not for harmony.
Rule calls_rule(ReplyRules& rules, const CallFormat& format, const ToolOffer& offer);

}  // namespace tonic
