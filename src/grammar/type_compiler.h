#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "grammar/budget.h"
#include "grammar/constraints.h"
#include "grammar/json_syntax.h"

namespace tonic {

// Turns the keywords of each JSON type into rules. A subclass follows the schemas within them.
class TypeCompiler {
 protected:
  TypeCompiler(Rules& rules, SchemaDocument& document);
  ~TypeCompiler() = default;

  // Heeds neither alternatives nor listed values.
  Rule of_types(const Constraints& constraints, JsonTypes types);

  // For an item or a property. It is needed if the array or object cannot do without it.
  virtual Rule value(const Constraints& constraints) = 0;
  virtual Rule needed_value(const Constraints& constraints) = 0;

  // The same, but made anew, so the constraints may come from only().
  virtual Rule settle(const Constraints& constraints) = 0;

  // If `make` throws an Error, that is put down to the keyword: a loose schema goes without it.
  virtual std::optional<Rule> enforce(const Json& keyword, const std::function<Rule()>& make) = 0;

  Rules& rules_;
  SchemaDocument& document_;
  SchemaBudget budget_;

 private:
  // With their quotes, by the pattern of patternProperties that they match.
  using NamesByPattern = std::map<std::string_view, Rule>;

  Rule number(const Constraints& constraints);
  Rule string(const Constraints& constraints);
  Rule array(const Constraints& constraints);
  bool is_after_scalars(Constraints constraints);
  Rule object(const Constraints& constraints);
  NamesByPattern name_patterns(const Constraints& constraints);
  Rule other_member(const Constraints& constraints, Rule unlisted, const NamesByPattern& patterns);
  Rule counted_object(const Constraints& constraints, const std::vector<JsonSyntax::Listed>& members,
                      Rule other);

  JsonSyntax syntax_;
};

}  // namespace tonic
