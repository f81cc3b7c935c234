#include "grammar/schema.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/interruption.h"
#include "grammar/constraints.h"
#include "grammar/json_syntax.h"
#include "grammar/numbers.h"

namespace tonic {
namespace {

constexpr int kMaxSchemaDepth = 256;  // Counting the schemas that $ref leads into.
constexpr size_t kMaxProperties = 1000;
constexpr int64_t kStepsForASubschema = 16;

// A schema that says nothing of its type but has `properties`, say, is after an object.
JsonTypes types_to_write(const Constraints& constraints) {
  const JsonTypes allowed = constraints.allowed_types();
  return allowed == kAnyType && constraints.described_types() != 0 ? constraints.described_types() : allowed;
}

// Other properties are valid unless forbidden, but whoever lists some wants no others unless they say so.
bool writes_other_properties(const Constraints& constraints) {
  const std::vector<const Json*> others = constraints.all("additionalProperties");
  if (others.empty()) return constraints.all("properties").empty();
  return std::ranges::none_of(others, [](const Json* schema) { return *schema == false; });
}

struct Counts {
  int32_t least = 0;
  int32_t most = kUnbounded;
};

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
  explicit SchemaCompiler(Rules& rules) : rules_(rules), syntax_(rules) {}

  // A schema that is met again while it is being compiled contains itself, and gets a declared rule.
  Rule value(const Constraints& constraints) {
    charge();
    const auto [known, is_new] = compiled_.try_emplace(constraints.parts());
    std::optional<Rule>& rule = known->second;
    if (is_new) {
      const Rule body = settle(constraints);
      if (rule) rules_.define(*rule, body);
      rule = body;
    } else if (!rule) {
      rule = rules_.declare();
    }
    return *rule;
  }

 private:
  Rule settle(const Constraints& constraints) {
    charge();
    require(++depth_ <= kMaxSchemaDepth, "the schema nests more than {} levels", kMaxSchemaDepth);
    Rule rule = Rule::none;
    if (constraints.has_alternatives()) {
      rule = alternatives(constraints);
    } else if (const auto values = constraints.listed_values()) {
      rule = listed(constraints, *values);
    } else {
      rule = of_types(constraints, types_to_write(constraints));
    }
    --depth_;
    return rule;
  }

  // The cost of looking things up in a schema has too many terms to count, so it is measured: a step for each
  // microsecond of this thread's time.
  void charge() {
    const int64_t before = std::exchange(charged_until_, thread_microseconds());
    rules_.spend(kStepsForASubschema + charged_until_ - before);
  }

  Rule alternatives(Constraints constraints) {
    const auto [list, exclusive] = constraints.take_alternatives();
    std::vector<Constraints> options;
    std::vector<Rule> rules;
    for (const Json& option : *list) rules.push_back(settle(options.emplace_back(constraints.with(option))));

    for (size_t written = 0; exclusive && written < options.size(); ++written) {
      for (size_t other = 0; other < options.size(); ++other) {
        if (other == written || rules[written] == Rule::none || rules_out(options[written], options[other]))
          continue;
        constraints.refuse(*list,
                           fmt::format("'oneOf' is supported only where its options differ in type, in a "
                                       "constant or in a required property, unlike {} and {}: use anyOf",
                                       written, other));
      }
    }
    return rules_.choice(rules);
  }

  // Whether it is plain that nothing we write for `written` is valid under `other`.
  bool rules_out(const Constraints& written, const Constraints& other, bool look_inside = true) {
    charge();
    const auto ours = written.listed_values();
    const auto theirs = other.listed_values();
    if (ours) {
      return std::ranges::none_of(*ours, [&](const Json* value) {
        if (theirs) rules_.spend(std::ssize(*theirs) / 8);
        const auto may_equal = [&](const Json* listed) {
          return value->is_structured() || *listed == *value;
        };
        return (type_of(*value) & other.allowed_types()) != 0 &&
               (!theirs || std::ranges::any_of(*theirs, may_equal));
      });
    }
    const bool is_settled = look_inside && !written.has_alternatives();
    const JsonTypes shared =
        (is_settled ? types_to_write(written) : written.allowed_types()) & other.allowed_types();
    if (shared != kObject || !look_inside) return shared == 0;

    const std::vector<std::string_view> names = written.property_names();
    const auto clashes = [&](std::string_view name) {
      return (written.is_required(name) || other.is_required(name)) &&
             rules_out(written.of_property(name), other.of_property(name), false);
    };
    const auto is_missing = [&](std::string_view name) {
      return other.is_required(name) && std::ranges::count(names, name) == 0;
    };
    return std::ranges::any_of(names, clashes) || (is_settled && !writes_other_properties(written) &&
                                                   std::ranges::any_of(other.property_names(), is_missing));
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
    if ((types & (kInteger | kFraction)) != 0) options.push_back(number(constraints));
    if ((types & kString) != 0) options.push_back(string(constraints));
    if ((types & kArray) != 0) options.push_back(array(constraints));
    if ((types & kObject) != 0) options.push_back(object(constraints));
    return rules_.choice(options);
  }

