#pragma once

// Reads a JSON Schema's keywords, and is where those that cannot be enforced are refused or let go.

#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/json.h"
#include "grammar/strictness.h"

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
constexpr JsonTypes kNumber = kInteger | kFraction;
constexpr JsonTypes kScalar = kAnyType & ~(kArray | kObject);

JsonTypes type_of(const Json& value);

// One schema within a document.
struct Subschema {
  // Each holds a value of the right type, and goes by its name in draft 2020-12.
  std::vector<std::pair<std::string_view, const Json*>> keywords;
  std::vector<const Json*> included;  // By $ref and allOf.
  JsonTypes allowed = kAnyType;
  JsonTypes described = 0;  // The types that its keywords say more about.

  const Json* find(std::string_view keyword) const;

  // Apart from what it includes.
  bool asks_nothing() const { return keywords.empty() && allowed == kAnyType; }
};

class SchemaDocument {
 public:
  // The root outlives this, and is what $ref starts from.
  SchemaDocument(const Json& root, Strictness strictness) : root_(root), strictness_(strictness) {}

  bool is_strict() const { return strictness_ == Strictness::strict; }

  // The same object for the same place in the document.
  const Subschema& read(const Json& schema);

  // If the document is strict, throws an Error that says where in it the value is. Otherwise the caller goes
  // on without what the value asks.
  void cannot_enforce(const Json& value, std::string_view reason) const;

 private:
  void read_keyword(std::string_view name, const Json& value, Subschema& into);
  JsonTypes read_types(const Json& names) const;
  const Json* resolve(const Json& reference) const;

  const Json& root_;
  Strictness strictness_;
  std::unordered_map<const Json*, Subschema> subschemas_;
};

}  // namespace tonic
