#include "chat/jinja/builtins.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ctime>

#include "chat/jinja/limits.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/printing.h"

namespace tonic::jinja {
namespace {

using Flavor = Value::Flavor;

Value call_method(std::string_view name, const Value& self, const Arguments& arguments = {}) {
  return find_method(self.type(), name)(self, arguments);
}

// Follows a path such as "function.name". An undefined path leads to the item itself.
Value attribute_at(Value item, const Value& path) {
  if (path.is(Value::undefined)) return item;
  if (!path.is(Value::string)) return item_of(item, path);
  for (const Value& name : call_method("split", path, {{Value(U".")}}).items()) item = item_of(item, name);
  return item;
}

// The filter or test named by the argument at `position`, and the arguments after that for it.
struct Delegate {
  Delegate(const Arguments& all, size_t position)
      : name(to_utf8(all.get(position).as_text())), arguments(all) {
    arguments.positional.erase(arguments.positional.begin(), arguments.positional.begin() + position + 1);
  }

  std::string name;
  Arguments arguments;
};

// Jinja's lazy filters take anything false, such as none, for an empty sequence.
List lazy_items(const Value& input) { return input.truthy() ? input.items() : List(); }

template <bool kKeep, bool kByAttribute>
Value select_items(const Value& input, const Arguments& arguments) {
  constexpr size_t kTest = kByAttribute ? 1 : 0;
  const auto test =
      arguments.positional.size() > kTest ? std::optional(Delegate(arguments, kTest)) : std::nullopt;
  List items = lazy_items(input);
  std::erase_if(items, [&](const Value& item) {
    const Value subject = kByAttribute ? attribute_at(item, arguments.get(0)) : item;
    return (test ? apply_test(test->name, subject, test->arguments) : subject.truthy()) != kKeep;
  });
  return {std::move(items), Flavor::generator};
}

Value map(const Value& input, const Arguments& arguments) {
  List items = lazy_items(input);
  if (arguments.positional.empty()) {
    for (Value& item : items) {
      item = attribute_at(item, arguments.get(0, "attribute"));
      if (item.is(Value::undefined)) item = arguments.get(0, "default");
    }
  } else {
    const Delegate filter(arguments, 0);
    require(filter.name != "map", "map cannot apply itself");
    for (Value& item : items) item = apply_filter(filter.name, item, filter.arguments);
  }
  return {std::move(items), Flavor::generator};
}

Value join_items(const Value& input, const Arguments& arguments) {
  List items = input.items();
  for (Value& item : items) item = to_string(attribute_at(item, arguments.get(1, "attribute")));
  return call_method("join", to_string(arguments.get(0, "d")), {{Value(std::move(items))}});
}

Value sort_key(const Value& item, const Value& attribute, const Value& case_sensitive) {
  const Value key = attribute_at(item, attribute);
  return key.is(Value::string) && !case_sensitive.truthy() ? call_method("lower", key) : key;
}

Value sorted(List items, const Value& attribute, const Value& case_sensitive, const Value& reverse) {
  std::ranges::stable_sort(items, [&](const Value& first, const Value& second) {
    const Value a = sort_key(first, attribute, case_sensitive);
    const Value b = sort_key(second, attribute, case_sensitive);
    return reverse.truthy() ? less(b, a) : less(a, b);
  });
  return items;
}

Value sort(const Value& input, const Arguments& arguments) {
  return sorted(input.items(), arguments.get(2, "attribute"), arguments.get(1, "case_sensitive"),
                arguments.get(0, "reverse"));
}

Value items(const Value& input, const Arguments& /*arguments*/) {
  if (input.is(Value::undefined)) return {List(), Flavor::generator};
  return {find_method(Value::dict, "items")(input, {}).as_list(), Flavor::generator};
}

Value dictsort(const Value& input, const Arguments& arguments) {
  const Value by_value = equal(arguments.get(1, "by"), U"value");
  return sorted(items(input, {}).as_list(), by_value, arguments.get(0, "case_sensitive"),
                arguments.get(2, "reverse"));
}

Value unique(const Value& input, const Arguments& arguments) {
  Dict seen;
  List firsts;
  for (const Value& item : input.items()) {
    set_member(seen, sort_key(item, arguments.get(1, "attribute"), arguments.get(0, "case_sensitive")), {});
    if (seen.size() > firsts.size()) firsts.push_back(item);
  }
  return {std::move(firsts), Flavor::generator};
}

Value length(const Value& input, const Arguments& /*arguments*/) {
  if (input.is(Value::string)) return std::ssize(input.as_text());
  return input.is(Value::list) ? std::ssize(input.as_list()) : std::ssize(input.items());
}

template <int64_t kIndex>
Value end_item(const Value& input, const Arguments& /*arguments*/) {
  return item_of(input.is(Value::list) || input.is(Value::string) ? input : Value(input.items()), kIndex);
}

Value or_default(const Value& input, const Arguments& arguments) {
  const bool missing = arguments.get(1, "boolean").truthy() ? !input.truthy() : input.is(Value::undefined);
  return missing ? arguments.get(0, "default_value", U"") : input;
}

// NaN unless it is a number, or a string that spells one.
double number_in(const Value& input) {
  if (input.is_whole()) return static_cast<double>(input.as_integer());
  if (!input.is(Value::string)) return input.is(Value::real) ? input.as_real() : NAN;
  const std::string text = to_utf8(call_method("strip", input).as_text());
  double number = NAN;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, number).ptr == end ? number : NAN;
}

Value to_integer(const Value& input, const Arguments& arguments) {
  if (input.is_whole()) return input.as_integer();
  const double number = number_in(input);
  return std::abs(number) < 0x1p63 ? static_cast<int64_t>(number) : arguments.get(0, "default", int64_t{0});
}

Value to_real(const Value& input, const Arguments& arguments) {
  const double number = number_in(input);
  return std::isnan(number) ? arguments.get(0, "default", 0.0) : Value(number);
}

// An indent given as a string or as a number of spaces.
Text indentation(const Value& width) {
  return (width.is(Value::string) ? width : apply_operator("*", U" ", width)).as_text();
}

Value indent(const Value& input, const Arguments& arguments) {
  const Text margin = indentation(arguments.get(0, "width", int64_t{4}));
  const List lines = find_method(Value::string, "split")(input, {{Value(U"\n")}}).items();
  Text text;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) append(text, U"\n");
    if (is_first ? arguments.get(1, "first").truthy() : line.truthy() || arguments.get(2, "blank").truthy()) {
      append(text, margin);
    }
    append(text, line.as_text());
  }
  return text;
}

