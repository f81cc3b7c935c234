#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace tonic {

// A set of the kinds of JSON value. The type "number" is kInteger | kFraction.
using JsonTypes = unsigned;
constexpr JsonTypes kNull = 1;
constexpr JsonTypes kBoolean = 2;
constexpr JsonTypes kInteger = 4;
constexpr JsonTypes kFraction = 8;
constexpr JsonTypes kString = 16;
constexpr JsonTypes kArray = 32;
constexpr JsonTypes kObject = 64;
constexpr JsonTypes kAnyType = 127;

JsonTypes type_of(const Json& value);

// All that a JSON Schema asks of one value: the subschemas that apply to it, with $ref and allOf followed.
// Every keyword in them is one that we enforce, and holds a value of the right type.
class Constraints {
 public:
  // None as yet. The root outlives this, and is what $ref starts from.
  explicit Constraints(const Json& root) : root_(&root) {}

  // Throws if the schema is malformed or uses a keyword that we lack.
  Constraints with(const Json& schema) const;

  // Equal for equal constraints, as long as no alternatives have been taken.
  const std::vector<const Json*>& parts() const { return parts_; }

  // The keyword's values, from all the subschemas that have it.
  std::vector<const Json*> all(std::string_view keyword) const;

  // The lists under anyOf and oneOf. One must be taken from each before the rest means anything.
  struct Alternatives {
    const Json* options;
    bool exclusive;
  };
  bool has_alternatives() const { return !alternatives_.empty(); }
  Alternatives take_alternatives();

  JsonTypes allowed_types() const { return allowed_; }

  // The types that some keyword other than `type` says more about.
  JsonTypes described_types() const { return described_; }

  // What enum and const leave, if there are any.
  std::optional<std::vector<const Json*>> listed_values() const;

  // The names under `properties` and then under `required`, once each.
  std::vector<std::string_view> property_names() const;
  bool is_required(std::string_view name) const;
  Constraints of_property(std::string_view name) const;
  Constraints of_item(size_t index) const;

  // From the subschemas under a keyword such as `items`.
  Constraints under(std::string_view keyword) const;

  // Throws an Error that says where in the root the value is.
  [[noreturn]] void refuse(const Json& value, std::string_view reason) const;

 private:
  void add(const Json& schema, std::vector<const Json*>& visited);
  void read_keyword(std::string_view name, const Json& value);
  JsonTypes read_types(const Json& names) const;
  const Json& resolve(const Json& reference) const;

  const Json* root_;
  std::vector<const Json*> parts_;
  std::vector<Alternatives> alternatives_;
  JsonTypes allowed_ = kAnyType;
  JsonTypes described_ = 0;
};

}  // namespace tonic
