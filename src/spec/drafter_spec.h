#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace tonic {

// DFlash and DSpark. Each position's features give its keys and values in every layer. One pass over a block,
// which is the newest token (the anchor) and then mask tokens, drafts the whole block.
struct BlockDrafting {
  int64_t block = 0;  // Rows in a block.
  int32_t mask_token = 0;

  // Every row predicts the token after it. Otherwise each mask predicts the token that it stands for.
  bool anchor_drafts = false;

  // Unless zero, the logits of a draft gain a term of this rank from the token before it.
  int64_t markov_rank = 0;

  int64_t drafts() const { return block - (anchor_drafts ? 0 : 1); }
  bool operator==(const BlockDrafting&) const = default;
};

// EAGLE-3. Its one layer attends from a position's features beside the next token's embedding, and so has
// inputs twice as wide. The layer's result stands in for the next position's features.
struct EagleDrafting {
  bool norms_each_state = false;
  bool norms_joined_states = false;
  bool norm_before_residual = false;  // The residual stream starts from the normalised features.
  bool feeds_back_normed = false;     // The result that stands in is taken after the final norm.

  bool operator==(const EagleDrafting&) const = default;
};

// Multi-token prediction, as in Qwen3.5. The same, but the features are the target's final hidden state, and
// a projection joins them to the embedding ahead of a plain layer.
struct MtpDrafting {
  bool operator==(const MtpDrafting&) const = default;
};

// What makes a few decoder layers a drafter for a larger model, its target. A position's features are a
// projection of some of the target's hidden states there.
struct DrafterSpec {
  static constexpr int kFinalState = -1;

  std::variant<BlockDrafting, EagleDrafting, MtpDrafting> kind;

  // The target's layers whose inputs it reads, or kFinalState for the input of its head. Empty means the
  // usual three.
  std::vector<int> taps;
  int64_t state_width = 0;

  // Otherwise it uses the target's.
  bool has_embedding = false;
  bool has_head = false;

  // A head of its own may have rows for only some tokens. It then lists them.
  int64_t head_rows = 0;
  std::vector<int32_t> head_tokens;

  const BlockDrafting* block() const { return std::get_if<BlockDrafting>(&kind); }
  const EagleDrafting* eagle() const { return std::get_if<EagleDrafting>(&kind); }
  int tap_count() const { return taps.empty() ? 3 : static_cast<int>(taps.size()); }
  std::vector<int> taps_in(int layers) const {
    return taps.empty() ? std::vector{2, layers / 2, layers - 3} : taps;
  }

  bool operator==(const DrafterSpec&) const = default;
};

}  // namespace tonic