Value tojson(const Value& input, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii").truthy(),
                  .sort_keys = arguments.get(3, "sort_keys").truthy()};
  if (const Value width = arguments.get(1, "indent", None{}); !width.is(Value::none)) {
    style.indent = indentation(width);
    style.item_separator = U",";
  }
  if (const Value separators = arguments.get(2, "separators"); separators.truthy()) {
    style.item_separator = item_of(separators, int64_t{0}).as_text();
    style.key_separator = item_of(separators, int64_t{1}).as_text();
  }
  return to_json(input, style);
}

Value range(const Arguments& arguments) {
  constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.get(has_start ? 1 : 0).as_integer();
  const int64_t step = arguments.get(2, {}, int64_t{1}).as_integer();
  require(step != 0, "a range's step cannot be zero");
  List numbers;
  for (__int128_t at = has_start ? arguments.get(0).as_integer() : 0; step > 0 ? at < stop : at > stop;
       at += step) {
    require(numbers.size() < kMaxRange, "a range is longer than {}", kMaxRange);
    numbers.emplace_back(static_cast<int64_t>(at));
  }
  return numbers;
}

Value make_dict(const Arguments& arguments) {
  Dict members = arguments.get(0, {}, Dict()).as_dict();
  const Value more = arguments.get(1, {}, Dict());
  for (const auto& [key, value] : more.as_dict()) set_member(members, key, value);
  for (const auto& [name, value] : arguments.keywords) set_member(members, from_utf8(name), value);
  return members;
}

