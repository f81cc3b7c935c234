#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "grammar/grammar.h"

namespace tonic {

// Follows one reply through a grammar. It shares no state with other replies, so what it allows depends on
// nothing but its own tokens.
//
// Its work for a token is limited. Past the limit it allows nothing more.
class Matcher {
 public:
  // A stop token is allowed only where the reply is complete, or would be with that token.
  Matcher(std::shared_ptr<const Grammar> grammar, std::vector<int32_t> stop_tokens);

  // The tokens that may come next.
  const TokenMask& allowed();

  // Finds them, if that is still to do, and returns the work that it took, in steps.
  int64_t prepare();

  // Moves on by a token if it is allowed, and says whether it was.
  bool accept(int32_t token);

  // Moves on by a token and finds the next mask, for the time being, and adds the steps taken to `work`. It
  // declines if the token is not allowed or ends the reply, or if masks are costly.
  bool suppose(int32_t token, int64_t& work);

  // Goes back to where it was before the first of those.
  void retract();

  // Where all the allowed tokens start alike: the longest one that spells no more than what they share.
  std::optional<int32_t> forced_token();

  bool is_complete() const { return rules_.is_complete(rule_); }

 private:
  // The rules met so far are the states of an automaton, whose table is filled in as tokens are tried.
  // Its transitions are glances, so the few tokens that lead to kUnsure are tried one by one.
  using State = int32_t;
  static constexpr State kDead = 0;
  static constexpr State kUnsure = 1;
  static constexpr State kUnknown = -1;
  static constexpr State kSeveral = -2;

  struct StateInfo {
    Rule rule;
    State after_plain = kUnknown;  // Where every plain character leads, or kSeveral.
  };

  // What suppose() sets aside.
  struct Position {
    Rule rule;
    int64_t saved_steps;
    TokenMask mask;
  };

  bool is_allowed(int32_t token) { return (allowed()[token / 32] >> token % 32 & 1) != 0; }
  bool ends_reply(int32_t token) const;
  void move_past(int32_t token);
  void start_afresh();
  State state_of(Rule rule);
  State next(State state, uint8_t byte);
  Rule after(std::string_view bytes);
  Rule after(int32_t token);

  void find_allowed();
  State after_plain(State state);
  std::optional<int> plain_reach(State state);
  void allow_spelled(std::span<const Vocabulary::TrieNode> trie, State start);
  void allow_each(std::span<const Vocabulary::TrieNode> nodes);
  void allow_whole_tokens();

  std::shared_ptr<const Grammar> grammar_;
  const Vocabulary* vocabulary_;
  std::vector<int32_t> stop_tokens_;
  Rules rules_;
  Rule rule_;  // What the rest of the reply must match.
  int64_t saved_steps_;
  int64_t size_limit_ = 0;
  int64_t nodes_tried_ = 0;  // Of the vocabulary's trie, for the latest mask.

  // Bytes that no rule tells apart form a class, and share a column of the table.
  std::array<uint8_t, 256> class_of_{};
  std::vector<uint8_t> classes_;  // The first byte of each.
  std::vector<StateInfo> states_;
  std::unordered_map<Rule, State> state_numbers_;
  std::vector<State> transitions_;  // [state][class]

  TokenMask mask_;
  std::optional<Rule> mask_rule_;  // What mask_ is for.
  std::optional<Position> before_drafts_;
};

}  // namespace tonic
