#include "grammar/type_compiler.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "grammar/formats.h"
#include "grammar/numbers.h"
#include "grammar/regex.h"

namespace tonic {
namespace {

constexpr size_t kMaxProperties = 1000;

Counts read_counts(const Constraints& constraints, std::string_view least, std::string_view most) {
  const auto count = [](const Json* value) {
    return static_cast<int32_t>(std::min<double>(value->get<double>(), kUnbounded));
  };
  Counts counts;
  for (const Json* value : constraints.all(least)) counts.least = std::max(counts.least, count(value));
  for (const Json* value : constraints.all(most)) counts.most = std::min(counts.most, count(value));
  return counts;
}

}  // namespace

TypeCompiler::TypeCompiler(Rules& rules, SchemaDocument& document)
    : rules_(rules),
      document_(document),
      budget_(rules),
      syntax_(budget_.free_of_charge([&] { return JsonSyntax(rules); })) {}

Rule TypeCompiler::of_types(const Constraints& constraints, JsonTypes types) {
  std::vector<Rule> options;
  if ((types & kNull) != 0) options.push_back(rules_.text("null"));
  if ((types & kBoolean) != 0) options.push_back(rules_.choice({rules_.text("true"), rules_.text("false")}));
  if ((types & kNumber) != 0) options.push_back(number(constraints));
  if ((types & kString) != 0) options.push_back(string(constraints));
  if ((types & kArray) != 0) options.push_back(array(constraints));
  if ((types & kObject) != 0) options.push_back(object(constraints));
  return rules_.choice(options);
}

Rule TypeCompiler::number(const Constraints& constraints) {
  Numbers numbers{.whole = (constraints.allowed_types() & kFraction) == 0};
  for (const Json* value : constraints.all("multipleOf")) {
    if (numbers.require_multiple_of(value->get<double>())) continue;
    document_.cannot_enforce(*value,
                             fmt::format("'multipleOf' is supported only for integers up to {}, and for "
                                         "decimals that are one over such an integer",
                                         Numbers::kMaxDivisor));
  }
  const auto apply = [&](std::string_view keyword, auto limit, bool or_equal) {
    for (const Json* bound : constraints.all(keyword)) (numbers.*limit)(bound->get<long double>(), or_equal);
  };
  apply("minimum", &Numbers::require_above, true);
  apply("exclusiveMinimum", &Numbers::require_above, false);
  apply("maximum", &Numbers::require_below, true);
  apply("exclusiveMaximum", &Numbers::require_below, false);
  return number_rule(rules_, numbers);
}

Rule TypeCompiler::string(const Constraints& constraints) {
  std::optional<Rule> inside;
  const auto narrowed = [&](Rule rule) { return inside ? rules_.both(*inside, rule) : rule; };
  const auto narrow = [&](const Json& keyword, const std::function<Rule()>& make) {
    if (const auto rule = enforce(keyword, [&] { return narrowed(make()); })) inside = rule;
  };
  const std::vector<const Json*> patterns = constraints.all("pattern");
  for (const Json* format : constraints.all("format")) {
    const auto& name = format->get_ref<const std::string&>();
    if (const auto pattern = pattern_of_format(name)) {
      narrow(*format, [&] { return regex_rule(rules_, *pattern); });
    } else if (!is_mere_label(name, !patterns.empty())) {
      document_.cannot_enforce(*format, fmt::format("the 'format' {:.40} is not supported", format->dump()));
    }
  }
  for (const Json* pattern : patterns)
    narrow(*pattern, [&] { return syntax_.matching(pattern->get_ref<const std::string&>()); });
  const Counts length = read_counts(constraints, "minLength", "maxLength");
  const bool is_measured = length.least > 0 || length.most < kUnbounded;
  return syntax_.quoted(inside && !is_measured ? *inside : narrowed(syntax_.characters(length)));
}

Rule TypeCompiler::array(const Constraints& constraints) {
  const Counts counts = read_counts(constraints, "minItems", "maxItems");
  const Constraints items = constraints.under("items");
  const std::vector<const Json*> tuples = constraints.all("prefixItems");
  if (const auto unique = constraints.all("uniqueItems"); !unique.empty() && counts.most > 1) {
    const Rule scalars = settle(items.only(kScalar));  // First, since it limits the depth.
    if (tuples.empty() && is_after_scalars(items)) return syntax_.set(scalars, counts);
    document_.cannot_enforce(
        *unique.front(),
        "'uniqueItems' is not supported for tuples, or for items that are arrays or objects");
  }
  const auto item = [&](const Constraints& of_item, size_t index) {
    budget_.charge();
    return std::cmp_less(index, counts.least) ? needed_value(of_item) : value(of_item);
  };
  std::vector<Rule> first;
  for (const Json* list : tuples) {
    while (first.size() < list->size())
      first.push_back(item(constraints.of_item(first.size()), first.size()));
  }
  const Rule others = item(items, first.size());
  return syntax_.array(std::move(first), others, counts);
}

// Whether nothing that the schema is after is lost if only scalars are written.
bool TypeCompiler::is_after_scalars(Constraints constraints) {
  budget_.charge();
  if (constraints.has_alternatives()) {
    return std::ranges::all_of(*constraints.take_alternatives().options, [&](const Json& option) {
      return is_after_scalars(constraints.with(option));
    });
  }
  if (const auto values = constraints.listed_values())
    return std::ranges::all_of(*values, &Json::is_primitive);
  return constraints.parts().empty() || (constraints.types_to_write() & ~kScalar) == 0;
}

Rule TypeCompiler::object(const Constraints& constraints) {
  const std::vector<std::string_view> names = constraints.property_names();
  require(names.size() <= kMaxProperties, "an object in the schema has {} properties, and the limit is {}",
          names.size(), kMaxProperties);

  const Constraints on_names = constraints.under("propertyNames");
  const bool is_free = on_names.parts().empty();
  const Rule valid_name =
      is_free ? syntax_.any_string() : rules_.both(syntax_.any_string(), settle(on_names.only(kString)));
  const NamesByPattern patterns = name_patterns(constraints);

  std::vector<JsonSyntax::Listed> members;
  std::vector<Rule> spellings;
  for (const std::string_view name : names) {
    budget_.charge();
    const std::string text = Json(name).dump();
    const Constraints inner = constraints.of_property(
        name, [&](const std::string& pattern) { return rules_.matches(patterns.at(pattern), text); });
    const bool required = constraints.is_required(name);
    spellings.push_back(is_free || rules_.matches(valid_name, text) ? rules_.text(text) : Rule::none);
    members.push_back(
        {syntax_.member(spellings.back(), required ? needed_value(inner) : value(inner)), required});
  }
  const bool is_open = constraints.writes_other_properties() || !patterns.empty();
  const Rule other =
      is_open ? other_member(constraints, rules_.except(valid_name, rules_.choice(spellings)), patterns)
              : Rule::none;
  return counted_object(constraints, members, other);
}

TypeCompiler::NamesByPattern TypeCompiler::name_patterns(const Constraints& constraints) {
  NamesByPattern patterns;
  for (const Json* map : constraints.all("patternProperties")) {
    for (const auto& entry : map->get_ref<const Json::object_t&>()) {
      budget_.charge();
      const auto names = enforce(entry.second, [&] { return syntax_.matching(entry.first); });
      patterns[entry.first] = names ? syntax_.quoted(*names) : syntax_.any_string();
    }
  }
  return patterns;
}

// A member that is not listed. Its name matches one of the patterns, or none.
Rule TypeCompiler::other_member(const Constraints& constraints, Rule unlisted,
                                const NamesByPattern& patterns) {
  const auto matching_only = [&](std::optional<std::string_view> matched) {
    // `unlisted` comes in last, since to learn that nothing is left of it takes a search of all its states.
    Rule name = matched ? patterns.at(*matched) : syntax_.any_string();
    for (const auto& [pattern, names] : patterns)
      name = pattern == matched ? name : rules_.except(name, names);
    const auto matches = [&](const std::string& pattern) { return pattern == matched; };
    return syntax_.member(patterns.empty() ? unlisted : rules_.both(unlisted, name),
                          value(constraints.of_property(std::nullopt, matches)));
  };
  std::vector<Rule> options{constraints.writes_other_properties() ? matching_only(std::nullopt) : Rule::none};
  for (const auto& [pattern, names] : patterns) options.push_back(matching_only(pattern));
  return rules_.choice(options);
}

// Members that are not listed may repeat a name, so many of them are sure to be only one property.
Rule TypeCompiler::counted_object(const Constraints& constraints,
                                  const std::vector<JsonSyntax::Listed>& members, Rule other) {
  const auto [least, most] = read_counts(constraints, "minProperties", "maxProperties");
  const auto listed = static_cast<int32_t>(members.size());
  if (least > 1 && least > std::ranges::count(members, true, &JsonSyntax::Listed::required)) {
    document_.cannot_enforce(
        *constraints.all("minProperties").front(),
        "'minProperties' is supported only up to 1, or the number of required properties");
  }
  if (most < listed) {
    document_.cannot_enforce(*constraints.all("maxProperties").front(),
                             "'maxProperties' is not supported below the number of listed properties");
  }
  return syntax_.object(members, other, most == kUnbounded ? most : most - listed, least == 0);
}

}  // namespace tonic
