#include "grammar/constraints.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/percent.h"

namespace tonic {
namespace {

constexpr size_t kMaxParts = 128;
constexpr JsonTypes kNumber = kInteger | kFraction;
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
                                                            {"properties", {kObject, kObject}},
                                                            {"required", {kArray, kObject}},
                                                            {"additionalProperties", {kSchema, kObject}},
                                                            {"propertyNames", {kSchema, kObject}}};
  const auto found = keywords.find(name);
  return found != keywords.end() ? &found->second : nullptr;
}

bool is_lacking(std::string_view name, const Json& value) {
  static const std::set<std::string_view> names{
      "$dynamicRef",      "$recursiveRef",        "not",           "if",
      "contains",         "uniqueItems",          "dependencies",  "dependentRequired",
      "dependentSchemas", "minProperties",        "maxProperties", "patternProperties",
      "unevaluatedItems", "unevaluatedProperties"};
  const bool asks_nothing =
      (name == "uniqueItems" && value == false) || (name == "minProperties" && value == 0);
  return names.contains(name) && !asks_nothing;
}

const Json* member(const Json* object, std::string_view name) {
  if (object == nullptr) return nullptr;
  const auto found = object->find(name);
  return found != object->end() ? &*found : nullptr;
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

void Constraints::refuse(const Json& value, std::string_view reason) const {
  fail("the schema at #{}: {}", path_to(value, *root_).value_or(""), reason);
}

Constraints Constraints::with(const Json& schema) const {
  Constraints more = *this;
  std::vector<const Json*> visited;
  more.add(schema, visited);
  return more;
}

// `visited` holds every subschema met for this value. A bare $ref is not a part, so that all the uses of one
// definition have the same parts.
void Constraints::add(const Json& schema, std::vector<const Json*>& visited) {
  if ((type_of(schema) & kSchema) == 0) refuse(schema, "a schema must be an object or a boolean");
  if (visited.size() == kMaxParts) {
    refuse(schema, fmt::format("$ref and allOf go round in a circle, or join over {} schemas", kMaxParts));
  }
  visited.push_back(&schema);
  if (std::ranges::count(parts_, &schema) > 0) return;

  if (schema.is_boolean()) {
    if (schema == true) return;
    allowed_ = 0;
    parts_.push_back(&schema);
    return;
  }
  bool is_part = false;
  for (const auto& [name, value] : schema.get_ref<const Json::object_t&>()) {
    if (is_lacking(name, value)) refuse(value, fmt::format("'{}' is not supported", name));
    if (find_keyword(name) == nullptr) continue;
    read_keyword(name, value);
    is_part |= name != "$ref" && name != "allOf";
  }
  if (is_part) parts_.push_back(&schema);

  if (const Json* reference = member(&schema, "$ref")) add(resolve(*reference), visited);
  if (const Json* others = member(&schema, "allOf")) {
    for (const Json& other : *others) add(other, visited);
  }
}

void Constraints::read_keyword(std::string_view name, const Json& value) {
  const Keyword& keyword = *find_keyword(name);
  if (name == "items" && value.is_array())
    refuse(value, "a list under 'items' is not supported: use prefixItems");
  const bool is_malformed = (type_of(value) & keyword.value) == 0 ||
                            (keyword.value == kInteger && value.get<double>() < 0) ||
                            (name == "required" && !std::ranges::all_of(value, &Json::is_string));
  if (is_malformed) refuse(value, fmt::format("'{}' cannot be this {}", name, value.type_name()));

  described_ |= keyword.describes;
  if (name == "type") allowed_ &= read_types(value);
  if (name == "anyOf" || name == "oneOf") alternatives_.push_back({&value, name == "oneOf"});
}

JsonTypes Constraints::read_types(const Json& names) const {
  static const std::map<std::string, JsonTypes> known{
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  JsonTypes types = 0;
  for (const Json& name : names) {  // A lone name is a range of one.
    const auto found = name.is_string() ? known.find(name.get<std::string>()) : known.end();
    if (found == known.end()) refuse(name, fmt::format("there is no type {:.40}", name.dump()));
    types |= found->second;
  }
  return types;
}

const Json& Constraints::resolve(const Json& reference) const {
  const std::string target = percent_decoded(reference.get_ref<const std::string&>());
  if (target != "#" && !target.starts_with("#/")) {
    refuse(reference,
           "a '$ref' that is not a path within the schema, such as #/$defs/name, is not supported");
  }
  try {
    return root_->at(Json::json_pointer(target.substr(1)));
  } catch (const Json::exception&) {
    refuse(reference, fmt::format("there is nothing at {:.200}", reference.dump()));
  }
}

std::vector<const Json*> Constraints::all(std::string_view keyword) const {
  std::vector<const Json*> values;
  for (const Json* part : parts_) {
    if (const Json* value = member(part, keyword)) values.push_back(value);
  }
  return values;
}

Constraints::Alternatives Constraints::take_alternatives() {
  const Alternatives taken = alternatives_.back();
  alternatives_.pop_back();
  return taken;
}

std::optional<std::vector<const Json*>> Constraints::listed_values() const {
  std::optional<std::vector<const Json*>> values;
  const auto keep = [&](std::span<const Json> listed) {
    if (!values) {
      values.emplace();
      for (const Json& value : listed) values->push_back(&value);
      return;
    }
    std::set<std::string> texts;
    for (const Json& value : listed) texts.insert(value.dump());
    std::erase_if(*values, [&](const Json* value) { return !texts.contains(value->dump()); });
  };
  for (const Json* value : all("const")) keep({value, 1});
  for (const Json* list : all("enum")) keep(list->get_ref<const Json::array_t&>());
  return values;
}

std::vector<std::string_view> Constraints::property_names() const {
  std::vector<std::string_view> names;
  std::set<std::string_view> seen;
  const auto note = [&](const std::string& name) {
    if (seen.insert(name).second) names.emplace_back(name);
  };
  for (const Json* properties : all("properties")) {
    for (const auto& property : properties->get_ref<const Json::object_t&>()) note(property.first);
  }
  for (const Json* required : all("required")) {
    for (const Json& name : *required) note(name.get_ref<const std::string&>());
  }
  return names;
}

bool Constraints::is_required(std::string_view name) const {
  const auto is_it = [&](const Json& entry) { return entry.get_ref<const std::string&>() == name; };
  return std::ranges::any_of(all("required"),
                             [&](const Json* list) { return std::ranges::any_of(*list, is_it); });
}

Constraints Constraints::of_property(std::string_view name) const {
  Constraints inner(*root_);
  for (const Json* part : parts_) {
    const Json* schema = member(member(part, "properties"), name);
    if (schema == nullptr) schema = member(part, "additionalProperties");
    if (schema != nullptr) inner = inner.with(*schema);
  }
  return inner;
}

Constraints Constraints::of_item(size_t index) const {
  Constraints inner(*root_);
  for (const Json* part : parts_) {
    const Json* first = member(part, "prefixItems");
    const Json* schema = first != nullptr && index < first->size() ? &(*first)[index] : member(part, "items");
    if (schema != nullptr) inner = inner.with(*schema);
  }
  return inner;
}

Constraints Constraints::under(std::string_view keyword) const {
  Constraints inner(*root_);
  for (const Json* schema : all(keyword)) inner = inner.with(*schema);
  return inner;
}

}  // namespace tonic
