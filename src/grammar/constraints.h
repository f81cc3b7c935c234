#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/document.h"

namespace tonic {

// All that a JSON Schema asks of one value: the subschemas that apply to it, with $ref and allOf followed.
class Constraints {
 public:
  // None as yet. The document outlives this.
  explicit Constraints(SchemaDocument& document) : document_(&document) {}

  Constraints with(const Json& schema) const;
  Constraints only(JsonTypes types) const;

  // Equal for equal constraints, as long as no alternatives have been taken and only() has ruled nothing out.
  using Parts = std::vector<const Subschema*>;
  const Parts& parts() const { return parts_; }

  // The keyword's values, from all the subschemas that have it.
  std::vector<const Json*> all(std::string_view keyword) const;

  // The lists under anyOf and oneOf. One must be taken from each before the rest means anything.
  struct Alternatives {
    const Json* options;
    bool exclusive;
  };
  bool has_alternatives() const { return !alternatives_.empty(); }
  Alternatives take_alternatives();

  JsonTypes allowed_types() const { return allowed_; }

  // The types that some keyword other than `type` says more about.
  JsonTypes described_types() const { return described_; }

  // A schema that says nothing of its type but has `properties`, say, is after an object.
  JsonTypes types_to_write() const { return allowed_ == kAnyType && described_ != 0 ? described_ : allowed_; }

  // Other properties are valid unless forbidden, but whoever describes some wants no others unless they say
  // so.
  bool writes_other_properties() const;

  // What enum and const leave, if there are any.
  std::optional<std::vector<const Json*>> listed_values() const;

  // The names under `properties` and then under `required`, once each.
  std::vector<std::string_view> property_names() const;
  bool is_required(std::string_view name) const;

  // `matches` says which patterns of patternProperties the name matches. No name stands for one not listed.
  using PatternTest = std::function<bool(const std::string& pattern)>;
  Constraints of_property(std::optional<std::string_view> name, const PatternTest& matches) const;
  Constraints of_item(size_t index) const;

  // From the subschemas under a keyword such as `items`.
  Constraints under(std::string_view keyword) const;

 private:
  void add(const Json& schema, std::vector<const Json*>& visited);

  SchemaDocument* document_;
  Parts parts_;
  std::vector<Alternatives> alternatives_;
  JsonTypes allowed_ = kAnyType;
  JsonTypes described_ = 0;
};

}  // namespace tonic
