#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include <gtest/gtest.h>

#include "core/random.h"
#include "engine/runner.h"

namespace tonic {

// A model whose KV cache holds, for each token, a hash of its sequence so far, and whose output follows from
// that hash. It checks every slot that a kernel might read, so a page that is stale, missing or another
// sequence's fails the test.
class FakeRunner final : public Runner {
 public:
  explicit FakeRunner(const Limits& limits)
      : limits_(limits), cache_(limits.pages * kPageTokens), recurrent_(limits.state_slots) {}

  const Limits& limits() const override { return limits_; }
  int64_t rows_computed() const { return rows_computed_; }
  int64_t steps_ahead() const { return steps_ahead_; }

  void start(const Step& step) override {
    EXPECT_EQ(unfinished_.size(), step.is_ahead ? 1 : 0);
    steps_ahead_ += step.is_ahead;
    if (step.drafts > 0) return draft(step);
    EXPECT_GT(step.rows, 0);
    EXPECT_LE(step.rows, limits_.step_tokens);
    EXPECT_LE(std::ssize(step.pieces), limits_.sequences);
    EXPECT_LE(std::ssize(step.controls), limits_.step_outputs);
    rows_computed_ += step.rows;

    std::vector<uint64_t> states;
    for (const Piece& piece : step.pieces) store(piece, states);
    for (int64_t rows = 0; const Piece& piece : step.pieces) {
      rows += std::ssize(piece.tokens);
      for (int group = 0; group < limits_.groups.count(); ++group)
        expect_intact(piece, group, states[rows - 1]);
    }
    if (limits_.groups.has_states) advance_states(step, states);
    std::vector<Token> tokens;
    tokens.reserve(step.controls.size());
    for (size_t i = 0; i < step.controls.size(); ++i) {
      tokens.push_back(choose(states.at(step.output_rows[i]), step.controls[i]));
    }
    last_outputs_ = tokens;
    unfinished_.push_back({std::move(tokens), 1 + seconds_a_row * static_cast<double>(step.rows)});
  }

  StepOutputs finish() override {
    StepOutputs outputs = std::move(unfinished_.front());
    unfinished_.pop_front();
    seconds += outputs.seconds;
    return outputs;
  }

  // A step takes a second, and more for each row. The drafter's takes a tenth.
  double seconds_a_row = 0;
  double seconds = 0;
  double drafter_accuracy = 0.7;

  static uint64_t absorb(uint64_t state, int32_t token) { return Random(state).bits(token); }

  Token choose(uint64_t state, const SamplingControls& controls) const {
    const Random random = Random(state).fork(controls.seed).fork(controls.position);
    const auto drawn = static_cast<int32_t>(random.below(0, limits_.vocabulary));
    return {controls.forced_token >= 0 ? controls.forced_token : drawn, -random.uniform(1)};
  }

 private:
  // It writes every slot within its reach, as a real one may.
  void draft(const Step& step) {
    EXPECT_LE(std::ssize(step.pieces), limits_.drafts.sequences);
    EXPECT_LE(step.drafts, limits_.drafts.by_model);
    std::vector<Token> drafts;
    for (size_t index = 0; index < step.pieces.size(); ++index) {
      const Piece& piece = step.pieces[index];
      EXPECT_EQ(last_outputs_.at(step.output_rows[index]).id, piece.tokens.back());
      uint64_t state = slot(piece, 0, piece.first_position - 1).after;
      for (const int32_t token : piece.tokens) state = absorb(state, token);
      SamplingControls controls = step.controls[index];
      ASSERT_LE(controls.position - 1 + limits_.drafts.reach, limits_.context);
      for (int ahead = 0; ahead < limits_.drafts.reach; ++ahead)
        slot(piece, 0, controls.position - 1 + ahead) = {};
      for (int count = 0; count < step.drafts; ++count, ++controls.position) {
        Token& token = drafts.emplace_back(choose(state, controls));
        if (Random(state).uniform(controls.position) > drafter_accuracy) token.id = token.id == 0 ? 1 : 0;
        state = absorb(state, token.id);
      }
    }
    unfinished_.push_back({std::move(drafts), 0.1});
  }

