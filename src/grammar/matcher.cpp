#include "grammar/matcher.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"

namespace tonic {
namespace {

// Steps that a token leaves unused are saved for later ones, up to a point.
constexpr int64_t kStepsForAToken = 100'000;
constexpr int64_t kMostSavedSteps = 2'000'000;
constexpr int64_t kNodesInAStep = 32;  // Following known transitions for this many takes about as long.

constexpr int64_t kMemoryEntries = 1 << 17;  // Past this many, what has been worked out is forgotten.
constexpr int64_t kEntriesInAState = 8;

}  // namespace

Matcher::Matcher(std::shared_ptr<const Grammar> grammar, std::vector<int32_t> stop_tokens)
    : grammar_(std::move(grammar)),
      vocabulary_(grammar_->vocabulary.get()),
      stop_tokens_(std::move(stop_tokens)),
      rules_(Rules::on_top_of(grammar_->rules)),
      rule_(grammar_->reply),
      saved_steps_(kMostSavedSteps) {
  std::erase_if(stop_tokens_, [&](int32_t id) { return id < 0 || id >= vocabulary_->size(); });
  for (int byte = 0; byte < kFirstToken; ++byte) {
    if (rules_.boundaries().contains(byte)) classes_.push_back(byte);
    class_of_[byte] = classes_.size() - 1;
  }
  start_afresh();
}

void Matcher::start_afresh() {
  rule_ = rules_.keep_only(rule_);
  size_limit_ = 2 * rules_.own_size() + kMemoryEntries;
  states_ = {{Rule::none, kDead}, {Rule::unsure, kSeveral}};
  state_numbers_ = {{Rule::none, kDead}, {Rule::unsure, kUnsure}};
  transitions_ = std::vector(states_.size() * classes_.size(), kDead);
  mask_rule_.reset();
}

Matcher::State Matcher::state_of(Rule rule) {
  const auto [found, is_new] = state_numbers_.try_emplace(rule, static_cast<State>(states_.size()));
  if (is_new) {
    rules_.spend(kEntriesInAState);
    states_.push_back({rule});
    transitions_.resize(transitions_.size() + classes_.size(), kUnknown);
  }
  return found->second;
}

Matcher::State Matcher::next(State state, uint8_t byte) {
  const size_t index = state * classes_.size() + class_of_[byte];
  if (transitions_[index] == kUnknown) [[unlikely]] {
    const State target = state_of(rules_.glance(states_[state].rule, byte));
    transitions_[index] = target;
  }
  return transitions_[index];
}

// The table is quicker, but its glances forget the items of a set.
Rule Matcher::after(std::string_view bytes) {
  if (rules_.has_distinct()) return rules_.derive(rule_, bytes);
  State state = state_of(rule_);
  for (const uint8_t byte : bytes) state = next(state, byte);
  return states_[state].rule;
}

// A token may be taken whole, or as the text that it spells.
Rule Matcher::after(int32_t token) {
  const std::string& bytes = vocabulary_->bytes_of(token);
  const Rule spelled = bytes.empty() ? Rule::none : after(bytes);
  return rules_.choice({spelled, rules_.derive(rule_, kFirstToken + token)});
}

bool Matcher::accept(int32_t token) {
  if ((allowed()[token / 32] >> token % 32 & 1) == 0) return false;
  if (is_complete() && std::ranges::count(stop_tokens_, token) > 0) return true;
  rules_.allow_steps(std::numeric_limits<int64_t>::max());  // allowed() has done the like.
  rule_ = after(token);
  if (rules_.own_size() + kEntriesInAState * std::ssize(states_) > size_limit_) start_afresh();
  return true;
}

const TokenMask& Matcher::allowed() {
  prepare();
  return mask_;
}

int64_t Matcher::prepare() {
  if (mask_rule_ == rule_) return 0;
  const int64_t allowance = std::min(saved_steps_ + kStepsForAToken, kMostSavedSteps);
  nodes_tried_ = 0;
  try {
    rules_.allow_steps(allowance);
    find_allowed();
    saved_steps_ = rules_.steps_left();
  } catch (const Error&) {
    rule_ = Rule::none;
    mask_ = vocabulary_->plain_tokens_up_to(0);
  }
  mask_rule_ = rule_;
  return allowance - rules_.steps_left() + nodes_tried_ / kNodesInAStep;
}

void Matcher::find_allowed() {
  const State state = state_of(rule_);
  const std::optional<int> reach = plain_reach(state);
  mask_ = vocabulary_->plain_tokens_up_to(reach.value_or(0));
  allow_spelled(reach ? vocabulary_->other_tokens() : vocabulary_->all_tokens(), state);
  if (rules_.may_take_token(rule_)) allow_whole_tokens();
  for (const int32_t id : stop_tokens_) set_token(mask_, id, is_complete() || rules_.is_complete(after(id)));
}

// Leads `state` through every spelling of a plain character, side by side with the rule for one.
Matcher::State Matcher::after_plain(State state) {
  if (states_[state].after_plain != kUnknown) return states_[state].after_plain;
  State target = kUnknown;
  std::vector<std::pair<State, State>> pairs{{state_of(grammar_->plain_character), state}};
  for (size_t index = 0; index < pairs.size() && target != kSeveral; ++index) {
    for (const uint8_t byte : classes_) {
      const State character = next(pairs[index].first, byte);
      if (character == kDead) continue;
      const std::pair moved(character, next(pairs[index].second, byte));
      if (states_[character].rule == Rule::empty) {
        target = target == kUnknown || target == moved.second ? moved.second : kSeveral;
        if (target == kSeveral) break;
      } else if (std::ranges::count(pairs, moved) == 0) {
        pairs.push_back(moved);
      }
    }
  }
  return states_[state].after_plain = target;
}

// How many plain characters may follow, if that does not depend on which they are.
std::optional<int> Matcher::plain_reach(State state) {
  for (int characters = 0; characters < Vocabulary::kLongestPlain; ++characters) {
    state = after_plain(state);
    if (state == kSeveral) return std::nullopt;
    if (state == kDead) return characters;
  }
  return Vocabulary::kLongestPlain;
}

void Matcher::allow_spelled(std::span<const Vocabulary::TrieNode> trie, State start) {
  std::vector<State> path(vocabulary_->longest_token() + 1, start);
  for (size_t index = 0; index < trie.size(); ++nodes_tried_) {
    const Vocabulary::TrieNode& node = trie[index];
    const State state = next(path[node.depth], node.byte);
    if (state <= kUnsure) {
      if (state == kUnsure) allow_each(trie.subspan(index, node.end - index));
      index = node.end;
      continue;
    }
    if (node.token >= 0) set_token(mask_, node.token);
    path[node.depth + 1] = state;
    ++index;
  }
}

void Matcher::allow_each(std::span<const Vocabulary::TrieNode> nodes) {
  for (const Vocabulary::TrieNode& node : nodes) {
    if (node.token >= 0 && after(node.token) != Rule::none) set_token(mask_, node.token);
  }
}

void Matcher::allow_whole_tokens() {
  const std::set<Symbol>& boundaries = rules_.boundaries();
  for (auto first = boundaries.find(kFirstToken); std::next(first) != boundaries.end(); ++first) {
    if (rules_.derive(rule_, *first) == Rule::none) continue;
    for (Symbol symbol = *first, end = *std::next(first); symbol < end; ++symbol) {
      set_token(mask_, symbol - kFirstToken);
    }
  }
}

}  // namespace tonic
