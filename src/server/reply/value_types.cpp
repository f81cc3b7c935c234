#include "server/reply/value_types.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "core/interruption.h"

namespace tonic {
namespace {

// By nlohmann's names, which are JSON Schema's.
constexpr auto kTypeNames =
    std::to_array<std::string_view>({"null", "boolean", "number", "string", "array", "object"});
constexpr uint8_t kAllTypes = (1 << kTypeNames.size()) - 1;

constexpr uint8_t bit_of(std::string_view name) {
  return (1 << (std::ranges::find(kTypeNames, name == "integer" ? "number" : name) - kTypeNames.begin())) &
         kAllTypes;
}

constexpr uint8_t kOnlyString = bit_of("string");

// `steps` ends the search in schemas that refer to themselves.
uint8_t type_bits(const Json& schema, const Json& root, int& steps) {
  interruption_point();
  if (!schema.is_object() || --steps < 0) return kAllTypes;
  uint8_t bits = kAllTypes;
  const auto narrow_to_any_of = [&](const char* keyword, const auto& bits_of) {
    if (!schema.contains(keyword)) return;
    uint8_t listed = 0;
    for (const Json& item : schema[keyword]) listed |= bits_of(item);
    bits &= listed;
  };
  const auto of_schema = [&](const Json& part) { return type_bits(part, root, steps); };
  narrow_to_any_of("type",
                   [](const Json& name) { return name.is_string() ? bit_of(name.get<std::string>()) : 0; });
  narrow_to_any_of("enum", [](const Json& value) { return bit_of(value.type_name()); });
  for (const char* keyword : {"anyOf", "oneOf", "allOf"}) narrow_to_any_of(keyword, of_schema);
  if (schema.contains("const")) bits &= bit_of(schema["const"].type_name());
  if (const Json* referent = referent_of(schema, root)) bits &= of_schema(*referent);
  if (schema.value("nullable", Json()) == true) bits |= bit_of("null");
  return bits != 0 ? bits : kAllTypes;
}

}  // namespace

ValueTypes ValueTypes::any() { return ValueTypes(kAllTypes); }
ValueTypes ValueTypes::only_string() { return ValueTypes(kOnlyString); }

ValueTypes ValueTypes::of(const Json& schema, const Json& root) {
  int steps = 1024;
  return ValueTypes(type_bits(schema, root, steps));
}

bool ValueTypes::allows(const Json& value) const { return (bits_ & bit_of(value.type_name())) != 0; }

const Json* referent_of(const Json& schema, const Json& root) try {
  if (!schema.contains("$ref")) return nullptr;
  const auto& reference = schema["$ref"].get_ref<const std::string&>();
  return reference.starts_with('#') ? &root.at(Json::json_pointer(reference.substr(1))) : nullptr;
} catch (const Json::exception&) {
  return nullptr;
}

}  // namespace tonic
