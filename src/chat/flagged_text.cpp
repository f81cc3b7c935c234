#include "chat/flagged_text.h"

#include <nlohmann/json.hpp>

#include "text/utf8.h"

namespace tonic {

using jinja::Value;

Value to_value(const Json& json, char32_t flags) {
  if (json.is_string()) return jinja::from_utf8(json.get_ref<const std::string&>(), flags);
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(to_value(item, flags));
    return items;
  }
  if (json.is_object()) {
    jinja::Dict members;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      members.emplace_back(jinja::from_utf8(key, flags), to_value(value, flags));
    }
    return members;
  }
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_null()) return jinja::None{};
  const bool is_huge = json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX;
  return json.is_number_float() || is_huge ? Value(json.get<double>()) : Value(json.get<int64_t>());
}

Value message_value(const Json& message, char32_t flags) {
  constexpr std::u32string_view kRoles[] = {U"system", U"developer", U"user",   U"assistant",
                                            U"tool",   U"function",  U"ipython"};
  jinja::Dict members = to_value(message, flags).as_dict();
  for (auto& [key, value] : members) {
    if (!jinja::equal(key.as_text(), U"role") || !value.is(Value::string)) continue;
    for (const std::u32string_view role : kRoles) {
      if (jinja::equal(value.as_text(), role)) value = role;
    }
  }
  return members;
}

FlatText::FlatText(jinja::TextView rendered) {
  for (const char32_t element : rendered) {
    const int64_t begin = std::ssize(text);
    append_utf8(text, jinja::code_point(element));
    if ((element & jinja::kPlain) == 0) continue;
    if (plain.empty() || plain.back().end != begin) plain.push_back({begin, begin});
    plain.back().end = std::ssize(text);
  }
}

}  // namespace tonic
