#include "chat/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "chat/jinja/limits.h"
#include "chat/jinja/printing.h"

namespace tonic::jinja {
namespace {

bool contains(const Value& container, const Value& part) {
  if (container.is(Value::string)) return find(container.as_text(), part.as_text()) != TextView::npos;
  if (container.is(Value::dict)) return container.find(part) != nullptr;
  if (container.is(Value::undefined)) return false;
  return std::ranges::any_of(container.as_list(), [&](const Value& item) { return equal(item, part); });
}

int64_t narrow(__int128_t wide) {
  require(wide >= INT64_MIN && wide <= INT64_MAX, "an integer overflows 64 bits");
  return static_cast<int64_t>(wide);
}

// Division rounds down, so a remainder has the divisor's sign.
Value whole_arithmetic(std::string_view symbol, __int128_t a, __int128_t b) {
  if (symbol == "+") return narrow(a + b);
  if (symbol == "-") return narrow(a - b);
  if (symbol == "*") return narrow(a * b);
  if (symbol == "**") {
    int64_t power = 1;
    for (; b > 0; --b, Budget::spend(Budget::kStep)) power = narrow(power * a);
    return power;
  }
  const __int128_t remainder = (a % b + b) % b;
  return narrow(symbol == "%" ? remainder : (a - remainder) / b);
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.as_real();
  const double b = right.as_real();
  require(b != 0 || (symbol[0] != '/' && symbol != "%"), "division by zero");
  if (left.is_whole() && right.is_whole() && symbol != "/" && (symbol != "**" || b >= 0)) {
    return whole_arithmetic(symbol, left.as_integer(), right.as_integer());
  }
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (symbol == "/") return a / b;
  if (symbol == "**") return std::pow(a, b);
  return symbol == "%" ? a - b * std::floor(a / b) : std::floor(a / b);
}

Value concatenate(const Value& a, const Value& b) {
  if (a.is(Value::string)) {
    Text text = a.as_text();
    append(text, b.as_text());
    return text;
  }
  List items = a.as_list();
  items.insert(items.end(), b.as_list().begin(), b.as_list().end());
  return {std::move(items), a.flavor()};
}

Value repeat(const Value& sequence, int64_t times) {
  Text text;
  List items;
  for (; times > 0; --times, Budget::spend(Budget::kStep)) {
    if (sequence.is(Value::string)) {
      append(text, sequence.as_text());
    } else {
      std::ranges::move(sequence.items(), std::back_inserter(items));
    }
  }
  return sequence.is(Value::string) ? Value(std::move(text)) : Value(std::move(items), sequence.flavor());
}

bool is_sequence(const Value& value) { return value.is(Value::string) || value.is(Value::list); }

template <class Sequence>
Sequence slice(const Sequence& all, const Value& start, const Value& stop, int64_t step) {
  const int64_t size = std::ssize(all);
  const int64_t first = step > 0 ? 0 : -1;
  const int64_t last = first + size;
  const auto bound = [&](const Value& index, int64_t if_none) {
    if (index.is(Value::none)) return if_none;
    return std::clamp(index.as_integer() + (index.as_integer() < 0 ? size : 0), first, last);
  };
  step = std::clamp(step, -size - 1, size + 1);
  const int64_t end = bound(stop, step > 0 ? last : first);
  Sequence part;
  for (int64_t at = bound(start, step > 0 ? first : last); step > 0 ? at < end : at > end; at += step) {
    part.push_back(all[at]);
  }
  return part;
}

}  // namespace

bool equal(const Value& a, const Value& b) {
  Budget::spend(2);
  if (a.is_whole() && b.is_whole()) return a.as_integer() == b.as_integer();
  if (a.is_number() && b.is_number()) return a.as_real() == b.as_real();
  if (a.type() != b.type()) return false;
  switch (a.type()) {
    case Value::string:
      return equal(TextView(a.as_text()), TextView(b.as_text()));
    case Value::list:
      return a.flavor() == b.flavor() &&
             std::ranges::equal(a.as_list(), b.as_list(),
                                [](const Value& x, const Value& y) { return equal(x, y); });
    case Value::dict:
      return a.as_dict().size() == b.as_dict().size() &&
             std::ranges::all_of(a.as_dict(), [&](const auto& member) {
               const Value* other = b.find(member.first);
               return other != nullptr && equal(member.second, *other);
             });
    case Value::function:
      return &a.as_function() == &b.as_function();
    case Value::name_space:
      return &a.as_namespace() == &b.as_namespace();
    default:
      return true;
  }
}

bool less(const Value& a, const Value& b) {
  Budget::spend(2);
  if (a.is(Value::string)) return std::is_lt(compare(a.as_text(), b.as_text()));
  return a.is_whole() && b.is_whole() ? a.as_integer() < b.as_integer() : a.as_real() < b.as_real();
}

Value apply_operator(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "==") return equal(a, b);
  if (symbol == "!=") return !equal(a, b);
  if (symbol == "<") return less(a, b);
  if (symbol == ">") return less(b, a);
  if (symbol == "<=") return less(a, b) || equal(a, b);
  if (symbol == ">=") return less(b, a) || equal(a, b);
  if (symbol == "in") return contains(b, a);
  if (symbol == "not in") return !contains(b, a);
  if (symbol == "~") return concatenate(to_string(a), to_string(b));
  if (a.is_number() && b.is_number()) return arithmetic(symbol, a, b);
  if (symbol == "+" && is_sequence(a) && a.type() == b.type()) return concatenate(a, b);
  if (symbol == "*" && is_sequence(a) && b.is_whole()) return repeat(a, b.as_integer());
  if (symbol == "*" && is_sequence(b) && a.is_whole()) return repeat(b, a.as_integer());
  fail("cannot apply {} to {} and {}", symbol, a.description(), b.description());
}

Value item_of(const Value& object, const Value& key) {
  if (object.is(Value::dict)) {
    const Value* value = object.find(key);
    return value != nullptr ? *value : Value();
  }
  if (object.is(Value::name_space) && key.is(Value::string)) {
    const auto found = object.as_namespace().find(to_utf8(key.as_text()));
    return found != object.as_namespace().end() ? found->second : Value();
  }
  if (!is_sequence(object) || !key.is_whole()) return {};
  const int64_t size = object.is(Value::list) ? std::ssize(object.as_list()) : std::ssize(object.as_text());
  const int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  return object.is(Value::list) ? object.as_list()[index] : Value(Text(1, object.as_text()[index]));
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is(Value::none) ? 1 : step.as_integer();
  require(stride != 0, "a slice's step cannot be zero");
  if (object.is(Value::string)) return slice(object.as_text(), start, stop, stride);
  return {slice(object.as_list(), start, stop, stride), object.flavor()};
}

void set_member(Dict& members, Value key, Value value) {
  const auto same =
      std::ranges::find_if(members, [&](const auto& member) { return equal(member.first, key); });
  if (same == members.end()) {
    members.emplace_back(std::move(key), std::move(value));
  } else {
    same->second = std::move(value);
  }
}

}  // namespace tonic::jinja
