#include "server/request/reply_rules.h"

#include <algorithm>
#include <array>
#include <ranges>

#include <nlohmann/json.hpp>

#include "server/reply/value_types.h"
#include "text/utf8.h"

namespace tonic {
namespace {

// Whether the schema constrains by nothing but these keywords.
bool says_only(const Json& schema, std::initializer_list<std::string_view> keywords) {
  static constexpr auto kAnnotations = std::to_array<std::string_view>(
      {"title", "description", "default", "examples", "deprecated", "$schema", "$defs", "definitions"});
  return schema.is_object() &&
         std::ranges::all_of(
             std::views::keys(schema.get_ref<const Json::object_t&>()), [&](const std::string& key) {
               return std::ranges::count(keywords, key) + std::ranges::count(kAnnotations, key) > 0;
             });
}

bool is_any_text(const Json& schema) {
  return says_only(schema, {"type"}) && schema.value("type", Json()) == "string";
}

Strictness strictness_of(const Tool& tool) { return tool.strict ? Strictness::strict : Strictness::loose; }

// Arguments in the model's own syntax, where that is not JSON. Their schema must be a plain list of
// properties.
class MemberRules {
 public:
  MemberRules(ReplyRules& rules, const CallFormat& format, const Tool& tool)
      : rules_(rules),
        format_(format),
        tool_(tool),
        schema_(tool.schema != nullptr ? *tool.schema : kNoSchema) {}

  // Nothing, if the syntax cannot be held to the schema.
  std::optional<Rule> arguments() {
    constexpr size_t kMaxSchemaBytes = 16 << 10;  // Markup counts against the grammar's limits, loose or not.
    if (schema_.dump().size() > kMaxSchemaBytes) return std::nullopt;
    const Json properties = schema_.value("properties", Json::object());
    const Json required = schema_.value("required", Json::array());
    const auto is_property = [&](const Json& key) { return key.is_string() && properties.contains(key); };
    const bool has_others =
        !schema_.empty() && properties.empty() && schema_.value("additionalProperties", Json()) != false;
    if (!says_only(schema_, {"type", "properties", "required", "additionalProperties"}) || has_others ||
        !properties.is_object() || !std::ranges::all_of(required, is_property)) {
      return std::nullopt;
    }

    // From the last member back: the rest where none has come before, and where one has.
    Rule as_first = rules_.text("");
    Rule as_later = as_first;
    for (const auto& [key, property] : std::views::reverse(properties.get_ref<const Json::object_t&>())) {
      const std::optional<Rule> one = member(key, property);
      if (!one) return std::nullopt;
      const Rule from_here = rules_.sequence({*one, as_later});
      const Rule separated = rules_.sequence({rules_.text(format_.separator), from_here});
      const bool is_required = std::find(required.begin(), required.end(), key) != required.end();
      as_first = is_required ? from_here : rules_.one_of({from_here, as_first});
      as_later = is_required ? separated : rules_.one_of({separated, as_later});
    }
    const std::string_view brackets = format_.brackets;
    return brackets.empty() ? as_first
                            : rules_.sequence({rules_.text(brackets.substr(0, 1)), as_first,
                                               rules_.text(brackets.substr(1))});
  }

 private:
  static inline const Json kNoSchema = Json::object();

  std::optional<Rule> member(const std::string& key, const Json& property) {
    if (!is_plain_name(key)) return std::nullopt;
    const auto around = [&](const CallFormat::Member& markup, Rule value) {
      return rules_.sequence({rules_.markup(with_slot_filled(markup.before, kKeySlot, key)), value,
                              rules_.markup(markup.after)});
    };
    const bool is_tagged = format_.syntax == CallFormat::Syntax::tagged;
    if (is_tagged || !format_.quote.empty()) {
      if (const std::optional<Rule> text = bare_text(property, is_tagged))
        return around(format_.text_member, *text);
    }
    if (is_tagged && ValueTypes::of(property, schema_).allows("")) return std::nullopt;
    const std::optional<Rule> value = json_value(property);
    return value ? std::optional(around(format_.other_member, *value)) : std::nullopt;
  }

  // Any text or one of a list. Between tags, "null" is read as null if the schema allows that too.
  std::optional<Rule> bare_text(const Json& property, bool may_be_null) {
    const Json* referent = says_only(property, {"$ref"}) ? referent_of(property, schema_) : nullptr;
    const Json& schema = referent != nullptr ? *referent : property;
    const std::string_view closer = without_layout(format_.text_member.after);
    const Json null = {{"type", "null"}};
    const Json options = says_only(schema, {"anyOf"}) ? schema.value("anyOf", Json()) : Json();
    const bool is_optional_text =
        options.is_array() && options.size() == 2 && is_any_text(options[0]) && options[1] == null;
    if (is_any_text(schema) || (may_be_null && is_optional_text)) return rules_.text_without(closer);

    if (!says_only(schema, {"type", "enum"}) || schema.value("type", Json("string")) != "string")
      return std::nullopt;
    std::vector<Rule> texts;
    for (const Json& choice : schema.value("enum", Json())) {
      if (!choice.is_string() || choice.get<std::string>().find(closer) != std::string::npos)
        return std::nullopt;
      texts.push_back(rules_.text(choice.get<std::string>()));
    }
    return texts.empty() ? std::nullopt : std::optional(rules_.one_of(texts));
  }

