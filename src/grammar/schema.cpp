#include "grammar/schema.h"

#include <algorithm>
#include <map>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "grammar/budget.h"
#include "grammar/constraints.h"
#include "grammar/formats.h"
#include "grammar/json_syntax.h"
#include "grammar/numbers.h"
#include "grammar/overlap.h"
#include "grammar/regex.h"

namespace tonic {
namespace {

constexpr int kMaxSchemaDepth = 256;  // Counting the schemas that $ref leads into.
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

class SchemaCompiler {
 public:
  SchemaCompiler(Rules& rules, const Json& root, Strictness strictness)
      : rules_(rules),
        root_(root),
        document_(root, strictness),
        budget_(rules),
        syntax_(budget_.free_of_charge([&] { return JsonSyntax(rules); })) {}

  // A part that nothing satisfies can mostly be left out of a valid value. So it is let go only in a second
  // pass, once it is known that no value is valid.
  Rule compile() {
    const Constraints whole = Constraints(document_).with(root_);
    const Rule first = rules_.next_rule();
    const Rule rule = value(whole);
    if (document_.is_strict()) require(rule != Rule::none, "no value is valid under the schema");
    if (document_.is_strict() || (rule != Rule::none && rules_.recursion_ends())) return rule;

    rules_.drop_from(first);
    compiled_.clear();
    is_unsatisfiable_ = true;
    return needed_value(whole);
  }

 private:
  // A schema that is met again while it is being compiled contains itself, and gets a declared rule.
  Rule value(const Constraints& constraints) {
    const Constraints::Parts& parts = constraints.parts();
    if (const auto known = compiled_.find(parts); known != compiled_.end()) return known->second;
    const auto [open, is_new] = open_.try_emplace(parts, Rule::none);
    Rule& declared = open->second;
    if (!is_new) {
      if (is_unsatisfiable_ && !parts.empty()) return any_of_its_types(constraints);
      return declared = declared != Rule::none ? declared : rules_.declare();
    }
    const std::optional<Rule> settled = attempt([&] { return settle(constraints); });
    const Rule body = settled ? *settled : any_of_its_types(constraints);
    if (declared != Rule::none) rules_.define(declared, body);
    open_.erase(open);
    return compiled_[parts] = body;
  }

  Rule needed_value(const Constraints& constraints) {
    const Rule rule = value(constraints);
    return rule == Rule::none && is_unsatisfiable_ ? any_of_its_types(constraints) : rule;
  }

  Rule any_of_its_types(const Constraints& constraints) {
    const JsonTypes types = constraints.allowed_types() != 0 ? constraints.types_to_write() : kAnyType;
    return budget_.free_of_charge([&] { return of_types(Constraints(document_).only(types), types); });
  }

  // Gives nothing if the schema is loose and a limit is in the way.
  std::optional<Rule> attempt(const std::function<Rule()>& make) {
    if (document_.is_strict()) return make();
    const int depth = depth_;
    const std::optional<Rule> rule = budget_.attempt(make);
    depth_ = depth;
    if (!rule) forget_dropped_rules();
    return rule;
  }

  // The same, but a strict schema's Error is put down to a keyword.
  std::optional<Rule> enforce(const Json& keyword, const std::function<Rule()>& make) {
    try {
      return attempt(make);
    } catch (const Error& error) {
      document_.cannot_enforce(keyword, error.what());
      throw;
    }
  }

  void forget_dropped_rules() {
    std::erase_if(compiled_, [&](const auto& known) { return known.second >= rules_.next_rule(); });
    for (auto& [parts, declared] : open_) {
      if (declared >= rules_.next_rule()) declared = Rule::none;
    }
  }

  Rule settle(const Constraints& constraints) {
    budget_.charge();
    require(++depth_ <= kMaxSchemaDepth, "the schema nests more than {} levels", kMaxSchemaDepth);
    Rule rule = Rule::none;
    if (constraints.has_alternatives()) {
      rule = alternatives(constraints);
    } else if (const auto values = constraints.listed_values()) {
      rule = listed(constraints, *values);
    } else {
      rule = of_types(constraints, constraints.types_to_write());
    }
    --depth_;
    return rule;
  }

