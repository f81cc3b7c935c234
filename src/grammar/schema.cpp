#include "grammar/schema.h"

#include <map>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "grammar/overlap.h"
#include "grammar/type_compiler.h"

namespace tonic {
namespace {

constexpr int kMaxSchemaDepth = 256;  // Counting the schemas that $ref leads into.

// Follows a schema through its alternatives and references, and goes round what a loose one cannot have.
class SchemaCompiler final : TypeCompiler {
 public:
  SchemaCompiler(Rules& rules, SchemaDocument& document) : TypeCompiler(rules, document) {}

  // A part that nothing satisfies can mostly be left out of a valid value. So it is let go only in a second
  // pass, once it is known that no value is valid.
  Rule compile(const Json& root) {
    const Constraints whole = Constraints(document_).with(root);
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
  Rule value(const Constraints& constraints) override {
    const Constraints::Parts& parts = constraints.parts();
    if (const auto known = compiled_.find(parts); known != compiled_.end()) return known->second;
    const auto [open, is_new] = open_.try_emplace(parts, Rule::none);
    Rule& declared = open->second;
    if (!is_new) {
      if (is_unsatisfiable_ && !parts.empty()) return any_of_its_types(constraints);
      if (declared == Rule::none) declared = rules_.declare();
      return declared;
    }
    const std::optional<Rule> settled = attempt([&] { return settle(constraints); });
    const Rule body = settled ? *settled : any_of_its_types(constraints);
    if (declared != Rule::none) rules_.define(declared, body);
    open_.erase(open);
    return compiled_[parts] = body;
  }

  Rule needed_value(const Constraints& constraints) override {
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

  std::optional<Rule> enforce(const Json& keyword, const std::function<Rule()>& make) override {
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

  Rule settle(const Constraints& constraints) override {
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

    const bool must_be_apart = exclusive && document_.is_strict();
    if (const auto pair = must_be_apart ? find_overlap(options, rules, budget_) : std::nullopt) {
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
      if (type == kInteger && text.ends_with(".0"))
        texts.push_back(text.substr(0, text.size() - 2));  // For sets.
    }
    return rules_.one_of_texts(std::move(texts));
  }

  std::map<Constraints::Parts, Rule> compiled_;
  std::map<Constraints::Parts, Rule> open_;  // Those being compiled, with any rule declared for them.
  int depth_ = 0;
  bool is_unsatisfiable_ = false;
};

}  // namespace

Rule schema_rule(Rules& rules, const Json& schema, Strictness strictness) {
  SchemaDocument document(schema, strictness);
  return SchemaCompiler(rules, document).compile(schema);
}

}  // namespace tonic
