#include "server/request/reply_grammar.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "server/request/reply_rules.h"

namespace tonic {
namespace {

Rule answer_rule(ReplyRules& rules, const AnswerFormat& format) {
  return ReplyRules::blaming(format.parameter, [&] {
    if (format.value == nullptr) return rules.json({{"type", "object"}});
    if (format.kind == AnswerFormat::Kind::regex) return rules.regex(format.value->get<std::string>());
    if (format.kind == AnswerFormat::Kind::json) {
      const bool as_text = format.value->is_string();
      return rules.json(as_text ? parse_json(format.value->get<std::string>(), "the schema") : *format.value,
                        format.strictness);
    }
    std::vector<Rule> texts;
    for (const Json& choice : *format.value) texts.push_back(rules.text(choice.get<std::string>()));
    return rules.one_of(texts);
  });
}

// Where calls have no marker, an answer may not begin as one does.
Rule unlike_any_call(ReplyRules& rules, const CallFormat& format, const ToolOffer& offer) {
  std::string initials;
  for (const Tool& tool : offer.callable) {
    const unsigned char initial = (with_slot_filled(format.first, kNameSlot, tool.name) + '{').front();
    initials += fmt::format("\\u{:04x}", initial);
  }
  return rules.regex(fmt::format(R"(\s*[^{}\s][\s\S]*)", initials));
}

Rule after_reasoning(ReplyRules& rules, const ReplyForm& form, Rule rest) {
  const ReasoningTags& tags = form.markup.reasoning;
  const bool may_begin = form.reasoning == Reasoning::possible && rules.has_token(tags.end);
  if (form.reasoning != Reasoning::begun && !may_begin) return rest;
  const Rule thought =
      rules.sequence({rules.tokens_without(tags.end), rules.tag(tags.end), rules.regex(R"(\n{0,2})")});
  return rules.sequence(
      {may_begin ? rules.optional(rules.sequence({rules.markup(tags.begin), thought})) : thought, rest});
}

Rule tagged_reply(ReplyRules& rules, const std::optional<AnswerFormat>& format, const ToolOffer& offer,
                  const ReplyForm& form) {
  const CallFormat& calls = form.markup.calls;
  std::vector<Rule> endings;
  if (!offer.callable.empty()) endings.push_back(calls_rule(rules, calls, offer));
  if (!offer.forced) {
    if (format) {
      endings.push_back(answer_rule(rules, *format));
    } else if (calls.marker.empty()) {
      endings.push_back(unlike_any_call(rules, calls, offer));
    } else {
      endings = {rules.sequence({rules.tokens_without(calls.marker), rules.optional(endings.front())})};
    }
  }
  return after_reasoning(rules, form, rules.one_of(endings));
}

// A call's recipient may come before its channel or after it.
Rule harmony_reply(ReplyRules& rules, const std::optional<AnswerFormat>& format, const ToolOffer& offer) {
  const Rule says_json =
      rules.optional(rules.one_of({rules.text(" json"), rules.markup(" <|constrain|>json")}));
  const auto message = [&](Rule header, Rule body, std::string_view end) {
    return rules.sequence({header, says_json, rules.tag("<|message|>"), body, rules.tag(end)});
  };
  const Rule any_text = rules.regex(R"([\s\S]*)");
  const Rule commentary = rules.markup("<|channel|>commentary");
  std::vector<Rule> endings;
  for (const Tool& tool : offer.callable) {
    const Rule recipient = rules.text(" to=functions." + tool.name);
    const Rule header =
        rules.one_of({rules.sequence({commentary, recipient}), rules.sequence({recipient, commentary})});
    endings.push_back(message(header, json_arguments(rules, tool, offer), "<|call|>"));
  }
  if (!offer.forced) {
    const Rule body = format ? answer_rule(rules, *format) : any_text;
    endings.push_back(message(rules.markup("<|channel|>final"), body, "<|return|>"));
  }
  const Rule analysis = rules.sequence(
      {rules.markup("<|channel|>analysis<|message|>"), any_text, rules.markup("<|end|><|start|>assistant")});
  return rules.sequence({rules.optional(analysis), rules.one_of(endings)});
}

}  // namespace

std::shared_ptr<const Grammar> text_grammar(const AnswerFormat& format, const ServedModel& model,
                                            const Limits& limits) {
  ReplyRules rules(model, limits);
  const Rule root = answer_rule(rules, format);
  return std::move(rules).build(root);
}

std::shared_ptr<const Grammar> chat_grammar(const std::optional<AnswerFormat>& format, const ToolOffer& offer,
                                            const ReplyForm& form, const ServedModel& model,
                                            const Limits& limits) {
  if (!format && !offer.forced && std::ranges::none_of(offer.callable, &Tool::strict)) return nullptr;
  if (form.continues && !offer.callable.empty())
    refuse_parameter("continue_final_message", "cannot be combined with masks on tool calls");
  if (form.continues && form.markup.is_harmony()) return text_grammar(*format, model, limits);
  ReplyRules rules(model, limits);
  const Rule root = form.markup.is_harmony() ? harmony_reply(rules, format, offer)
                                             : tagged_reply(rules, format, offer, form);
  return std::move(rules).build(root);
}

}  // namespace tonic
