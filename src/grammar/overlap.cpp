#include "grammar/overlap.h"

#include <algorithm>
#include <map>

#include <nlohmann/json.hpp>

namespace tonic {
namespace {

// Whether it is plain that nothing we write for `written` is valid under `other`.
bool rules_out(const Constraints& written, const Constraints& other, SchemaBudget& budget,
               bool look_inside = true) {
  budget.charge();
  if (const auto ours = written.listed_values()) {
    const auto theirs = other.listed_values();
    return std::ranges::none_of(*ours, [&](const Json* value) {
      if (ours->size() > 1) budget.charge();
      const auto may_equal = [&](const Json* listed) { return value->is_structured() || *listed == *value; };
      return (type_of(*value) & other.allowed_types()) != 0 &&
             (!theirs || std::ranges::any_of(*theirs, may_equal));
    });
  }
  const bool is_settled = look_inside && !written.has_alternatives();
  const JsonTypes shared =
      (is_settled ? written.types_to_write() : written.allowed_types()) & other.allowed_types();
  if (shared != kObject || !look_inside) return shared == 0;
  if (!written.all("patternProperties").empty() || !other.all("patternProperties").empty()) return false;

  const std::vector<std::string_view> names = written.property_names();
  const auto clashes = [&](std::string_view name) {
    return (written.is_required(name) || other.is_required(name)) &&
           rules_out(written.of_property(name, {}), other.of_property(name, {}), budget, false);
  };
  const auto is_missing = [&](std::string_view name) {
    return other.is_required(name) && std::ranges::count(names, name) == 0;
  };
  return std::ranges::any_of(names, clashes) || (is_settled && !written.writes_other_properties() &&
                                                 std::ranges::any_of(other.property_names(), is_missing));
}

// The options that may overlap another. One that lists scalars which no other lists can meet only these.
std::vector<size_t> suspects_among(std::span<const Constraints> options) {
  std::vector<size_t> suspects;
  std::map<Json, size_t> owners;
  for (size_t index = 0; index < options.size(); ++index) {
    const auto is_its_own = [&](const Json* value) {
      return value->is_primitive() && owners.try_emplace(*value, index).first->second == index;
    };
    const auto values = options[index].listed_values();
    if (!values || !std::ranges::all_of(*values, is_its_own)) suspects.push_back(index);
  }
  return suspects;
}

}  // namespace

std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const Constraints> options,
                                                      std::span<const Rule> rules, SchemaBudget& budget) {
  const auto strays = [&](size_t written, size_t other) {
    return written != other && rules[written] != Rule::none &&
           !rules_out(options[written], options[other], budget);
  };
  const std::vector<size_t> suspects = suspects_among(options);
  for (size_t index = 0; index < options.size(); ++index) {
    const bool is_suspect = std::ranges::binary_search(suspects, index);
    for (const size_t suspect : suspects) {
      if (strays(index, suspect) || (!is_suspect && strays(suspect, index))) return std::pair(index, suspect);
    }
  }
  return std::nullopt;
}

}  // namespace tonic
