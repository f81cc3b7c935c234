#pragma once

#include <algorithm>
#include <set>

#include <gtest/gtest.h>

#include "core/random.h"
#include "engine/runner.h"

namespace tonic {

// A model whose KV cache holds the tokens themselves, and whose output is a hash of all that a row can see
// through its pages. A page that is shared, stale or missing therefore changes the result.
class FakeRunner final : public Runner {
 public:
  explicit FakeRunner(const Limits& limits) : limits_(limits), cache_(limits.pages * kPageTokens, -1) {}

  const Limits& limits() const override { return limits_; }
  int64_t rows_computed() const { return rows_computed_; }

  std::vector<Token> run(const Step& step) override {
    expect_within_limits(step);
    rows_computed_ += step.rows;
    std::vector<uint64_t> states;
    for (const Piece& piece : step.pieces) {
      uint64_t state = 0;
      for (int64_t position = 0; position < piece.first_position + std::ssize(piece.tokens); ++position) {
        int32_t& slot = cache_.at(piece.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
        if (position >= piece.first_position) slot = piece.tokens[position - piece.first_position];
        state = absorb(state, slot);
        if (position >= piece.first_position) states.push_back(state);
      }
    }
    std::vector<Token> tokens;
    for (size_t i = 0; i < step.controls.size(); ++i) {
      tokens.push_back(choose(states.at(step.output_rows[i]), step.controls[i]));
    }
    return tokens;
  }

  static uint64_t absorb(uint64_t state, int32_t token) { return Random(state).bits(token); }

  Token choose(uint64_t state, const SamplingControls& controls) const {
    const Random random = Random(state).fork(controls.seed).fork(controls.position);
    const auto drawn = static_cast<int32_t>(random.below(0, limits_.vocabulary));
    return {controls.forced_token >= 0 ? controls.forced_token : drawn, -random.uniform(1)};
  }

 private:
  void expect_within_limits(const Step& step) const {
    EXPECT_GT(step.rows, 0);
    EXPECT_LE(step.rows, limits_.step_tokens);
    EXPECT_LE(std::ssize(step.pieces), limits_.sequences);
    EXPECT_LE(std::ssize(step.controls), limits_.step_outputs);
    std::set<int32_t> pages;
    for (const Piece& piece : step.pieces) {
      const int64_t end = piece.first_position + std::ssize(piece.tokens);
      EXPECT_FALSE(piece.tokens.empty());
      EXPECT_LE(end, std::min(limits_.context, std::ssize(piece.pages) * kPageTokens));
      for (const int32_t page : piece.pages) EXPECT_TRUE(pages.insert(page).second) << "page " << page;
    }
  }

  Limits limits_;
  std::vector<int32_t> cache_;
  int64_t rows_computed_ = 0;
};

}  // namespace tonic