  struct Slot {
    int group = -1;
    uint64_t before = 0;
    uint64_t after = 0;
  };

  Slot& slot(const Piece& piece, int group, int64_t position) {
    const int64_t index = position / kPageTokens * limits_.groups.count() + group;
    const int32_t page = index < std::ssize(piece.pages) ? piece.pages[index] : -1;
    return cache_.at(page * kPageTokens + position % kPageTokens);
  }

  void store(const Piece& piece, std::vector<uint64_t>& states) {
    int64_t position = piece.first_position;
    const int64_t end = position + std::ssize(piece.tokens);
    ASSERT_FALSE(piece.tokens.empty());
    ASSERT_LE(end, std::min(limits_.context, std::ssize(piece.pages) / limits_.groups.count() * kPageTokens));
    for (const int32_t page : piece.pages) ASSERT_TRUE(page >= 0 && page < limits_.pages);

    for (uint64_t state = position > 0 ? slot(piece, 0, position - 1).after : 0;
         const int32_t token : piece.tokens) {
      const int64_t awaited = position - (end - piece.awaited);
      states.push_back(
          absorb(state, awaited < 0 ? token : unfinished_.at(0).tokens.at(piece.chosen_in + awaited).id));
      for (int group = 0; group < limits_.groups.count(); ++group) {
        slot(piece, group, position) = {group, state, states.back()};
      }
      state = states.back();
      ++position;
    }
  }

  // A slot knows the hashes from its last chunk's end up to its own. Pieces run side by side, so none may
  // write a slot that another uses.
  void advance_states(const Step& step, const std::vector<uint64_t>& hashes) {
    std::multiset<int32_t> used;
    for (const Piece& piece : step.pieces) {
      used.insert({piece.states.write, piece.states.snapshot});
      if (piece.states.read != piece.states.write) used.insert(piece.states.read);
    }
    for (int64_t row = 0; const Piece& piece : step.pieces) {
      const auto [read, write, snapshot, snapshot_position] = piece.states;
      const int64_t begin = piece.first_position;
      const int64_t end = begin + std::ssize(piece.tokens);
      std::map<int64_t, uint64_t> known =
          begin > 0 ? recurrent_.at(read) : std::map<int64_t, uint64_t>{{0, 0}};
      ASSERT_TRUE(known.contains(begin) && known[begin] == slot(piece, 0, begin).before) << "at " << begin;
      for (int64_t position = begin; position < end; ++position) known[position + 1] = hashes[row++];
      for (const auto& [target, last] :
           {std::pair<int32_t, int64_t>{write, end}, {snapshot, snapshot_position}}) {
        if (target < 0) continue;
        ASSERT_TRUE(used.count(target) == 1 && last > begin);
        const int64_t boundary = last / kPageTokens * kPageTokens;
        recurrent_.at(target) = {known.find(boundary), known.upper_bound(last)};
      }
    }
  }

  void expect_intact(const Piece& piece, int group, uint64_t state) {
    const int64_t first_seen =
        group < limits_.groups.full ? 0 : piece.first_position + 1 - limits_.groups.window;
    const int64_t first_read = std::max<int64_t>(first_seen, 0) / 128 * 128;
    for (int64_t position = piece.first_position + std::ssize(piece.tokens) - 1; position >= first_read;
         --position) {
      const Slot& found = slot(piece, group, position);
      ASSERT_TRUE(found.group == group && found.after == state) << "group " << group << " at " << position;
      state = found.before;
    }
  }

  Limits limits_;
  std::vector<Slot> cache_;
  std::vector<std::map<int64_t, uint64_t>> recurrent_;
  std::deque<StepOutputs> unfinished_;
  std::vector<Token> last_outputs_;
  int64_t rows_computed_ = 0;
  int64_t steps_ahead_ = 0;
};

}  // namespace tonic
