#pragma once

// Grammars as expressions, matched by Brzozowski's derivatives: derive(rule, symbol) is the rule for what may
// follow that symbol. Equal rules are stored once, so a rule's number is also a parser's whole state.
//
// Every rule but `none` matches something. A text whose derivative is not `none` can therefore be completed,
// which is what keeps a generation out of dead ends.

#include <bitset>
#include <cstdint>
#include <limits>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace tonic {

// A rule's number in its table, where these three always come first.
enum class Rule : int32_t {  // NOLINT(performance-enum-size)
  none,                      // Matches nothing.
  empty,                     // Matches the empty text.
  unsure,                    // What glance() gives where it cannot tell.
};

// A byte, or kFirstToken plus the id of a token that is taken whole.
using Symbol = int32_t;
constexpr Symbol kFirstToken = 256;

constexpr int32_t kUnbounded = std::numeric_limits<int32_t>::max();

// In the grammar of one request. Names and constants take up to one for each byte.
constexpr int64_t kMaxRules = 256 << 10;

class Rules {
 public:
  Rules();

  // A table that starts as `base` without copying it. The base outlives it and no longer changes.
  static Rules on_top_of(const Rules& base);

  // Both ends are included, and are of one kind: bytes or tokens.
  Rule range(Symbol first, Symbol last);
  Rule text(std::string_view bytes);
  Rule sequence(Rule first, Rule second);
  Rule sequence(const std::vector<Rule>& parts);
  Rule choice(const std::vector<Rule>& options);
  Rule one_of_texts(std::vector<std::string> texts);
  Rule repeat(Rule rule, int32_t least = 0, int32_t most = kUnbounded);
  Rule optional(Rule rule) { return repeat(rule, 0, 1); }

  // For rules over bytes.
  Rule both(Rule first, Rule second) { return combine({Kind::both, first, second}); }
  Rule except(Rule kept, Rule removed);

  // The runs of decimal digits whose value `divisor` divides.
  Rule multiple_of(int32_t divisor);

  // From `least` to `most` texts of `items`, but at least one, with separators between and no two the same.
  // No item goes on from another as a separator would. The result is not for both() or except().
  Rule distinct(Rule items, Rule separator, int32_t least, int32_t most);

  // Recursion. The body does not match the empty text, and takes a byte before it reaches any declared rule.
  Rule declare();
  void define(Rule declared, Rule body) { bodies_[node(declared).low] = body; }

  // Whether every declared rule matches some finite text, as all rules must.
  bool recursion_ends() const;

  Rule derive(Rule rule, Symbol symbol);
  Rule derive(Rule rule, std::string_view bytes);
  bool matches(Rule rule, std::string_view bytes) { return is_complete(derive(rule, bytes)); }

  // The derivatives of distinct() remember the item so far, so each text has its own. This one forgets it,
  // and is `unsure` once another item begins. For all other rules it is derive().
  Rule glance(Rule rule, uint8_t byte);
  bool has_distinct() const { return base_ != nullptr ? base_->has_distinct_ : has_distinct_; }

  bool is_complete(Rule rule) const { return entry(rule).complete; }
  bool may_take_token(Rule rule) const { return entry(rule).takes_token; }

  // No rule tells a symbol from the one before it unless it is in this set.
  const std::set<Symbol>& boundaries() const { return base_ != nullptr ? base_->boundaries_ : boundaries_; }

  // Building and deriving cost steps, and throw an Error once they run out.
  void allow_steps(int64_t steps);
  void spend(int64_t steps);
  int64_t steps_left() const { return steps_left_; }

  // How much a table holds on top of its base, and a way to drop all of that but one rule, renumbered.
  int64_t own_size() const { return std::ssize(entries_) + std::ssize(derivatives_) + std::ssize(hopeless_); }
  Rule keep_only(Rule rule);

  // Rules are numbered as they are made, so work that came to nothing can be undone from its first number on.
  Rule next_rule() const { return static_cast<Rule>(base_size_ + entries_.size()); }
  void drop_from(Rule first);

  // Drops what only saved work.
  void forget_derivatives();

 private:
  enum class Kind : uint8_t {
    none,
    empty,
    range,      // Symbols `low` to `high`.
    sequence,   // `left`, then `right`.
    choice,     // `left` or `right`. Further options hang from `right`, in descending order.
    repeat,     // `left`, from `low` to `high` times.
    both,       // `left` and `right`.
    except,     // `left` but not `right`.
    multiple,   // Digits, after others that left the remainder `low` by `high`.
    reference,  // bodies_[low]
    distinct,   // `left` ends an item, and `low` to `high` more follow. `right` is (separator, memory), where
                // the memory is (the item so far, the unused items), or `unsure` after a glance.
    pair,       // Only holds `left` and `right`.
  };

  // A node's number is larger than those of `left` and `right`.
  struct Node {
    Kind kind;
    Rule left = Rule::none;
    Rule right = Rule::none;
    int32_t low = 0;
    int32_t high = 0;

    bool operator==(const Node&) const = default;
  };

  struct NodeHash {
    size_t operator()(const Node& node) const noexcept;
  };

  struct Entry {
    Node node;
    bool complete = false;  // Matches the empty text.

    // What a match may start with. These can overstate it.
    bool takes_token = false;
    std::bitset<kFirstToken> first_bytes;
  };

  explicit Rules(const Rules* base);

  const Entry& entry(Rule rule) const {
    const auto index = static_cast<int32_t>(rule);
    return index < base_size_ ? base_->entries_[index] : entries_[index - base_size_];
  }
  Node node(Rule rule) const { return entry(rule).node; }
  bool may_start(Rule rule, Symbol symbol) const {
    return symbol < kFirstToken ? entry(rule).first_bytes[symbol] : entry(rule).takes_token;
  }

  Entry describe(const Node& node) const;
  Rule find(const Node& node) const;
  Rule intern(const Node& node);
  Rule trie_of(std::span<const std::string> sorted, size_t depth);
  Rule combine(const Node& node);
  bool is_satisfiable(const Node& combination);
  bool has_texts(Rule rule, int32_t count);
  Rule begin_item(Rule unused, Rule separator, int32_t least, int32_t most);

  Rule derive_anew(Rule rule, Symbol symbol);
  Rule derive_sequence(Rule rule, Symbol symbol);
  Rule derive_choice(Rule rule, Symbol symbol);
  Rule derive_distinct(const Node& from, Symbol byte);
  Rule body_of(const Node& reference) const;

  const Rules* base_ = nullptr;
  int32_t base_size_ = 0;
  std::vector<Entry> entries_;
  std::unordered_map<Node, Rule, NodeHash> numbers_;
  std::vector<Rule> bodies_;
  std::set<Symbol> boundaries_{0, kFirstToken};

  // By rule and symbol, whose bits are flipped for a glance.
  std::unordered_map<uint64_t, Rule> derivatives_;
  std::unordered_set<Node, NodeHash> hopeless_;  // Combinations known to match nothing.
  int64_t steps_left_ = std::numeric_limits<int64_t>::max();
  int depth_ = 0;
  bool has_distinct_ = false;
  bool glancing_ = false;
};

}  // namespace tonic
