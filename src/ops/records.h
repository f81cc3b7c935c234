#pragma once

// Values that change from step to step. They live in device memory, as rows of i32 tensors, so that a
// captured graph stays valid.

#include <cstdint>
#include <limits>

#include "core/portable.h"

namespace tonic {

template <class Record>
constexpr int64_t kWordsIn = sizeof(Record) / sizeof(int32_t);

constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// Tokens in one page of the KV cache.
constexpr int kPageTokens = 16;

// What a step with a KV cache has of each sequence.
enum class StepKind : uint8_t {
  prefill,  // Any number of tokens.
  decode,   // One token, whose earlier keys were stored by earlier steps.
  verify,   // Up to kMostQueries tokens.
};

constexpr int kMostQueries = 16;

// Attention's unit of work: consecutive tokens of one sequence. A sequence's rows in the batch are cut into
// tiles of kRows from its first row on, so only its last tile is short.
//
// Tiles are listed a sequence at a time, which keeps its keys in cache, with the longest sequences and their
// latest tiles first, so that the cheap work comes last.
struct Tile {
  static constexpr int kRows = 128;

  int32_t first_row;  // In the batch.
  int32_t rows;
  int32_t first_position;  // In the sequence.
  int32_t end_position;    // One past the sequence's last token in this batch.
  int32_t first_page;      // Where the sequence's pages start in the page table.
};

// A recurrent layer's unit of work: all of one sequence's rows in a batch. ops/delta_net.h says what its
// chunks are, and what a slot of state holds.
struct SequenceSpan {
  static constexpr int kChunk = kPageTokens;

  int32_t first_row;  // In the batch.
  int32_t rows;
  int32_t first_position;
  int32_t first_staged;  // How many positions, each from begin() to end(), the spans before this one have.

  int32_t read_slot = -1;          // Holds the sequence up to first_position, unless that is zero.
  int32_t write_slot = -1;         // Takes it up to end(), unless negative. It may be read_slot.
  int32_t snapshot_slot = -1;      // Takes it up to snapshot_position, unless negative.
  int32_t snapshot_position = -1;  // A chunk's end, past first_position.

  TONIC_PORTABLE int begin() const { return first_position / kChunk * kChunk; }
  TONIC_PORTABLE int end() const { return first_position + rows; }
  TONIC_PORTABLE int last_boundary() const { return end() / kChunk * kChunk; }
  TONIC_PORTABLE int row_of(int position) const { return first_row + position - first_position; }
  TONIC_PORTABLE int staged_row_of(int position) const { return first_staged + position - begin(); }

  // Calls store(slot) for each slot that takes the state at this start of a chunk.
  template <class Store>
  TONIC_PORTABLE void for_slots_at(int position, const Store& store) const {
    if (position == snapshot_position) store(snapshot_slot);
    if (position == last_boundary() && write_slot >= 0 && (position > begin() || write_slot != read_slot))
      store(write_slot);
  }
};

struct Chunk {
  int32_t span;
  int32_t first_position;
};

// How to choose one token.
struct SamplingControls {
  static constexpr int kMaxTopTokens = 20;

  uint64_t seed = 0;
  int32_t position = 0;       // With the seed, the whole key of the draw.
  int32_t forced_token = -1;  // Taken without a draw unless negative: this is how a prompt is scored.
  float temperature = 0;      // Zero takes the likeliest token.
  float top_p = 1;
  int32_t top_k = 0;       // Zero keeps every token.
  int32_t top_tokens = 0;  // How many alternatives TopTokens reports.
};

// How AdjustLogits treats one row.
struct LogitControls {
  int32_t first_edit = 0;
  int32_t edits = 0;
  int32_t mask = -1;  // A row of the masks, unless negative.
  float max_gap = kNoLimit;
};

// logit = (logit > 0 ? logit / penalty : logit * penalty) + offset
struct LogitEdit {
  int32_t token;
  float penalty = 1;
  float offset = 0;
};

struct AdamControls {
  float learning_rate;
  float beta1;
  float beta2;
  float eps;
  float weight_decay;
  float first_correction;      // 1 - beta1^step, counting steps from one.
  float second_correction;     // 1 - beta2^step.
  float max_gradient_norm;     // Infinity turns clipping off.
  uint32_t rounding_seed = 0;  // For state in bf16. Each step has its own.
};

// With g = min(gate, limit):  g * sigmoid(slope * g + cubic * g^3) * (clamp(up, -limit, limit) + shift)
struct GluShape {
  float slope = 1;
  float limit = kNoLimit;
  float shift = 0;
  float cubic = 0;
};

// The columns of a fused projection: all query heads, then the key heads, then the value heads.
struct Heads {
  int32_t query;
  int32_t kv;
  int32_t dim;

  TONIC_PORTABLE int32_t group() const { return query / kv; }
  TONIC_PORTABLE int32_t q_width() const { return query * dim; }
  TONIC_PORTABLE int32_t kv_width() const { return kv * dim; }
  TONIC_PORTABLE int32_t qkv_width() const { return q_width() + 2 * kv_width(); }
  TONIC_PORTABLE int64_t page_elements() const { return int64_t{2} * kPageTokens * kv_width(); }
};

}  // namespace tonic
