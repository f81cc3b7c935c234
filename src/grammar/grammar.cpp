#include "grammar/grammar.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/sizes.h"
#include "grammar/regex.h"
#include "grammar/schema.h"

namespace tonic {
namespace {

constexpr int64_t kMaxSteps = 4'000'000;

}  // namespace

GrammarBuilder::GrammarBuilder(std::shared_ptr<const Vocabulary> vocabulary)
    : vocabulary_(std::move(vocabulary)), loose_steps_(kMaxSteps) {
  rules_.allow_steps(kMaxSteps);
}

void GrammarBuilder::count_bytes(size_t bytes) {
  bytes_ += static_cast<int64_t>(bytes);
  require(bytes_ <= kMaxBytes, "the schemas, patterns and choices of a request may take up {} at most",
          format_bytes(kMaxBytes));
}

Rule GrammarBuilder::text(std::string_view text) {
  count_bytes(text.size());
  return rules_.text(text);
}

Rule GrammarBuilder::regex(std::string_view pattern) {
  count_bytes(pattern.size());
  return regex_rule(rules_, pattern);
}

Rule GrammarBuilder::json(const Json& schema, Strictness strictness) {
  if (strictness == Strictness::strict) {
    count_bytes(schema.dump().size());
    return schema_rule(rules_, schema);
  }
  const int64_t steps = rules_.steps_left();
  rules_.allow_steps(loose_steps_);
  const Rule rule = schema_rule(rules_, schema, strictness);
  loose_steps_ = rules_.steps_left();
  rules_.allow_steps(steps);
  return rule;
}

Symbol GrammarBuilder::symbol_of(int32_t id) const {
  require(id >= 0 && id < vocabulary_->size(), "the model has no token {}", id);
  return kFirstToken + id;
}

Rule GrammarBuilder::token(int32_t id) { return rules_.range(symbol_of(id), symbol_of(id)); }

Rule GrammarBuilder::anything_but(int32_t id) {
  const Symbol symbol = symbol_of(id);
  return rules_.repeat(rules_.choice({rules_.range(kFirstToken, symbol - 1),
                                      rules_.range(symbol + 1, kFirstToken + vocabulary_->size() - 1)}));
}

std::shared_ptr<const Grammar> GrammarBuilder::build(Rule reply) && {
  require(reply != Rule::none, "the pattern or the choices allow no reply");
  require(rules_.recursion_ends(), "no finite value is valid under a schema that contains itself");
  rules_.forget_derivatives();
  require(rules_.own_size() <= kMaxRules,
          "the schema or pattern is too large: it takes {} rules, and the limit is {}", rules_.own_size(),
          kMaxRules);
  const Rule plain_character = in_utf8(rules_, plain_characters());
  return std::make_shared<const Grammar>(
      Grammar{std::move(vocabulary_), std::move(rules_), reply, plain_character});
}

std::shared_ptr<const Grammar> grammar_of_schema(std::shared_ptr<const Vocabulary> vocabulary,
                                                 const Json& schema) {
  GrammarBuilder builder(std::move(vocabulary));
  const Rule reply = builder.json(schema);
  return std::move(builder).build(reply);
}

}  // namespace tonic
