#include "server/request/reply_grammar.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "grammar/grammar.h"

namespace tonic {
namespace {

class ReplyRules : public GrammarBuilder {
 public:
  ReplyRules(const ServedModel& model, const Limits& limits)
      : GrammarBuilder(model.vocabulary(limits.vocabulary)), tokenizer_(model.tokenizer) {}

  Rule answer(const AnswerFormat& format) {
    return blaming(format.parameter, [&] {
      if (format.value == nullptr) return any_object();
      if (format.kind == AnswerFormat::Kind::regex) return regex(format.value->get<std::string>());
      if (format.kind == AnswerFormat::Kind::json) {
        const bool as_text = format.value->is_string();
        return json(as_text ? parse_json(format.value->get<std::string>(), "the schema") : *format.value,
                    format.strictness);
      }
      std::vector<Rule> texts;
      for (const Json& choice : *format.value) texts.push_back(text(choice.get<std::string>()));
      return one_of(texts);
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
        endings = {sequence({text_without(kCallBegin), optional(endings.front())})};
      } else {
        endings.push_back(regex(R"(\s*[^{\s][\s\S]*)"));
      }
    }
    return after_reasoning(form.reasoning, one_of(endings));
  }

  // A call's recipient may come before its channel or after it.
  Rule harmony_reply(const std::optional<AnswerFormat>& format, const ToolOffer& offer) {
    const Rule says_json =
        optional(one_of({text(" json"), sequence({text(" "), tag("<|constrain|>"), text("json")})}));
    const Rule commentary = sequence({tag("<|channel|>"), text("commentary")});
    std::vector<Rule> endings;
    for (const Tool& tool : offer.callable) {
      const Rule recipient = text(" to=functions." + tool.name);
      const Rule header = one_of({sequence({commentary, recipient}), sequence({recipient, commentary})});
      endings.push_back(
          sequence({header, says_json, tag("<|message|>"), arguments(tool, offer), tag("<|call|>")}));
    }
    if (!offer.forced) {
      const Rule body = format ? answer(*format) : regex(R"([\s\S]*)");
      endings.push_back(sequence(
          {tag("<|channel|>"), text("final"), says_json, tag("<|message|>"), body, tag("<|return|>")}));
    }
    const Rule analysis =
        sequence({tag("<|channel|>"), text("analysis"), tag("<|message|>"), regex(R"([\s\S]*)"),
                  tag("<|end|>"), tag("<|start|>"), text("assistant")});
    return sequence({optional(analysis), one_of(endings)});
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

  Rule any_object() { return json({{"type", "object"}}); }

  Rule tag(std::string_view spelling) {
    const std::optional<int32_t> id = tokenizer_.find_token(spelling);
    return id ? token(*id) : text(spelling);
  }

  // Where a tag takes several tokens, ruling out its first character is the price of ruling it out.
  Rule text_without(std::string_view tag) {
    const std::optional<int32_t> id = tokenizer_.find_token(tag);
    return id ? anything_but(*id) : regex("[^<]*");
  }

  Rule after_reasoning(Reasoning reasoning, Rule rest) {
    const bool may_begin = reasoning == Reasoning::possible && tokenizer_.find_token(kThinkBegin);
    if (reasoning != Reasoning::begun && !may_begin) return rest;
    const Rule thought = sequence({text_without(kThinkEnd), tag(kThinkEnd), regex(R"(\n{0,2})")});
    return sequence({may_begin ? optional(sequence({tag(kThinkBegin), thought})) : thought, rest});
  }

  // Arguments are an object even where the schema does not say so.
  Rule arguments(const Tool& tool, const ToolOffer& offer) {
    if (!offer.forced && !tool.strict) return any_object();
    if (tool.schema == nullptr || tool.schema->empty()) return text("{}");
    Json schema = *tool.schema;
    if (!schema.contains("$ref") && !schema.contains("anyOf")) schema.emplace("type", "object");
    return blaming(tool.parameter, [&] { return json(schema); });
  }

  Rule json_call(const ToolOffer& offer, std::string_view arguments_key) {
    std::vector<Rule> calls;
    for (const Tool& tool : offer.callable) {
      const Rule head = text(fmt::format(R"({}", "{}": )", tool.name, arguments_key));
      calls.push_back(sequence({head, arguments(tool, offer)}));
    }
    return sequence({text(R"({"name": ")"), one_of(calls), text("}")});
  }

  Rule qwen_calls(const ToolOffer& offer) {
    const Rule new_line = text("\n");
    const Rule call =
        sequence({tag(kCallBegin), new_line, json_call(offer, "arguments"), new_line, tag(kCallEnd)});
    return offer.parallel ? one_or_more(sequence({call, optional(new_line)})) : call;
  }

  const Tokenizer& tokenizer_;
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
