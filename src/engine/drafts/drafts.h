#pragma once

// Speculative decoding. A draft is a guess at one of a reply's next tokens. The model runs on all of a
// sequence's drafts in one step, and a draft is accepted only if it is the very token that the model draws at
// that position. So whatever made the drafts can change a reply's speed, but none of its bits.

#include <array>
#include <cstdint>
#include <span>

#include "ops/records.h"

namespace tonic {

constexpr int kMostDrafts = kMostQueries - 1;

// What an engine drafts with.
struct DraftLimits {
  bool on_host = false;  // By lookup, and from what a grammar forces.

  // Of the runner's drafter, if it has one: how many drafts it can make for how many sequences, and how many
  // positions it takes in the cache for that, from a sequence's newest token on.
  int32_t by_model = 0;
  int32_t sequences = 0;
  int32_t reach = 0;

  // Unless zero, a round has this many where it can. Otherwise measurements decide.
  int32_t fixed = 0;

  // About how many more rows would double the time of a small step. It stands in for missing measurements.
  int32_t cheap_rows = 0;

  bool any() const { return on_host || by_model > 0; }
};

// The first three are lookup's, which are right at different rates: a copy of the prompt, one that resumes
// after an edit, and a reply that repeats itself.
enum class DraftSource : uint8_t { prompt, resumed, reply, grammar, model };

struct Drafts {
  DraftSource source = DraftSource::prompt;
  int count = 0;
  std::array<int32_t, kMostDrafts> tokens{};

  // The source's grounds for the first draft: how many tokens have just gone as it would have had them.
  int streak = 0;

  // Unless negative, the tokens are still being drafted, and are the outputs of that step from this one on.
  int32_t chosen_in = -1;

  std::span<const int32_t> list() const { return std::span(tokens).first(count); }
};

}  // namespace tonic
