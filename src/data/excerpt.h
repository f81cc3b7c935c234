#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tonic {

// In place of a target that is not trained, such as a token of a user's message.
constexpr int32_t kNoTarget = -1;

// Consecutive tokens of one document, each with the token that follows it. An excerpt is a sequence of its
// own: it starts at position 0 and attends to no other.
struct Excerpt {
  std::span<const int32_t> tokens;
  std::span<const int32_t> targets;

  int64_t size() const { return std::ssize(tokens); }
  Excerpt slice(int64_t begin, int64_t length) const {
    return {tokens.subspan(begin, length), targets.subspan(begin, length)};
  }

  // The targets other than kNoTarget.
  int64_t trained() const;

  // The tokens before the first that has a trained target.
  std::span<const int32_t> prompt() const;

  // Appends it in order, as excerpts of at most `max_length` tokens.
  void cut(int64_t max_length, std::vector<Excerpt>& pieces) const;
};

// As many of the first excerpts as fill a batch of `rows` tokens. Throws if not even one fits.
std::span<const Excerpt> first_batch(std::span<const Excerpt> excerpts, int64_t rows);

// Excerpts whose lengths add up to at most the sequence length.
using Row = std::vector<Excerpt>;

}  // namespace tonic