Value raise_exception(const Arguments& arguments) {
  throw Refusal(to_utf8(to_string(arguments.get(0)).as_text()));
}

Value strftime_now(const Arguments& arguments) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return format_time(local, arguments);
}

}  // namespace

Value format_time(const std::tm& time, const Arguments& arguments) {
  char text[256];
  return from_utf8(
      {text, std::strftime(text, sizeof text, to_utf8(arguments.get(0).as_text()).c_str(), &time)});
}

Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments) {
  static const std::map<std::string_view, Method> kFilters = {
      {"count", length},
      {"d", or_default},
      {"default", or_default},
      {"dictsort", dictsort},
      {"first", end_item<0>},
      {"float", to_real},
      {"indent", indent},
      {"int", to_integer},
      {"items", items},
      {"join", join_items},
      {"last", end_item<-1>},
      {"length", length},
      {"map", map},
      {"reject", select_items<false, false>},
      {"rejectattr", select_items<false, true>},
      {"select", select_items<true, false>},
      {"selectattr", select_items<true, true>},
      {"sort", sort},
      {"tojson", tojson},
      {"unique", unique},
  };
  Budget::spend(Budget::kStep);
  if (const auto filter = kFilters.find(name); filter != kFilters.end())
    return filter->second(input, arguments);
  if (name == "string" || name == "safe") return to_string(input);
  if (name == "list") return input.items();
  if (name == "reverse")
    return slice_of(input.is(Value::string) ? input : input.items(), None{}, None{}, int64_t{-1});
  if (name == "trim") return call_method("strip", to_string(input), arguments);
  if (name == "replace") {
    return call_method(
        name, to_string(input),
        {{to_string(arguments.get(0)), to_string(arguments.get(1)), arguments.get(2, "count", int64_t{-1})}});
  }
  if (name == "lower" || name == "upper" || name == "capitalize" || name == "title") {
    return call_method(name, to_string(input));
  }
  fail("the filter '{}' is not supported", name);
}

bool apply_test(std::string_view name, const Value& input, const Arguments& arguments) {
  static const std::map<std::string_view, Value::Type> kTypes = {
      {"undefined", Value::undefined}, {"none", Value::none},         {"boolean", Value::boolean},
      {"integer", Value::integer},     {"float", Value::real},        {"string", Value::string},
      {"mapping", Value::dict},        {"callable", Value::function},
  };
  static const std::map<std::string_view, std::string_view> kOperators = {
      {"eq", "=="}, {"equalto", "=="}, {"==", "=="}, {"ne", "!="}, {"!=", "!="}, {"lt", "<"},  {"<", "<"},
      {"le", "<="}, {"<=", "<="},      {"gt", ">"},  {">", ">"},   {"ge", ">="}, {">=", ">="}, {"in", "in"},
  };
  Budget::spend(Budget::kStep);
  if (const auto type = kTypes.find(name); type != kTypes.end()) return input.is(type->second);
  if (const auto symbol = kOperators.find(name); symbol != kOperators.end()) {
    return apply_operator(symbol->second, input, arguments.get(0)).truthy();
  }
  if (name == "defined") return !input.is(Value::undefined);
  if (name == "number") return input.is_number();
  if (name == "true" || name == "false")
    return input.is(Value::boolean) && input.truthy() == (name == "true");
  if (name == "sameas") return input.type() == arguments.get(0).type() && equal(input, arguments.get(0));
  if (name == "odd" || name == "even") return (input.as_integer() % 2 == 0) == (name == "even");
  if (name == "divisibleby") return !apply_operator("%", input, arguments.get(0)).truthy();
  if (name == "iterable" || name == "sequence") {
    return input.is(Value::list) || input.is(Value::string) || input.is(Value::dict) ||
           input.is(Value::undefined);
  }
  fail("the test '{}' is not supported", name);
}

Variables global_functions() {
  return {{"dict", Value(Function(make_dict))},
          {"raise_exception", Value(Function(raise_exception))},
          {"range", Value(Function(range))},
          {"strftime_now", Value(Function(strftime_now))}};
}

}  // namespace tonic::jinja