  Rule number(const Constraints& constraints) {
    Numbers numbers{.whole = (constraints.allowed_types() & kFraction) == 0};
    for (const Json* value : constraints.all("multipleOf")) {
      const double divisor = value->get<double>();
      const bool is_small = type_of(*value) == kInteger && divisor >= 1 && divisor <= Numbers::kMaxDivisor;
      if (is_small) numbers.divisor = std::lcm(numbers.divisor, static_cast<int32_t>(divisor));
      if (!is_small || numbers.divisor > Numbers::kMaxDivisor) {
        constraints.refuse(*value, fmt::format("'multipleOf' is supported only for integers from 1 to {}",
                                               Numbers::kMaxDivisor));
      }
      numbers.whole = true;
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
    const auto narrow = [&](Rule rule) { inside = inside ? rules_.both(*inside, rule) : rule; };
    for (const Json* format : constraints.all("format")) {
      const std::optional<Rule> rule = syntax_.in_format(format->get_ref<const std::string&>());
      if (!rule)
        constraints.refuse(*format, fmt::format("the 'format' {:.40} is not supported", format->dump()));
      narrow(*rule);
    }
    for (const Json* pattern : constraints.all("pattern")) {
      try {
        narrow(syntax_.matching(pattern->get_ref<const std::string&>()));
      } catch (const Error& error) {
        constraints.refuse(*pattern, error.what());
      }
    }
    const auto [least, most] = read_counts(constraints, "minLength", "maxLength");
    if (!inside || least > 0 || most < kUnbounded) narrow(syntax_.characters(least, most));
    return syntax_.quoted(*inside);
  }

  Rule array(const Constraints& constraints) {
    std::vector<Rule> first;
    for (const Json* list : constraints.all("prefixItems")) {
      while (first.size() < list->size()) first.push_back(value(constraints.of_item(first.size())));
    }
    const auto [least, most] = read_counts(constraints, "minItems", "maxItems");
    return syntax_.array(std::move(first), value(constraints.under("items")), least, most);
  }

  Rule object(const Constraints& constraints) {
    const std::vector<std::string_view> names = constraints.property_names();
    require(names.size() <= kMaxProperties, "an object in the schema has {} properties, and the limit is {}",
            names.size(), kMaxProperties);

    const Constraints on_names = constraints.under("propertyNames");
    const bool is_open = writes_other_properties(constraints);
    const bool any_name = on_names.parts().empty();
    Rule valid_name = syntax_.quoted(syntax_.matching(""));
    if (!any_name) valid_name = rules_.both(valid_name, value(on_names));

    std::vector<JsonSyntax::Member> members;
    std::vector<Rule> spellings;
    for (const std::string_view name : names) {
      const std::string text = Json(name).dump();
      spellings.push_back(any_name || rules_.matches(valid_name, text) ? rules_.text(text) : Rule::none);
      members.push_back(
          {spellings.back(), value(constraints.of_property(name)), constraints.is_required(name)});
    }
    if (!is_open) return syntax_.object(members, {Rule::none, Rule::none});
    return syntax_.object(members, {rules_.except(valid_name, rules_.choice(spellings)),
                                    value(constraints.under("additionalProperties"))});
  }

  Rules& rules_;
  JsonSyntax syntax_;
  std::map<std::vector<const Json*>, std::optional<Rule>> compiled_;
  int depth_ = 0;
  int64_t charged_until_ = thread_microseconds();
};

}  // namespace

Rule schema_rule(Rules& rules, const Json& schema) {
  const Rule rule = SchemaCompiler(rules).value(Constraints(schema).with(schema));
  require(rule != Rule::none, "no value is valid under the schema");
  return rule;
}

}  // namespace tonic
