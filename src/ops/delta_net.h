#pragma once

// Gated DeltaNet, from its input projections up to its output projection. The conventions of ops/forward.h
// and ops/training.h hold.

#include <string_view>
#include <tuple>

#include "ops/records.h"
#include "ops/tensor.h"

namespace tonic {

// Channels count through all the queries, then the keys, the values and the output gates. The projection's
// columns are in that order too, unless they are `interleaved`: then each key head's share of the four lies
// together. Likewise for the strengths and the steps.
struct DeltaHeads {
  static constexpr int kMaxTaps = 4;

  // A chunk that lacks one position, and what the convolution needs before it.
  static constexpr int kHistoryRows = SequenceSpan::kChunk - 1 + kMaxTaps;

  int32_t key;
  int32_t value;
  int32_t key_dim;
  int32_t value_dim;
  bool interleaved = false;

  TONIC_PORTABLE int group() const { return value / key; }
  TONIC_PORTABLE int key_width() const { return key * key_dim; }
  TONIC_PORTABLE int value_width() const { return value * value_dim; }
  TONIC_PORTABLE int convolved_width() const { return 2 * key_width() + value_width(); }
  TONIC_PORTABLE int width() const { return convolved_width() + value_width(); }

  // The first channel of a head's part.
  TONIC_PORTABLE int queries_of(int key_head) const { return key_head * key_dim; }
  TONIC_PORTABLE int keys_of(int key_head) const { return key_width() + key_head * key_dim; }
  TONIC_PORTABLE int values_of(int head) const { return 2 * key_width() + head * value_dim; }
  TONIC_PORTABLE int output_gates_of(int head) const { return convolved_width() + head * value_dim; }

  TONIC_PORTABLE int column_of(int channel) const {
    if (!interleaved) return channel;
    const int in_group = group() * value_dim;
    const int stride = 2 * (key_dim + in_group);
    const bool is_key = channel < 2 * key_width();
    const int run = is_key ? key_dim : in_group;
    const int offset = is_key ? channel : channel - 2 * key_width();
    return offset / run % key * stride + (is_key ? 0 : 2 * key_dim) + offset / run / key * run + offset % run;
  }

  TONIC_PORTABLE int strength_column(int head) const {
    return interleaved ? head + head / group() * group() : head;
  }
  TONIC_PORTABLE int step_column(int head) const {
    return strength_column(head) + (interleaved ? group() : value);
  }

  // A row of history has the convolved channels and then the gates' columns, padded to 16 bytes.
  TONIC_PORTABLE int history_width() const { return (convolved_width() + 2 * value + 7) / 8 * 8; }
  int64_t history_elements() const { return int64_t{kHistoryRows} * history_width(); }
  TONIC_PORTABLE int state_elements() const { return value * key_dim * value_dim; }
};

// For each value head, with a matrix S that is zero where a sequence starts:
//
//   q, k, v  = silu(a causal convolution of each channel, whose last tap is on the token itself)
//   q, k     = each over sqrt(its sum of squares + kEps), and q also over sqrt(key_dim)
//   strength = max_strength * sigmoid(the strength's column)
//   decay    = exp(-exp(log_rate) * softplus(the step's column + step_bias))
//   update   = strength * (v - decay * S^T k)
//   S        = decay * S + k update^T
//   out      = rms_norm(S^T q) * gain * silu(the output gate)
//
// Kernels may round q, k, v and the operands of their matrix products, but S stays wide.
//
// Work goes in chunks, which are aligned to the sequence's own positions. A slot of state holds S as it was
// at the last chunk's end, and the inputs since then. So a kernel always starts at a chunk's start, and
// decoding takes the very steps that training does. It also writes S only once a chunk. And any slot can
// resume its sequence from that boundary, which is how the prefix cache keeps states.
struct DeltaNet {
  static constexpr std::string_view kName = "delta_net";
  static constexpr float kEps = 1e-6F;

  Tensor projected;    // [tokens, width]
  Tensor gates;        // [tokens, 2 x value heads]
  Tensor filter;       // [convolved_width, taps]
  Tensor log_rates;    // [1, value heads]
  Tensor step_biases;  // Likewise.
  Tensor gain;         // [1, value_dim]
  Tensor spans;        // SequenceSpan records. Rows that none covers may come out as anything.
  Tensor chunks;       // Chunk records: all that the spans touch.
  Tensor counts;       // i32 [2, 1]: how many spans and how many chunks are in use.
  Tensor states;       // Optional wide [slots, state_elements], in the back end's own order.
  Tensor histories;  // With them, [slots, kHistoryRows x history_width]: position p is row p % kHistoryRows.
  Tensor out;        // [tokens, value_width]
  DeltaHeads heads;
  float max_strength;
  float eps;

  // The most positions that the spans can have, each from the start of its first chunk.
  int64_t staged_rows() const {
    return projected.rows + (states ? spans.rows * (SequenceSpan::kChunk - 1) : 0);
  }

  auto operands() {
    return std::tie(projected, gates, filter, log_rates, step_biases, gain, spans, chunks, counts, states,
                    histories, out);
  }
};

// Computes the forward pass again, which has no states and no `out`. The spans cover every row.
//
// With D the gradient of S and o = S^T q, from a sequence's last token to its first:
//
//   D  += q d_o^T             d_q = S d_o
//   d_v = strength * D^T k    d_k = D update - decay * (the S before) d_v
//   D   = decay * (D - k d_v^T)
//
// The gradient of ln(decay) is the sum over the elements of that last D times the S before. Kernels work that
// out only at anchors, every chunk or few, where they have kept S. From one token to the one before, it grows
// by q . d_q - k . (D update) - k . (decay * (the S before) d_v).
struct DeltaNetGrad {
  static constexpr std::string_view kName = "delta_net_grad";

  Tensor d_out;
  DeltaNet forward;
  Tensor d_projected;
  Tensor d_gates;
  Tensor d_filter;
  Tensor d_log_rates;
  Tensor d_step_biases;
  Tensor d_gain;

  auto operands() {
    return std::tuple_cat(std::tie(d_out, d_projected, d_gates, d_filter, d_log_rates, d_step_biases, d_gain),
                          forward.operands());
  }
};

}  // namespace tonic
