#include "grammar/constraints.h"

#include <algorithm>
#include <set>
#include <span>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace tonic {
namespace {

constexpr size_t kMaxParts = 128;

const Json* member(const Json* object, std::string_view name) {
  if (object == nullptr) return nullptr;
  const auto found = object->find(name);
  return found != object->end() ? &*found : nullptr;
}

}  // namespace

Constraints Constraints::with(const Json& schema) const {
  Constraints more = *this;
  std::vector<const Json*> visited;
  more.add(schema, visited);
  return more;
}

Constraints Constraints::only(JsonTypes types) const {
  Constraints fewer = *this;
  fewer.allowed_ &= types;
  return fewer;
}

// `visited` holds every subschema met for this value. A bare $ref is not a part, so that all the uses of one
// definition have the same parts.
void Constraints::add(const Json& schema, std::vector<const Json*>& visited) {
  if (visited.size() == kMaxParts) {
    return document_->cannot_enforce(
        schema, fmt::format("$ref and allOf go round in a circle, or join over {} schemas", kMaxParts));
  }
  visited.push_back(&schema);
  const Subschema& part = document_->read(schema);
  if (std::ranges::count(parts_, &part) > 0) return;

  if (!part.asks_nothing()) parts_.push_back(&part);
  allowed_ &= part.allowed;
  described_ |= part.described;
  for (const auto& [name, value] : part.keywords) {
    if (name == "anyOf" || name == "oneOf") alternatives_.push_back({value, name == "oneOf"});
  }
  for (const Json* other : part.included) add(*other, visited);
}

std::vector<const Json*> Constraints::all(std::string_view keyword) const {
  std::vector<const Json*> values;
  for (const Subschema* part : parts_) {
    if (const Json* value = part->find(keyword)) values.push_back(value);
  }
  return values;
}

Constraints::Alternatives Constraints::take_alternatives() {
  const Alternatives taken = alternatives_.back();
  alternatives_.pop_back();
  return taken;
}

bool Constraints::writes_other_properties() const {
  const std::vector<const Json*> others = all("additionalProperties");
  if (others.empty()) return all("properties").empty() && all("patternProperties").empty();
  return std::ranges::none_of(others, [](const Json* schema) { return *schema == false; });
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

Constraints Constraints::of_property(std::optional<std::string_view> name, const PatternTest& matches) const {
  Constraints inner(*document_);
  for (const Subschema* part : parts_) {
    const Json* named = name ? member(part->find("properties"), *name) : nullptr;
    bool is_additional = named == nullptr;
    if (named != nullptr) inner = inner.with(*named);
    if (const Json* patterns = part->find("patternProperties")) {
      for (const auto& [pattern, schema] : patterns->get_ref<const Json::object_t&>()) {
        if (!matches(pattern)) continue;
        inner = inner.with(schema);
        is_additional = false;
      }
    }
    const Json* additional = part->find("additionalProperties");
    if (is_additional && additional != nullptr) inner = inner.with(*additional);
  }
  return inner;
}

Constraints Constraints::of_item(size_t index) const {
  Constraints inner(*document_);
  for (const Subschema* part : parts_) {
    const Json* first = part->find("prefixItems");
    const Json* schema = first != nullptr && index < first->size() ? &(*first)[index] : part->find("items");
    if (schema != nullptr) inner = inner.with(*schema);
  }
  return inner;
}

Constraints Constraints::under(std::string_view keyword) const {
  Constraints inner(*document_);
  for (const Json* schema : all(keyword)) inner = inner.with(*schema);
  return inner;
}

}  // namespace tonic
