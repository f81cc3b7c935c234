#include "chat/jinja/value.h"

#include <algorithm>

#include "chat/jinja/limits.h"
#include "chat/jinja/operators.h"

namespace tonic::jinja {
namespace {

constexpr std::string_view kDescriptions[] = {
    "an undefined value", "none",   "a boolean", "an integer", "a float",
    "a string",           "a list", "a dict",    "a function", "a namespace"};

}  // namespace

Value::Value(Text text) {
  Budget::spend(Budget::kStep + std::ssize(text));
  data_ = std::make_shared<const Text>(std::move(text));
}

Value::Value(List items, Flavor flavor) : flavor_(flavor) {
  for (const Value& item : items) contain(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Dict members) {
  for (const auto& [key, value] : members) {
    contain(key);
    contain(value);
  }
  data_ = std::make_shared<const Dict>(std::move(members));
}

// Printing, comparing and destroying a value all recurse over its parts.
void Value::contain(const Value& part) {
  constexpr int kMaxDepth = 200;
  Budget::spend(Budget::kStep / 2);
  require(part.depth_ < kMaxDepth, "a value nests deeper than {} levels", kMaxDepth);
  depth_ = std::max<uint8_t>(depth_, part.depth_ + 1);
}

std::string_view Value::description() const { return kDescriptions[type()]; }

template <Value::Type kWanted>
const auto& Value::get() const {
  require(is(kWanted), "expected {}, not {}", kDescriptions[kWanted], description());
  return std::get<kWanted>(data_);
}

int64_t Value::as_integer() const { return is(boolean) ? int64_t{get<boolean>()} : get<integer>(); }
double Value::as_real() const { return is(real) ? get<real>() : static_cast<double>(as_integer()); }
const Text& Value::as_text() const { return *get<string>(); }
const List& Value::as_list() const { return *get<list>(); }
const Dict& Value::as_dict() const { return *get<dict>(); }
const Function& Value::as_function() const { return *get<function>(); }
Variables& Value::as_namespace() const { return *get<name_space>(); }

bool Value::truthy() const {
  if (is_number()) return as_real() != 0;
  if (is(string)) return !as_text().empty();
  if (is(list)) return !as_list().empty() || flavor_ == Flavor::generator;
  if (is(dict)) return !as_dict().empty();
  return !is(undefined) && !is(none);
}

const Value* Value::find(const Value& key) const {
  for (const auto& [name, value] : as_dict()) {
    if (equal(name, key)) return &value;
  }
  return nullptr;
}

List Value::items() const {
  List items;
  if (is(string)) {
    for (const char32_t element : as_text()) items.emplace_back(Text(1, element));
  } else if (is(dict)) {
    for (const auto& member : as_dict()) items.push_back(member.first);
  } else if (!is(undefined)) {
    items = as_list();
  }
  Budget::spend(std::ssize(items) * Budget::kStep / 2);
  return items;
}

Value Arguments::get(size_t position, std::string_view name, Value fallback) const {
  if (position < positional.size()) return positional[position];
  for (const auto& [keyword, value] : keywords) {
    if (keyword == name) return value;
  }
  return fallback;
}

}  // namespace tonic::jinja
