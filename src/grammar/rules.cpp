#include "grammar/rules.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/interruption.h"
#include "core/random.h"

namespace tonic {
namespace {

constexpr int kMaxDerivativeDepth = 2048;  // Of nested derivatives, which use the stack.

uint64_t pack(auto high, auto low) { return static_cast<uint64_t>(high) << 32 | static_cast<uint32_t>(low); }

}  // namespace

size_t Rules::NodeHash::operator()(const Node& node) const noexcept {
  return Random(pack(node.left, node.right))
      .bits(pack(node.low, node.high) * 16 + static_cast<int>(node.kind));
}

Rules::Rules()
    : entries_{{.node = {Kind::none}}, {.node = {Kind::empty}, .complete = true}, {.node = {Kind::pair}}} {}

Rules::Rules(const Rules* base) : base_(base), base_size_(static_cast<int32_t>(base->entries_.size())) {}

Rules Rules::on_top_of(const Rules& base) { return Rules(&base); }

// The last task may have run out of steps in the middle of a derivative.
void Rules::allow_steps(int64_t steps) {
  steps_left_ = steps;
  depth_ = 0;
  glancing_ = false;
}

void Rules::spend(int64_t steps) {
  interruption_point();
  steps_left_ -= steps;
  require(steps_left_ >= 0, "the schema or pattern is too complex");
}

Rules::Entry Rules::describe(const Node& node) const {
  const Entry& left = entry(node.left);
  const Entry& right = entry(node.right);
  Entry result{node, left.complete, left.takes_token, left.first_bytes};
  const auto may_start_as_right = [&] {
    result.takes_token |= right.takes_token;
    result.first_bytes |= right.first_bytes;
  };
  switch (node.kind) {
    case Kind::range:
      result.takes_token = node.low >= kFirstToken;
      for (Symbol byte = node.low; byte <= node.high && byte < kFirstToken; ++byte)
        result.first_bytes.set(byte);
      break;
    case Kind::sequence:
      if (left.complete) may_start_as_right();
      result.complete &= right.complete;
      break;
    case Kind::choice:
      may_start_as_right();
      result.complete |= right.complete;
      break;
    case Kind::repeat:
      result.complete = node.low == 0;
      break;
    case Kind::both:
      result.first_bytes &= right.first_bytes;
      result.complete &= right.complete;
      break;
    case Kind::except:
      result.complete &= !right.complete;
      break;
    case Kind::multiple:
      for (Symbol digit = '0'; digit <= '9'; ++digit) result.first_bytes.set(digit);
      result.complete = node.low == 0;
      break;
    case Kind::distinct:
      if (left.complete) result.first_bytes.set();
      result.complete &= node.low == 0;
      break;
    default:
      result.first_bytes.set();
  }
  return result;
}

Rule Rules::find(const Node& node) const {
  if (const auto found = numbers_.find(node); found != numbers_.end()) return found->second;
  return base_ != nullptr ? base_->find(node) : Rule::none;
}

Rule Rules::intern(const Node& node) {
  spend(1);
  if (const Rule known = find(node); known != Rule::none) return known;
  const Rule rule = next_rule();
  entries_.push_back(describe(node));
  numbers_.emplace(node, rule);
  return rule;
}

Rule Rules::range(Symbol first, Symbol last) {
  if (first > last) return Rule::none;
  boundaries_.insert({first, last + 1});
  return intern({.kind = Kind::range, .low = first, .high = last});
}

Rule Rules::text(std::string_view bytes) {
  Rule rule = Rule::empty;
  for (const uint8_t byte : std::views::reverse(bytes)) rule = sequence(range(byte, byte), rule);
  return rule;
}

Rule Rules::sequence(Rule first, Rule second) {
  if (first == Rule::none || first == Rule::unsure || second == Rule::empty) return first;
  if (second == Rule::none || first == Rule::empty) return second;
  return intern({Kind::sequence, first, second});
}

Rule Rules::sequence(const std::vector<Rule>& parts) {
  Rule rule = Rule::empty;
  for (const Rule part : std::views::reverse(parts)) rule = sequence(part, rule);
  return rule;
}

// Flat, sorted and without repeats. Otherwise a loop's derivatives would never come back to the same rule.
Rule Rules::choice(const std::vector<Rule>& options) {
  std::vector<Rule> flat;
  for (Rule option : options) {
    if (option == Rule::unsure) return option;
    for (; node(option).kind == Kind::choice; option = node(option).right) flat.push_back(node(option).left);
    if (option != Rule::none) flat.push_back(option);
  }
  spend(std::ssize(flat));
  std::ranges::sort(flat);
  flat.erase(std::unique(flat.begin(), flat.end()), flat.end());

  Rule rule = Rule::none;
  for (const Rule option : flat) rule = rule == Rule::none ? option : intern({Kind::choice, option, rule});
  return rule;
}

// Common starts are factored out, so that a byte costs the same however many texts there are.
Rule Rules::one_of_texts(std::vector<std::string> texts) {
  std::ranges::sort(texts);
  return trie_of(texts, 0);
}

// For what follows the first `depth` bytes, which the texts share.
Rule Rules::trie_of(std::span<const std::string> sorted, size_t depth) {
  std::vector<Rule> options;
  for (auto first = sorted.begin(); first != sorted.end();) {
    if (first->size() == depth) {
      options.push_back(Rule::empty);
      ++first;
      continue;
    }
    const auto end =
        std::find_if(first, sorted.end(), [&](const auto& other) { return other[depth] != (*first)[depth]; });
    const size_t shared = std::ranges::mismatch(*first, end[-1]).in1 - first->begin();
    options.push_back(sequence(text(std::string_view(*first).substr(depth, shared - depth)),
                               trie_of({first, end}, shared)));
    first = end;
  }
  return choice(options);
}

Rule Rules::repeat(Rule rule, int32_t least, int32_t most) {
  if (least > most) return Rule::none;
  if (most == 0 || rule == Rule::empty) return Rule::empty;
  if (rule == Rule::none) return least == 0 ? Rule::empty : Rule::none;
  return intern({.kind = Kind::repeat, .left = rule, .low = is_complete(rule) ? 0 : least, .high = most});
}

Rule Rules::multiple_of(int32_t divisor) {
  for (Symbol digit = '0'; digit <= '9' + 1; ++digit) boundaries_.insert(digit);
  return intern({.kind = Kind::multiple, .high = divisor});
}

// Each item uses up one text, so there is no dead end if there are enough at the start.
Rule Rules::distinct(Rule items, Rule separator, int32_t least, int32_t most) {
  has_distinct_ = true;
  for (Symbol byte = 0; byte < kFirstToken; ++byte) boundaries_.insert(byte);
  return least <= most && has_texts(items, least) ? begin_item(items, separator, least, most) : Rule::none;
}

// Every beginning of a given length leads to at least one text of its own.
bool Rules::has_texts(Rule rule, int32_t count) {
  for (std::vector beginnings{rule}; std::ssize(beginnings) < count;) {
    if (beginnings.empty()) return false;
    for (const Rule beginning : std::exchange(beginnings, {})) {
      if (is_complete(beginning)) --count;
      for (Symbol byte = 0; byte < kFirstToken; ++byte) {
        if (const Rule longer = derive(beginning, byte); longer != Rule::none) beginnings.push_back(longer);
      }
    }
  }
  return true;
}

Rule Rules::begin_item(Rule unused, Rule separator, int32_t least, int32_t most) {
  if (unused == Rule::none || most == 0) return Rule::none;
  const Rule memory = intern({Kind::pair, separator, intern({Kind::pair, Rule::empty, unused})});
  return intern({Kind::distinct, unused, memory, std::max(least - 1, 0), most - (most != kUnbounded)});
}

// What is removed is gathered in one choice, so that removing many texts in turn nests no deeper.
Rule Rules::except(Rule kept, Rule removed) {
  const Node inner = node(kept);
  if (inner.kind != Kind::except) return combine({Kind::except, kept, removed});
  return combine({Kind::except, inner.left, choice({inner.right, removed})});
}

Rule Rules::combine(const Node& node) {
  if (node.left == Rule::none) return Rule::none;
  if (node.right == Rule::none) return node.kind == Kind::except ? node.left : Rule::none;
  return is_satisfiable(node) ? intern(node) : Rule::none;
}

// Searches the combination's derivatives, breadth first, for one that is complete or known to be satisfiable.
// Those on the way to it are stored, and so become known.
bool Rules::is_satisfiable(const Node& combination) {
  const auto succeeds = [&](const Node& node) {
    return node.right == Rule::none || find(node) != Rule::none || describe(node).complete;
  };
  if (succeeds(combination)) return true;
  if (hopeless_.contains(combination)) return false;

  struct Visit {
    Node node;
    size_t parent;
  };
  std::vector<Visit> visits{{combination, 0}};
  std::unordered_set<Node, NodeHash> seen{combination};
  for (size_t index = 0; index < visits.size(); ++index) {
    const Node from = visits[index].node;
    for (const Symbol byte : boundaries()) {
      if (byte == kFirstToken) break;
      Node next{from.kind, derive(from.left, byte)};
      if (next.left == Rule::none) continue;
      next.right = derive(from.right, byte);
      if (next.kind == Kind::both && next.right == Rule::none) continue;
      if (hopeless_.contains(next) || !seen.insert(next).second) continue;
      if (succeeds(next)) {
        for (; index > 0; index = visits[index].parent) intern(visits[index].node);
        return true;
      }
      visits.push_back({next, index});
    }
  }
  hopeless_.merge(seen);
  return false;
}

Rule Rules::declare() {
  bodies_.push_back(Rule::none);
  return intern({.kind = Kind::reference, .low = static_cast<int32_t>(bodies_.size() - 1)});
}

Rule Rules::body_of(const Node& reference) const {
  const Rule body = (base_ != nullptr ? base_->bodies_ : bodies_)[reference.low];
  require(body != Rule::none, "a schema that contains itself cannot also restrict an enum or property names");
  return body;
}

bool Rules::recursion_ends() const {
  std::vector<bool> finite(entries_.size());
  const auto is_finite = [&](Rule rule) -> bool { return finite[static_cast<size_t>(rule)]; };
  const auto follows = [&](const Node& node) {
    switch (node.kind) {
      case Kind::sequence:
        return is_finite(node.left) && is_finite(node.right);
      case Kind::choice:
        return is_finite(node.left) || is_finite(node.right);
      case Kind::repeat:
        return node.low == 0 || is_finite(node.left);
      case Kind::reference:
        return is_finite(bodies_[node.low]);
      default:
        return node.kind != Kind::none;
    }
  };
  for (bool changed = true; !std::ranges::all_of(bodies_, is_finite);) {
    if (!std::exchange(changed, false)) return false;
    for (size_t index = 0; index < entries_.size(); ++index) {
      if (!finite[index] && follows(entries_[index].node)) finite[index] = changed = true;
    }
  }
  return true;
}

Rule Rules::derive(Rule rule, Symbol symbol) {
  if (!may_start(rule, symbol)) return Rule::none;
  spend(1);
  if (const Node leaf = node(rule); leaf.kind == Kind::range) {
    return leaf.low <= symbol && symbol <= leaf.high ? Rule::empty : Rule::none;
  }
  const uint64_t key = pack(rule, glancing_ ? ~symbol : symbol);
  if (const auto known = derivatives_.find(key); known != derivatives_.end()) return known->second;

  require(++depth_ <= kMaxDerivativeDepth, "the schema or pattern is nested too deeply");
  const Rule derivative = derive_anew(rule, symbol);
  --depth_;
  derivatives_.emplace(key, derivative);
  return derivative;
}

Rule Rules::derive(Rule rule, std::string_view bytes) {
  for (const uint8_t byte : bytes) rule = derive(rule, byte);
  return rule;
}

Rule Rules::glance(Rule rule, uint8_t byte) {
  glancing_ = true;
  const Rule derivative = derive(rule, byte);
  glancing_ = false;
  return derivative;
}

Rule Rules::derive_anew(Rule rule, Symbol symbol) {
  const Node from = node(rule);
  switch (from.kind) {
    case Kind::sequence:
      return derive_sequence(rule, symbol);
    case Kind::choice:
      return derive_choice(rule, symbol);
    case Kind::repeat: {
      const Rule rest = repeat(from.left, std::max(from.low - 1, 0), from.high - (from.high != kUnbounded));
      return sequence(derive(from.left, symbol), rest);
    }
    case Kind::both:
    case Kind::except:
      return combine({from.kind, derive(from.left, symbol), derive(from.right, symbol)});
    case Kind::multiple:
      return intern(
          {.kind = Kind::multiple, .low = (from.low * 10 + symbol - '0') % from.high, .high = from.high});
    case Kind::distinct:
      return derive_distinct(from, symbol);
    default:
      return derive(body_of(from), symbol);
  }
}

// (a b) c is taken as a (b c). What is still to come then forms a stack whose top is all that a symbol
// touches, however deeply the text nests.
Rule Rules::derive_sequence(Rule rule, Symbol symbol) {
  std::vector<Rule> options;
  while (node(rule).kind == Kind::sequence && may_start(rule, symbol)) {
    const Rule head = node(rule).left;
    const Rule tail = node(rule).right;
    if (const Node inner = node(head); inner.kind == Kind::sequence) {
      rule = sequence(inner.left, sequence(inner.right, tail));
    } else {
      options.push_back(sequence(derive(head, symbol), tail));
      rule = is_complete(head) ? tail : Rule::none;
      spend(1);
    }
  }
  options.push_back(derive(rule, symbol));
  return choice(options);
}

Rule Rules::derive_choice(Rule rule, Symbol symbol) {
  std::vector<Rule> options;
  for (; node(rule).kind == Kind::choice && may_start(rule, symbol); rule = node(rule).right) {
    options.push_back(derive(node(rule).left, symbol));
  }
  options.push_back(derive(rule, symbol));
  spend(std::ssize(options) / 8);  // Most are ruled out by their first byte, which is quick.
  return choice(options);
}

// A glance keeps only whether another item must or may come, so that all items go through the same rules.
Rule Rules::derive_distinct(const Node& from, Symbol byte) {
  const Rule separator = node(from.right).left;
  const Rule memory = node(from.right).right;
  const Rule item = node(memory).left;
  const Rule unused = node(memory).right;
  if (const Rule rest = derive(from.left, byte); rest != Rule::none) {
    if (glancing_) {
      return intern({Kind::distinct, rest, intern({Kind::pair, separator, Rule::unsure}),
                     std::min(from.low, 1), std::min(from.high, 1)});
    }
    const Rule longer = intern({Kind::pair, sequence(item, range(byte, byte)), unused});
    return intern({Kind::distinct, rest, intern({Kind::pair, separator, longer}), from.low, from.high});
  }
  const Rule gap = is_complete(from.left) && from.high > 0 ? derive(separator, byte) : Rule::none;
  if (gap == Rule::none) return Rule::none;
  if (memory == Rule::unsure) return Rule::unsure;
  return sequence(gap, begin_item(except(unused, item), separator, from.low, from.high));
}

void Rules::drop_from(Rule first) {
  for (; next_rule() > first; entries_.pop_back()) {
    numbers_.erase(entries_.back().node);
    if (entries_.back().node.kind == Kind::reference) bodies_.pop_back();
  }
  forget_derivatives();
  depth_ = 0;
}

void Rules::forget_derivatives() {
  derivatives_ = decltype(derivatives_)();
  hopeless_ = decltype(hopeless_)();
}

Rule Rules::keep_only(Rule rule) {
  const auto own_index = [&](Rule of) { return static_cast<int32_t>(of) - base_size_; };
  std::vector<bool> reached(entries_.size());
  const auto reach = [&](Rule of) {
    if (own_index(of) >= 0) reached[own_index(of)] = true;
  };
  reach(rule);
  for (size_t index = entries_.size(); index-- > 0;) {
    if (!reached[index]) continue;
    reach(entries_[index].node.left);
    reach(entries_[index].node.right);
  }

  Rules kept(base_);
  std::vector<Rule> copies(entries_.size());
  const auto copy_of = [&](Rule of) { return own_index(of) >= 0 ? copies[own_index(of)] : of; };
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (!reached[index]) continue;
    const Node& old = entries_[index].node;
    copies[index] = kept.intern({old.kind, copy_of(old.left), copy_of(old.right), old.low, old.high});
  }
  *this = std::move(kept);
  return copy_of(rule);
}

}  // namespace tonic