  Rule alternatives(Constraints constraints) {
    const auto [list, exclusive] = constraints.take_alternatives();
    std::vector<Constraints> options;
    std::vector<Rule> rules;
    for (const Json& option : *list) rules.push_back(settle(options.emplace_back(constraints.with(option))));

    if (const auto pair =
            exclusive && document_.is_strict() ? find_overlap(options, rules, budget_) : std::nullopt) {
      document_.cannot_enforce(*list,
                               fmt::format("'oneOf' is supported only where its options differ in type, in a "
                                           "constant or in a required property, unlike {} and {}: use anyOf",
                                           pair->first, pair->second));
    }
    return rules_.choice(rules);
  }

  Rule listed(const Constraints& constraints, const std::vector<const Json*>& values) {
    JsonTypes types = 0;
    for (const Json* value : values) types |= type_of(*value);
    const Rule described = of_types(constraints, types & constraints.described_types());

    std::vector<std::string> texts;
    for (const Json* value : values) {
      const std::string text = value->dump();
      const JsonTypes type = type_of(*value);
      if ((type & constraints.allowed_types()) == 0) continue;
      if ((type & constraints.described_types()) != 0 && !rules_.matches(described, text)) continue;
      texts.push_back(text);
    }
    return rules_.one_of_texts(std::move(texts));
  }

  Rule of_types(const Constraints& constraints, JsonTypes types) {
    std::vector<Rule> options;
    if ((types & kNull) != 0) options.push_back(rules_.text("null"));
    if ((types & kBoolean) != 0)
      options.push_back(rules_.choice({rules_.text("true"), rules_.text("false")}));
    if ((types & kNumber) != 0) options.push_back(number(constraints));
    if ((types & kString) != 0) options.push_back(string(constraints));
    if ((types & kArray) != 0) options.push_back(array(constraints));
    if ((types & kObject) != 0) options.push_back(object(constraints));
    return rules_.choice(options);
  }

  Rule number(const Constraints& constraints) {
    Numbers numbers{.whole = (constraints.allowed_types() & kFraction) == 0};
    for (const Json* value : constraints.all("multipleOf")) {
      if (numbers.require_multiple_of(value->get<double>())) continue;
      document_.cannot_enforce(*value,
                               fmt::format("'multipleOf' is supported only for integers up to {}, and for "
                                           "decimals that are one over such an integer",
                                           Numbers::kMaxDivisor));
    }
    const auto apply = [&](std::string_view keyword, auto limit, bool or_equal) {
      for (const Json* bound : constraints.all(keyword))
        (numbers.*limit)(bound->get<long double>(), or_equal);
    };
    apply("minimum", &Numbers::require_above, true);
    apply("exclusiveMinimum", &Numbers::require_above, false);
    apply("maximum", &Numbers::require_below, true);
    apply("exclusiveMaximum", &Numbers::require_below, false);
    return number_rule(rules_, numbers);
  }

  Rule string(const Constraints& constraints) {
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
        document_.cannot_enforce(*format,
                                 fmt::format("the 'format' {:.40} is not supported", format->dump()));
      }
    }
    for (const Json* pattern : patterns)
      narrow(*pattern, [&] { return syntax_.matching(pattern->get_ref<const std::string&>()); });
    const Counts length = read_counts(constraints, "minLength", "maxLength");
    const bool is_measured = length.least > 0 || length.most < kUnbounded;
    return syntax_.quoted(inside && !is_measured ? *inside : narrowed(syntax_.characters(length)));
  }