  // As a schema of its own, with the definitions that it refers to.
  std::optional<Rule> json_value(Json property) {
    const std::string text = property.dump();
    if (property.is_object() && text.find("$ref") != std::string::npos) {
      for (const char* keyword : {"$defs", "definitions"}) {
        if (schema_.contains(keyword)) property[keyword] = schema_[keyword];
      }
      const std::string whole = property.dump();
      if (whole.find(R"("#")") != std::string::npos || whole.find("#/properties") != std::string::npos)
        return std::nullopt;
    }
    return ReplyRules::blaming(tool_.parameter, [&] { return rules_.json(property, strictness_of(tool_)); });
  }

  ReplyRules& rules_;
  const CallFormat& format_;
  const Tool& tool_;
  const Json& schema_;
};

Rule body_rule(ReplyRules& rules, const CallFormat& format, const Tool& tool, const ToolOffer& offer) {
  if (!format.has_json_arguments()) {
    if (const std::optional<Rule> members = MemberRules(rules, format, tool).arguments()) return *members;
  }
  const Rule arguments = json_arguments(rules, tool, offer);
  if (format.syntax != CallFormat::Syntax::object) return arguments;
  const std::string head =
      fmt::format(R"({{"{}": "{}", "{}": )", format.name_key, tool.name, format.arguments_key);
  return rules.sequence({rules.text(head), arguments, rules.text("}")});
}

}  // namespace

Rule ReplyRules::tag(std::string_view spelling) {
  const std::optional<int32_t> id = tokenizer_.find_token(spelling);
  return id ? token(*id) : text(spelling);
}

Rule ReplyRules::markup(std::string_view markup) {
  std::vector<Rule> parts;
  while (!markup.empty()) {
    const size_t closer = markup.find(markup.front() == '<' ? '>' : ']');
    const bool is_tag = (markup.front() == '<' || markup.front() == '[') &&
                        closer != std::string_view::npos && has_token(markup.substr(0, closer + 1));
    const size_t size = is_tag ? closer + 1 : 1;
    parts.push_back(is_tag                        ? tag(markup.substr(0, size))
                    : markup.front() == kWordSlot ? regex("[A-Za-z0-9]{1,16}")
                                                  : text(markup.substr(0, size)));
    markup.remove_prefix(size);
  }
  return sequence(parts);
}

// Each of the marker's first characters is followed by text that leaves the rest of it before the end. That
// character does not recur in a marker, so no match can begin within a failed one.
Rule ReplyRules::text_without(std::string_view marker) {
  const auto [known, is_new] = texts_without_.try_emplace(std::string(marker));
  if (!is_new) return known->second;
  const auto spelled = [](char32_t character) { return fmt::format("\\u{:04x}", uint32_t{character}); };
  const std::string first = spelled(pop_front_char(marker));
  std::string leaving;
  while (!marker.empty()) {
    const std::string last = spelled(pop_back_char(marker));
    const std::string going_on = leaving.empty() ? "" : fmt::format("|{}{}", last, leaving);
    leaving = fmt::format("(?:[^{0}{1}][^{0}]*{2})?", first, last, going_on);
  }
  return known->second = regex(leaving.empty() ? fmt::format("[^{}]*", first)
                                               : fmt::format("[^{0}]*(?:{0}{1})*", first, leaving));
}

Rule ReplyRules::tokens_without(std::string_view tag) {
  const std::optional<int32_t> id = tokenizer_.find_token(tag);
  return id ? anything_but(*id) : text_without(tag);
}

// Arguments are an object even where the schema does not say so.
Rule json_arguments(ReplyRules& rules, const Tool& tool, const ToolOffer& offer) {
  if (!offer.forced && !tool.strict) return rules.json({{"type", "object"}});
  if (tool.schema == nullptr || tool.schema->empty()) return rules.text("{}");
  Json schema = *tool.schema;
  if (!schema.contains("$ref") && !schema.contains("anyOf")) schema.emplace("type", "object");
  return ReplyRules::blaming(tool.parameter, [&] { return rules.json(schema, strictness_of(tool)); });
}

Rule calls_rule(ReplyRules& rules, const CallFormat& format, const ToolOffer& offer) {
  const bool may_be_several = offer.parallel && !format.next.empty();
  std::vector<Rule> firsts;
  std::vector<Rule> nexts;
  for (const Tool& tool : offer.callable) {
    const Rule body = body_rule(rules, format, tool, offer);
    const auto after = [&](const std::string& head) {
      return rules.sequence({rules.markup(with_slot_filled(head, kNameSlot, tool.name)), body});
    };
    firsts.push_back(after(format.first));
    if (may_be_several) nexts.push_back(after(format.next));
  }
  const Rule more = may_be_several ? rules.optional(rules.one_or_more(rules.one_of(nexts))) : rules.text("");
  return rules.sequence({rules.one_of(firsts), more, rules.markup(format.last)});
}

}  // namespace tonic
