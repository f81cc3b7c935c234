#include <algorithm>

#include <utf8proc.h>

#include "chat/jinja/builtins.h"
#include "chat/jinja/limits.h"

namespace tonic::jinja {
namespace {

template <bool kFront, bool kBack>
Value strip(const Value& self, const Arguments& arguments) {
  const Value characters = arguments.get(0, "chars", None{});
  const auto strips = [&](char32_t element) {
    Budget::spend(1);
    return characters.is(Value::none) ? is_space(element)
                                      : find(characters.as_text(), {&element, 1}) != kNowhere;
  };
  TextView text = self.as_text();
  while (kFront && !text.empty() && strips(text.front())) text.remove_prefix(1);
  while (kBack && !text.empty() && strips(text.back())) text.remove_suffix(1);
  return text;
}

template <bool kFront>
Value has_affix(const Value& self, const Arguments& arguments) {
  const TextView text = self.as_text();
  const Value affixes = arguments.get(0);
  return std::ranges::any_of(
      affixes.is(Value::list) ? affixes.items() : List{affixes}, [&](const Value& affix) {
        const TextView part = affix.as_text();
        return part.size() <= text.size() &&
               equal(text.substr(kFront ? 0 : text.size() - part.size(), part.size()), part);
      });
}

// A negative `cuts` means no limit.
List split_at(TextView text, TextView separator, int64_t cuts) {
  require(!separator.empty(), "the separator is empty");
  List parts;
  for (size_t at = 0; std::ssize(parts) != cuts && (at = find(text, separator)) != kNowhere;) {
    parts.emplace_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  parts.emplace_back(text);
  return parts;
}

List split_at_spaces(TextView text, int64_t cuts) {
  Budget::spend(std::ssize(text));
  List parts;
  for (auto word = text.begin(); (word = std::find_if_not(word, text.end(), is_space)) != text.end();) {
    const auto end = std::ssize(parts) == cuts ? text.end() : std::find_if(word, text.end(), is_space);
    parts.emplace_back(Text(std::exchange(word, end), end));
  }
  return parts;
}

Value split(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.get(0, "sep", None{});
  const int64_t cuts = arguments.get(1, "maxsplit", int64_t{-1}).as_integer();
  if (separator.is(Value::none)) return split_at_spaces(self.as_text(), cuts);
  return split_at(self.as_text(), separator.as_text(), cuts);
}

Value join(const Value& self, const Arguments& arguments) {
  Text text;
  TextView separator;
  for (const Value& part : arguments.get(0).items()) {
    append(text, std::exchange(separator, self.as_text()));
    append(text, part.as_text());
  }
  return text;
}

Value replace(const Value& self, const Arguments& arguments) {
  const int64_t count = arguments.get(2, "count", int64_t{-1}).as_integer();
  return join(arguments.get(1), {{Value(split_at(self.as_text(), arguments.get(0).as_text(), count))}});
}

Value find_part(const Value& self, const Arguments& arguments) {
  require(arguments.positional.size() == 1, "find takes one argument");
  return static_cast<int64_t>(find(self.as_text(), arguments.get(0).as_text()));
}

Value count_parts(const Value& self, const Arguments& arguments) {
  return std::ssize(split_at(self.as_text(), arguments.get(0).as_text(), -1)) - 1;
}

enum class Capitals { none, first, each_word, all };

template <Capitals kCapitals>
Value recase(const Value& self, const Arguments& /*arguments*/) {
  Text text = self.as_text();
  bool capital = kCapitals != Capitals::none;
  for (char32_t& element : text) {
    const auto upper = utf8proc_toupper(static_cast<int32_t>(code_point(element)));
    const auto lower = utf8proc_tolower(static_cast<int32_t>(code_point(element)));
    element = flags_of(element) | (capital ? upper : lower);
    capital = kCapitals == Capitals::all || (kCapitals == Capitals::each_word && upper == lower);
  }
  return text;
}

Value dict_items(const Value& self, const Arguments& /*arguments*/) {
  List pairs;
  for (const auto& [key, value] : self.as_dict()) pairs.emplace_back(List{key, value}, Value::Flavor::tuple);
  return pairs;
}

Value dict_keys(const Value& self, const Arguments& /*arguments*/) { return self.items(); }

Value dict_values(const Value& self, const Arguments& /*arguments*/) {
  List values;
  for (const auto& member : self.as_dict()) values.push_back(member.second);
  return values;
}

Value dict_get(const Value& self, const Arguments& arguments) {
  const Value* value = self.find(arguments.get(0));
  return value != nullptr ? *value : arguments.get(1, {}, None{});
}

struct NamedMethod {
  Value::Type type;
  std::string_view name;
  Method method;
};

constexpr NamedMethod kMethods[] = {
    {Value::string, "strip", strip<true, true>},
    {Value::string, "lstrip", strip<true, false>},
    {Value::string, "rstrip", strip<false, true>},
    {Value::string, "startswith", has_affix<true>},
    {Value::string, "endswith", has_affix<false>},
    {Value::string, "split", split},
    {Value::string, "join", join},
    {Value::string, "replace", replace},
    {Value::string, "find", find_part},
    {Value::string, "count", count_parts},
    {Value::string, "lower", recase<Capitals::none>},
    {Value::string, "capitalize", recase<Capitals::first>},
    {Value::string, "title", recase<Capitals::each_word>},
    {Value::string, "upper", recase<Capitals::all>},
    {Value::dict, "items", dict_items},
    {Value::dict, "keys", dict_keys},
    {Value::dict, "values", dict_values},
    {Value::dict, "get", dict_get},
};

}  // namespace

Method find_method(Value::Type type, std::string_view name) {
  for (const NamedMethod& entry : kMethods) {
    if (entry.type == type && entry.name == name) return entry.method;
  }
  return nullptr;
}

}  // namespace tonic::jinja