  Rule array(const Constraints& constraints) {
    const Counts counts = read_counts(constraints, "minItems", "maxItems");
    const Constraints items = constraints.under("items");
    const std::vector<const Json*> tuples = constraints.all("prefixItems");
    if (const auto unique = constraints.all("uniqueItems"); !unique.empty() && counts.most > 1) {
      const Rule scalars = settle(items.only(kScalar));  // First, since it limits the depth.
      if (tuples.empty() && is_mostly_scalar(items)) return syntax_.set(scalars, counts);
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
  bool is_mostly_scalar(Constraints constraints) {
    budget_.charge();
    if (constraints.has_alternatives()) {
      return std::ranges::all_of(*constraints.take_alternatives().options, [&](const Json& option) {
        return is_mostly_scalar(constraints.with(option));
      });
    }
    if (const auto values = constraints.listed_values())
      return std::ranges::all_of(*values, &Json::is_primitive);
    return constraints.parts().empty() || (constraints.types_to_write() & ~kScalar) == 0;
  }

  // With their quotes, by the pattern of patternProperties that they match.
  using NamesByPattern = std::map<std::string_view, Rule>;

  Rule object(const Constraints& constraints) {
    const std::vector<std::string_view> names = constraints.property_names();
    require(names.size() <= kMaxProperties, "an object in the schema has {} properties, and the limit is {}",
            names.size(), kMaxProperties);

    const Constraints on_names = constraints.under("propertyNames");
    const bool any_name = on_names.parts().empty();
    Rule valid_name = syntax_.quoted(syntax_.matching(""));
    if (!any_name) valid_name = rules_.both(valid_name, settle(on_names.only(kString)));
    const NamesByPattern patterns = name_patterns(constraints);

    std::vector<JsonSyntax::Listed> members;
    std::vector<Rule> spellings;
    for (const std::string_view name : names) {
      budget_.charge();
      const std::string text = Json(name).dump();
      const Constraints inner = constraints.of_property(
          name, [&](const std::string& pattern) { return rules_.matches(patterns.at(pattern), text); });
      const bool required = constraints.is_required(name);
      spellings.push_back(any_name || rules_.matches(valid_name, text) ? rules_.text(text) : Rule::none);
      members.push_back(
          {syntax_.member(spellings.back(), required ? needed_value(inner) : value(inner)), required});
    }
    const bool is_open = constraints.writes_other_properties() || !patterns.empty();
    const Rule other =
        is_open ? other_member(constraints, rules_.except(valid_name, rules_.choice(spellings)), patterns)
                : Rule::none;
    return counted_object(constraints, members, other);
  }

  NamesByPattern name_patterns(const Constraints& constraints) {
    NamesByPattern patterns;
    for (const Json* map : constraints.all("patternProperties")) {
      for (const auto& entry : map->get_ref<const Json::object_t&>()) {
        budget_.charge();
        const auto names = enforce(entry.second, [&] { return syntax_.matching(entry.first); });
        patterns[entry.first] = syntax_.quoted(names ? *names : syntax_.matching(""));
      }
    }
    return patterns;
  }

  // A member that is not listed. Its name matches one of the patterns, or none.
  Rule other_member(const Constraints& constraints, Rule unlisted, const NamesByPattern& patterns) {
    const auto matching_only = [&](std::optional<std::string_view> matched) {
      Rule name = unlisted;
      for (const auto& [pattern, names] : patterns)
        name = pattern == matched ? rules_.both(name, names) : rules_.except(name, names);
      return syntax_.member(
          name, value(constraints.of_property(
                    std::nullopt, [&](const std::string& pattern) { return pattern == matched; })));
    };
    std::vector<Rule> options{constraints.writes_other_properties() ? matching_only(std::nullopt)
                                                                    : Rule::none};
    for (const auto& [pattern, names] : patterns) options.push_back(matching_only(pattern));
    return rules_.choice(options);
  }

  // Members that are not listed may repeat a name, so many of them are sure to be only one property.
  Rule counted_object(const Constraints& constraints, const std::vector<JsonSyntax::Listed>& members,
                      Rule other) {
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

  Rules& rules_;
  const Json& root_;
  SchemaDocument document_;
  SchemaBudget budget_;
  JsonSyntax syntax_;
  std::map<Constraints::Parts, Rule> compiled_;
  std::map<Constraints::Parts, Rule>
      open_;  // Those being compiled, with their declared rules if they have any.
  int depth_ = 0;
  bool is_unsatisfiable_ = false;
};

}  // namespace

Rule schema_rule(Rules& rules, const Json& schema, Strictness strictness) {
  return SchemaCompiler(rules, schema, strictness).compile();
}

}  // namespace tonic
