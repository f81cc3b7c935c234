#include "server/request/reply_grammar.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "grammar/grammar.h"

namespace tonic {
namespace {

class ReplyRules {
 public:
  ReplyRules(const ServedModel& model, const Limits& limits)
      : tokenizer_(model.tokenizer), rules_(model.vocabulary(limits.vocabulary)) {}

  std::shared_ptr<const Grammar> build(Rule root) && { return std::move(rules_).build(root); }

  Rule answer(const AnswerFormat& format) {
    return blaming(format.parameter, [&] {
      if (format.value == nullptr) return any_object();
      if (format.kind == AnswerFormat::Kind::regex) return rules_.regex(format.value->get<std::string>());
      if (format.kind == AnswerFormat::Kind::json) {
        const bool as_text = format.value->is_string();
        return rules_.json(as_text ? parse_json(format.value->get<std::string>(), "the schema")
                                   : *format.value);
      }
      std::vector<Rule> texts;
      for (const Json& text : *format.value) texts.push_back(rules_.text(text.get<std::string>()));
      return rules_.one_of(texts);
    });
  }

  Rule tagged_reply(const std::optional<AnswerFormat>& format, const ToolOffer& offer,
                    const ReplyForm& form) {
    const bool qwen = form.style == CallStyle::qwen;
    std::vector<Rule> endings;
    if (!offer.callable.empty()) endings.push_back(qwen ? qwen_calls(offer) : json_call(offer, "parameters"));
    if (!offer.forced) {
      if (format) {
        endings.push_back(answer(*format));
      } else if (qwen) {
        endings = {rules_.sequence({text_without(kCallBegin), rules_.optional(endings.front())})};
      } else {
        endings.push_back(rules_.regex(R"(\s*[^{\s][\s\S]*)"));
      }
    }
    return after_reasoning(form.reasoning, rules_.one_of(endings));
  }

  // A call's recipient may come before its channel or after it.
  Rule harmony_reply(const std::optional<AnswerFormat>& format, const ToolOffer& offer) {
    const Rule says_json = rules_.optional(
        rules_.one_of({rules_.text(" json"),
                       rules_.sequence({rules_.text(" "), tag("<|constrain|>"), rules_.text("json")})}));
    const Rule commentary = rules_.sequence({tag("<|channel|>"), rules_.text("commentary")});
    std::vector<Rule> endings;
    for (const Tool& tool : offer.callable) {
      const Rule recipient = rules_.text(" to=functions." + tool.name);
      const Rule header =
          rules_.one_of({rules_.sequence({commentary, recipient}), rules_.sequence({recipient, commentary})});
      endings.push_back(
          rules_.sequence({header, says_json, tag("<|message|>"), arguments(tool, offer), tag("<|call|>")}));
    }
    if (!offer.forced) {
      const Rule body = format ? answer(*format) : rules_.regex(R"([\s\S]*)");
      endings.push_back(rules_.sequence({tag("<|channel|>"), rules_.text("final"), says_json,
                                         tag("<|message|>"), body, tag("<|return|>")}));
    }
    const Rule analysis = rules_.sequence({tag("<|channel|>"), rules_.text("analysis"), tag("<|message|>"),
                                           rules_.regex(R"([\s\S]*)"), tag("<|end|>"), tag("<|start|>"),
                                           rules_.text("assistant")});
    return rules_.sequence({rules_.optional(analysis), rules_.one_of(endings)});
  }

 private:
  template <class MakeRule>
  static Rule blaming(std::string_view parameter, MakeRule make_rule) {
    try {
      return make_rule();
    } catch (const Error& error) {
      refuse_parameter(parameter, fmt::format("cannot be enforced: {}", error.what()));
    }
  }

  Rule any_object() { return rules_.json({{"type", "object"}}); }

  Rule tag(std::string_view text) {
    const std::optional<int32_t> id = tokenizer_.find_token(text);
    return id ? rules_.token(*id) : rules_.text(text);
  }

  // Where a tag takes several tokens, ruling out its first character is the price of ruling it out.
  Rule text_without(std::string_view tag) {
    const std::optional<int32_t> id = tokenizer_.find_token(tag);
    return id ? rules_.anything_but(*id) : rules_.regex("[^<]*");
  }

  Rule after_reasoning(Reasoning reasoning, Rule rest) {
    const bool may_begin = reasoning == Reasoning::possible && tokenizer_.find_token(kThinkBegin);
    if (reasoning != Reasoning::begun && !may_begin) return rest;
    const Rule thought =
        rules_.sequence({text_without(kThinkEnd), tag(kThinkEnd), rules_.regex(R"(\n{0,2})")});
    return rules_.sequence(
        {may_begin ? rules_.optional(rules_.sequence({tag(kThinkBegin), thought})) : thought, rest});
  }

  // Arguments are an object even where the schema does not say so.
  Rule arguments(const Tool& tool, const ToolOffer& offer) {
    if (!offer.forced && !tool.strict) return any_object();
    if (tool.schema == nullptr || tool.schema->empty()) return rules_.text("{}");
    Json schema = *tool.schema;
    if (!schema.contains("$ref") && !schema.contains("anyOf")) schema.emplace("type", "object");
    return blaming(tool.parameter, [&] { return rules_.json(schema); });
  }

  Rule json_call(const ToolOffer& offer, std::string_view arguments_key) {
    std::vector<Rule> calls;
    for (const Tool& tool : offer.callable) {
      const Rule head = rules_.text(fmt::format(R"({}", "{}": )", tool.name, arguments_key));
      calls.push_back(rules_.sequence({head, arguments(tool, offer)}));
    }
    return rules_.sequence({rules_.text(R"({"name": ")"), rules_.one_of(calls), rules_.text("}")});
  }

  Rule qwen_calls(const ToolOffer& offer) {
    const Rule new_line = rules_.text("\n");
    const Rule call =
        rules_.sequence({tag(kCallBegin), new_line, json_call(offer, "arguments"), new_line, tag(kCallEnd)});
    return offer.parallel ? rules_.one_or_more(rules_.sequence({call, rules_.optional(new_line)})) : call;
  }

  const Tokenizer& tokenizer_;
  GrammarBuilder rules_;
};

}  // namespace

std::shared_ptr<const Grammar> text_grammar(const AnswerFormat& format, const ServedModel& model,
                                            const Limits& limits) {
  ReplyRules rules(model, limits);
  const Rule root = rules.answer(format);
  return std::move(rules).build(root);
}

std::shared_ptr<const Grammar> chat_grammar(const std::optional<AnswerFormat>& format, const ToolOffer& offer,
                                            const ReplyForm& form, const ServedModel& model,
                                            const Limits& limits) {
  if (!format && !offer.forced && std::ranges::none_of(offer.callable, &Tool::strict)) return nullptr;
  if (form.continues && !offer.callable.empty())
    refuse_parameter("continue_final_message", "cannot be combined with masks on tool calls");
  if (form.continues && form.style == CallStyle::harmony) return text_grammar(*format, model, limits);
  ReplyRules rules(model, limits);
  const Rule root = form.style == CallStyle::harmony ? rules.harmony_reply(format, offer)
                                                     : rules.tagged_reply(format, offer, form);
  return std::move(rules).build(root);
}

}  // namespace tonic
