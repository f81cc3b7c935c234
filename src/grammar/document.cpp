#include "grammar/document.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/percent.h"

namespace tonic {
namespace {

constexpr JsonTypes kSchema = kObject | kBoolean;

struct Keyword {
  JsonTypes value;
  JsonTypes describes = 0;
};

// Any name that is in neither table is an annotation, as the standard has it.
const Keyword* find_keyword(std::string_view name) {
  static const std::map<std::string_view, Keyword> keywords{{"$ref", {kString}},
                                                            {"allOf", {kArray}},
                                                            {"anyOf", {kArray}},
                                                            {"oneOf", {kArray}},
                                                            {"not", {kSchema}},
                                                            {"type", {kString | kArray}},
                                                            {"enum", {kArray}},
                                                            {"const", {kAnyType}},
                                                            {"minimum", {kNumber, kNumber}},
                                                            {"maximum", {kNumber, kNumber}},
                                                            {"exclusiveMinimum", {kNumber, kNumber}},
                                                            {"exclusiveMaximum", {kNumber, kNumber}},
                                                            {"multipleOf", {kNumber, kNumber}},
                                                            {"minLength", {kInteger, kString}},
                                                            {"maxLength", {kInteger, kString}},
                                                            {"pattern", {kString, kString}},
                                                            {"format", {kString, kString}},
                                                            {"items", {kSchema, kArray}},
                                                            {"prefixItems", {kArray, kArray}},
                                                            {"minItems", {kInteger, kArray}},
                                                            {"maxItems", {kInteger, kArray}},
                                                            {"uniqueItems", {kBoolean, kArray}},
                                                            {"properties", {kObject, kObject}},
                                                            {"required", {kArray, kObject}},
                                                            {"additionalProperties", {kSchema, kObject}},
                                                            {"patternProperties", {kObject, kObject}},
                                                            {"minProperties", {kInteger, kObject}},
                                                            {"maxProperties", {kInteger, kObject}},
                                                            {"propertyNames", {kSchema, kObject}}};
  const auto found = keywords.find(name);
  return found != keywords.end() ? &found->second : nullptr;
}

bool is_lacking(std::string_view name) {
  static const std::set<std::string_view> names{
      "$dynamicRef",      "$recursiveRef",    "if",
      "contains",         "dependencies",     "dependentRequired",
      "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"};
  return names.contains(name);
}

// Draft 7 writes a tuple as a list under `items`, and draft 4 makes a bound exclusive with a flag beside it.
// Returns no name for such a flag.
std::string_view current_name(std::string_view name, const Json& value, const Json& schema) {
  const auto beside = [&](std::string_view other, auto test) {
    const auto found = schema.find(other);
    return found != schema.end() && std::invoke(test, *found);
  };
  const auto is_set = [](const Json& flag) { return flag == true; };
  if (name == "items" && value.is_array()) return "prefixItems";
  if (name == "additionalItems" && beside("items", &Json::is_array)) return "items";
  if (name == "minimum" && beside("exclusiveMinimum", is_set)) return "exclusiveMinimum";
  if (name == "maximum" && beside("exclusiveMaximum", is_set)) return "exclusiveMaximum";
  return name.starts_with("exclusiveM") && value.is_boolean() ? "" : name;
}

std::optional<std::string> path_to(const Json& target, const Json& from) {
  if (&from == &target) return "";
  if (!from.is_structured()) return std::nullopt;
  for (const auto& item : from.items()) {
    if (const auto rest = path_to(target, item.value())) return "/" + item.key() + *rest;
  }
  return std::nullopt;
}

}  // namespace

JsonTypes type_of(const Json& value) {
  if (value.is_number()) return std::floor(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

const Json* Subschema::find(std::string_view keyword) const {
  const auto found = std::ranges::find(keywords, keyword, &decltype(keywords)::value_type::first);
  return found != keywords.end() ? found->second : nullptr;
}

void SchemaDocument::cannot_enforce(const Json& value, std::string_view reason) const {
  if (is_strict()) fail("the schema at #{}: {}", path_to(value, root_).value_or(""), reason);
}

const Subschema& SchemaDocument::read(const Json& schema) {
  const auto [found, is_new] = subschemas_.try_emplace(&schema);
  Subschema& subschema = found->second;
  if (!is_new) return subschema;
  if (schema.is_object()) {
    for (const auto& [name, value] : schema.get_ref<const Json::object_t&>())
      read_keyword(current_name(name, value, schema), value, subschema);
  } else if (!schema.is_boolean()) {
    cannot_enforce(schema, "a schema must be an object or a boolean");
  } else if (schema == false) {
    subschema.allowed = 0;
  }
  return subschema;
}

void SchemaDocument::read_keyword(std::string_view name, const Json& value, Subschema& into) {
  if (is_lacking(name)) return cannot_enforce(value, fmt::format("'{}' is not supported", name));
  const Keyword* keyword = find_keyword(name);
  if (keyword == nullptr || (name == "uniqueItems" && value == false) ||
      (name == "minProperties" && value == 0))
    return;
  const bool is_malformed = (type_of(value) & keyword->value) == 0 ||
                            (keyword->value == kInteger && value.get<double>() < 0) ||
                            (name == "required" && !std::ranges::all_of(value, &Json::is_string));
  if (is_malformed)
    return cannot_enforce(value, fmt::format("'{}' cannot be this {}", name, value.type_name()));

  if (name == "type") {
    into.allowed &= read_types(value);
  } else if (name == "not") {
    if (value == true || value == Json::object()) {
      into.allowed = 0;
    } else if (value != false) {
      cannot_enforce(value, "'not' is supported only of the empty schema");
    }
  } else if (name == "$ref") {
    if (const Json* target = resolve(value)) into.included.insert(into.included.begin(), target);
  } else if (name == "allOf") {
    for (const Json& other : value) into.included.push_back(&other);
  } else {
    into.keywords.emplace_back(name, &value);
    into.described |= keyword->describes;
  }
}

JsonTypes SchemaDocument::read_types(const Json& names) const {
  static const std::map<std::string, JsonTypes> known{
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  JsonTypes types = 0;
  for (const Json& name : names) {  // A lone name is a range of one.
    const auto found = name.is_string() ? known.find(name.get<std::string>()) : known.end();
    if (found == known.end()) cannot_enforce(name, fmt::format("there is no type {:.40}", name.dump()));
    types |= found != known.end() ? found->second : kAnyType;
  }
  return types;
}

const Json* SchemaDocument::resolve(const Json& reference) const {
  const std::string target = percent_decoded(reference.get_ref<const std::string&>());
  if (target != "#" && !target.starts_with("#/")) {
    cannot_enforce(reference,
                   "a '$ref' that is not a path within the schema, such as #/$defs/name, is not supported");
    return nullptr;
  }
  try {
    return &root_.at(Json::json_pointer(target.substr(1)));
  } catch (const Json::exception&) {
    cannot_enforce(reference, fmt::format("there is nothing at {:.200}", reference.dump()));
    return nullptr;
  }
}

}  // namespace tonic
