#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "grammar/rules.h"
#include "grammar/strictness.h"
#include "grammar/vocabulary.h"

namespace tonic {

// The replies that a request allows. It never changes, so any number of Matchers may follow it at once.
struct Grammar {
  std::shared_ptr<const Vocabulary> vocabulary;
  Rules rules;
  Rule reply;
  Rule plain_character;  // One of plain_characters().

  // Roughly, without the vocabulary.
  int64_t bytes() const { return 128 * rules.own_size(); }
};

// Composes a grammar. Whatever is malformed, unsupported or too large throws an Error, after which the
// builder is of no further use. A loose schema never does.
class GrammarBuilder {
 public:
  static constexpr int64_t kMaxBytes = 512 << 10;  // Of all strict schemas, patterns and texts together.

  explicit GrammarBuilder(std::shared_ptr<const Vocabulary> vocabulary);

  // These three are text, which ordinary tokens may spell in any way and special tokens in none.
  Rule text(std::string_view text);
  Rule regex(std::string_view pattern);
  Rule json(const Json& schema, Strictness strictness = Strictness::strict);

  // One token, special or not.
  Rule token(int32_t id);

  // Any number of other tokens.
  Rule anything_but(int32_t id);

  Rule sequence(const std::vector<Rule>& parts) { return rules_.sequence(parts); }
  Rule one_of(const std::vector<Rule>& options) { return rules_.choice(options); }
  Rule optional(Rule rule) { return rules_.optional(rule); }
  Rule one_or_more(Rule rule) { return rules_.repeat(rule, 1); }

  std::shared_ptr<const Grammar> build(Rule reply) &&;

 private:
  void count_bytes(size_t bytes);
  Symbol symbol_of(int32_t id) const;

  std::shared_ptr<const Vocabulary> vocabulary_;
  Rules rules_;
  int64_t bytes_ = 0;
  int64_t loose_steps_;  // Loose schemas may use up all of theirs, so they have their own.
};

// Replies that are one JSON value.
std::shared_ptr<const Grammar> grammar_of_schema(std::shared_ptr<const Vocabulary> vocabulary,
                                                 const Json& schema);

}  // namespace tonic
