#include "grammar/matcher.h"

#include <algorithm>
#include <bit>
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
  if (const auto found = state_numbers_.find(rule); found != state_numbers_.end()) return found->second;
  rules_.spend(kEntriesInAState);
  states_.push_back({rule});
  transitions_.resize(transitions_.size() + classes_.size(), kUnknown);
  return state_numbers_[rule] = static_cast<State>(states_.size() - 1);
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

bool Matcher::ends_reply(int32_t token) const {
  return is_complete() && std::ranges::count(stop_tokens_, token) > 0;
}

void Matcher::move_past(int32_t token) {
  rules_.allow_steps(std::numeric_limits<int64_t>::max());  // allowed() has done the like.
  rule_ = after(token);
}

bool Matcher::accept(int32_t token) {
  if (!is_allowed(token)) return false;
  if (ends_reply(token)) return true;
  move_past(token);
  if (rules_.own_size() + kEntriesInAState * std::ssize(states_) > size_limit_) start_afresh();
  return true;
}

// What is worked out for a draft is remembered, and makes later masks cheaper. So that this cannot decide
// whether a reply reaches the limit, one that has drawn on its savings does not look ahead.
bool Matcher::suppose(int32_t token, int64_t& work) {
  constexpr int64_t kStepsForDrafts = 10'000;
  const bool is_costly = !before_drafts_ && saved_steps_ < kMostSavedSteps - kStepsForAToken;
  if (is_costly || work >= kStepsForDrafts || !is_allowed(token) || ends_reply(token)) return false;
  if (!before_drafts_) before_drafts_ = {rule_, saved_steps_, mask_};
  move_past(token);
  saved_steps_ = kStepsForDrafts - kStepsForAToken;
  work += prepare();
  return rule_ != Rule::none;
}

void Matcher::retract() {
  if (!before_drafts_) return;
  mask_rule_ = rule_ = before_drafts_->rule;
  saved_steps_ = before_drafts_->saved_steps;
  mask_ = std::move(before_drafts_->mask);
  before_drafts_.reset();
}

std::optional<int32_t> Matcher::forced_token() {
  constexpr size_t kMostChoices = 64;
  std::vector<int32_t> choices;
  for (int32_t first = 0; uint32_t word : allowed()) {
    for (; word != 0; word &= word - 1) choices.push_back(first + std::countr_zero(word));
    if (choices.size() > kMostChoices) return std::nullopt;
    first += 32;
  }
  const auto bytes_of = [&](int32_t token) -> const std::string& { return vocabulary_->bytes_of(token); };
  std::ranges::sort(choices, std::greater(), [&](int32_t token) { return bytes_of(token).size(); });
  const auto forced = std::ranges::find_if(choices, [&](int32_t token) {
    return std::ranges::all_of(choices, [&](int32_t other) {
      return bytes_of(other).starts_with(bytes_of(token)) || bytes_of(token).starts_with(bytes_of(other));
    });
  });
  return forced == choices.end() ? std::nullopt : std::optional(*forced);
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
