#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "chat/jinja/text.h"

namespace tonic::jinja {

class Value;
struct Arguments;

struct None {};
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;
using Function = std::function<Value(const Arguments&)>;
using Variables = std::map<std::string, Value, std::less<>>;

// A Python value in Jinja's sandbox, cheap to copy. All are immutable except namespaces, which the
// interpreter owns, so there are no cycles of ownership.
class Value {
 public:
  enum Type { undefined, none, boolean, integer, real, string, list, dict, function, name_space };

  // Tuples print differently from lists, and a generator is true even when empty.
  enum class Flavor : uint8_t { list, tuple, generator };

  Value() = default;
  Value(None /*none*/) : data_(None{}) {}
  Value(bool flag) : data_(flag) {}
  Value(int64_t number) : data_(number) {}
  Value(double number) : data_(number) {}
  Value(Text text);
  Value(TextView text) : Value(Text(text)) {}
  Value(const char32_t* text) : Value(Text(text)) {}
  Value(List items, Flavor flavor = Flavor::list);
  Value(Dict members);
  explicit Value(Function body) : data_(std::make_shared<const Function>(std::move(body))) {}
  // `captured` is a value that the function keeps alive.
  Value(Function body, const Value& captured) : Value(std::move(body)) { contain(captured); }
  explicit Value(Variables* attributes) : data_(attributes) {}

  Type type() const { return static_cast<Type>(data_.index()); }
  bool is(Type wanted) const { return type() == wanted; }
  bool is_whole() const { return is(boolean) || is(integer); }
  bool is_number() const { return is_whole() || is(real); }
  Flavor flavor() const { return flavor_; }

  // "a string", for messages.
  std::string_view description() const;

  // Each throws if the value has another type, except that numbers widen.
  int64_t as_integer() const;
  double as_real() const;
  const Text& as_text() const;
  const List& as_list() const;
  const Dict& as_dict() const;
  const Function& as_function() const;
  Variables& as_namespace() const;

  bool truthy() const;

  // A dict's value for `key`, or null.
  const Value* find(const Value& key) const;

  // What a for loop walks: a list's items, a dict's keys or a string's characters.
  List items() const;

 private:
  template <Type kWanted>
  const auto& get() const;
  void contain(const Value& part);

  std::variant<std::monostate, None, bool, int64_t, double, std::shared_ptr<const Text>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, std::shared_ptr<const Function>,
               Variables*>
      data_;
  Flavor flavor_ = Flavor::list;
  uint8_t depth_ = 0;
};

struct Arguments {
  List positional;
  std::vector<std::pair<std::string, Value>> keywords;

  // The parameter that has this position or this name.
  Value get(size_t position, std::string_view name = {}, Value fallback = {}) const;
};

}  // namespace tonic::jinja
