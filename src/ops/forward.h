#pragma once

// The ops of the forward pass. Activations are [tokens, width] in one dtype, which norm gains share; "wide"
// is its wide_type(). A kernel computes in float and rounds only where an op says round(), and at its
// outputs.
//
// All of these obey the numerics contract: an output row depends on its own input row (for Attention, on its
// own sequence up to that row) and on the widths. It never depends on the number of rows, the row's place
// among them, the thread count, packing, or whether keys come from the batch or from pages.

#include <string_view>
#include <tuple>

#include "ops/records.h"
#include "ops/tensor.h"

namespace tonic {

// out[t] = table[indices[t]], of activations or of i32. A table in integers or MXFP4 is widened. It may do
// without indices, and then gives all of its rows.
struct Gather {
  static constexpr std::string_view kName = "gather";
  EncodedTensor table;
  Tensor indices;  // i32 [tokens, 1]
  Tensor order;    // Neither this nor frozen_row is read here: they are handed to GatherGrad.
  Tensor out;
  int32_t frozen_row = -1;

  // Optional, for a cheaper gradient than GatherGrad's: i32 [the table's rows, n], the rows of `out` that
  // copy each, filled up with rows whose gradient is zero.
  Tensor copies;

  auto operands() { return std::tie(table, table.scales, indices, order, out, copies); }
};

// out[t, i] = x[t, columns[i]], or minus infinity where that is negative.
struct GatherColumns {
  static constexpr std::string_view kName = "gather_columns";
  Tensor x;
  Tensor columns;  // i32 [out's width, 1]
  Tensor out;

  auto operands() { return std::tie(x, columns, out); }
};

// out = a + b, where out may be a.
struct Add {
  static constexpr std::string_view kName = "add";
  Tensor a;
  Tensor b;
  Tensor out;

  auto operands() { return std::tie(a, b, out); }
};

// out[t, i] = x[t, i] * factor * weights[the row's expert] * sigmoid(gates[t, i])
struct Scale {
  static constexpr std::string_view kName = "scale";
  Tensor x;
  Tensor out;
  float factor = 1;
  Tensor weights;  // Optional [experts, 1]
  Tensor offsets;  // Optional, as in Linear.
  Tensor gates;    // Optional: like x, or a column.

  auto operands() { return std::tie(x, out, weights, offsets, gates); }
};

// Copies columns from one or two tensors into `out`. It has the sum where both land, and zero where neither
// does, which makes its gradient a Splice too.
struct Splice {
  static constexpr std::string_view kName = "splice";

  // `runs` runs of `width` columns, evenly spaced on either side.
  struct Columns {
    int32_t width = 0;
    int32_t from = 0;
    int32_t to = 0;
    int32_t runs = 1;
    int32_t from_stride = width;
    int32_t to_stride = width;

    Columns reversed() const { return {width, to, from, runs, to_stride, from_stride}; }

    // Negative if nothing lands there.
    TONIC_PORTABLE int source_of(int column) const {
      const int offset = column - to;
      if (offset < 0 || offset >= runs * to_stride || offset % to_stride >= width) return -1;
      return from + offset / to_stride * from_stride + offset % to_stride;
    }
  };

  Tensor a;
  Columns of_a;
  Tensor b;  // Optional.
  Columns of_b;
  Tensor out;

  auto operands() { return std::tie(a, b, out); }
};

// An RMS norm, or a layer norm if `centered`.
//   y   = x, less its mean if `centered`
//   out = y / sqrt(mean(y^2) + eps) * (gain + gain_offset) + bias
struct Norm {
  static constexpr std::string_view kName = "norm";
  Tensor x;
  Tensor gain;  // Optional [1, width]
  Tensor bias;  // Optional [1, width]
  Tensor out;
  float eps;
  bool centered = false;
  float gain_offset = 0;

  auto operands() { return std::tie(x, gain, bias, out); }
};

// scales[t] = fp8_scale(max |x[t]|);  out[t] = x[t] / scales[t]
struct Quantize {
  static constexpr std::string_view kName = "quantize";
  Tensor x;
  Tensor out;     // fp8
  Tensor scales;  // f32 [tokens, 1]

  EncodedTensor result() const { return {out, kFp8ByRow, scales}; }

  auto operands() { return std::tie(x, out, scales); }
};

// out[t, n] = x[t] . weight[n] + bias[n]
//
// With offsets, the weight and the bias stack one matrix for each expert, and rows offsets[e] up to
// offsets[e + 1] of x use the e-th. Together the experts have every row; any may have none.
//
// Beside plain activations, a kernel may round each of an encoded weight's values to their dtype.
struct Linear {
  static constexpr std::string_view kName = "linear";
  EncodedTensor x;       // Plain, or a Quantize's result: see DeviceInfo::multiplies_in_fp8().
  EncodedTensor weight;  // [outputs, inputs]. Only optimizers and uploads write it, so it may be read early.
  Tensor out;
  Tensor bias;             // Optional [outputs, 1]
  Tensor offsets;          // Optional: SortRoutes's.
  bool any_order = false;  // Outside the numerics contract: a row's bits may depend on the batch.

  int64_t experts() const { return offsets ? offsets.rows - 1 : 1; }

  auto operands() { return std::tie(x, x.scales, weight, weight.scales, out, bias, offsets); }
};

// Normalises the queries and the keys if there are gains, clamps q, k and v to +-clip, rotates q and k, and
// scales q, with no rounding in between. Each run of columns as wide as its gain has an RMS norm of its own.
// The rotation takes the first rotary.cols elements of a head. With no key heads, there are only queries.
//
// Without a cache, `out` is all of q, k and v. With one, `out` is the queries, and k and v go to the cache,
// which has the activations' dtype, or is fp8 and holds them unscaled, saturating.
struct QkvPrepare {
  static constexpr std::string_view kName = "qkv_prepare";
  Tensor qkv;
  Tensor q_gain;     // Optional [1, q_width] or [1, head_dim]
  Tensor k_gain;     // [1, kv_width] or [1, head_dim], to match.
  Tensor positions;  // i32 [tokens, 1]
  Tensor rotary;     // wide [context, up to head_dim]: a position's cosines, then its sines.
  Tensor slots;  // i32 [tokens, 1], with a cache: page x kPageTokens + place, or negative to store nothing.
  Tensor cache;  // Optional [pages, page_elements]. The order within a page is the back end's own.
  Tensor out;
  Heads heads;
  float eps;
  float clip = kNoLimit;
  float gain_offset = 0;           // As in Norm.
  bool normalises_values = false;  // Each head, with no gain. The queries' gain is then a head's too.
  Tensor query_scales;             // Optional wide [context, 1]

  auto operands() {
    return std::tie(qkv, q_gain, k_gain, positions, rotary, slots, cache, out, query_scales);
  }
};

// Causal attention within each sequence. Without a cache, every sequence starts at position zero. Rows that
// no tile covers are left alone, and unused cache slots may hold anything, NaN included.
struct Attention {
  static constexpr std::string_view kName = "attention";
  Tensor qkv;         // QkvPrepare's output.
  Tensor tiles;       // Tile records, of which the first tile_count are in use.
  Tensor tile_count;  // i32 [1, 1]
  Tensor cache;       // Optional.
  Tensor page_table;  // With a cache, i32 [sequences, most pages in one]: room for their lists, end to end.
  Tensor out;         // [tokens, q_width]
  Tensor log_sums;    // Optional wide [tokens, query heads]: ln of each softmax's denominator.
  Heads heads;
  float scale;
  int32_t window = 0;  // Unless zero, a query sees only this many keys, its own included.
  Tensor sinks;  // Optional [1, query heads]: a further logit in the denominator, which `scale` leaves alone.

  // With a cache. In decoding, kernels may read the earlier keys early, like the tiles and the page table.
  StepKind kind = StepKind::prefill;
  int32_t queries = 1;  // In verifying, the most rows that a tile has.

  bool is_decoding() const { return kind == StepKind::decode; }

  auto operands() { return std::tie(qkv, tiles, tile_count, cache, page_table, out, log_sums, sinks); }
};

// SwiGLU or its like, where a row of gate_up is gate followed by up, unless up is given apart.
struct Glu {
  static constexpr std::string_view kName = "glu";
  Tensor gate_up;
  Tensor out;
  GluShape shape;
  Tensor up;  // Optional.

  auto operands() { return std::tie(gate_up, out, up); }
};

// GELU's tanh form, which is x * sigmoid(kLinear * x + kCubic * x^3).
struct Gelu {
  static constexpr std::string_view kName = "gelu";
  static constexpr double kLinear = 1.5957691216057308;  // sqrt(8 / pi)
  static constexpr double kCubic = 0.044715 * kLinear;
  Tensor x;
  Tensor out;

  auto operands() { return std::tie(x, out); }
};

// out = cap * tanh(x / cap)
struct SoftCap {
  static constexpr std::string_view kName = "soft_cap";
  Tensor x;
  Tensor out;
  float cap;

  auto operands() { return std::tie(x, out); }
};

// With x = logits / temperature:
// log_sums[t] = ln sum exp(x[t]);  logprobs[t] = x[t, targets[t]] - log_sums[t]
//
// With a gradient_scale, each row of logits is then replaced by the gradient of
// (z_loss * log_sum^2 - logprob) * scale. A row whose target is negative gives zero for both. On a GPU, one
// whose target is too large gives NaN.
struct CrossEntropy {
  static constexpr std::string_view kName = "cross_entropy";
  Tensor logits;
  Tensor targets;         // i32 [tokens, 1]
  Tensor gradient_scale;  // Optional wide [1, 1], or [tokens, 1] for a scale for each row.
  Tensor logprobs;        // wide [tokens, 1]
  Tensor log_sums;        // Optional wide [tokens, 1]
  float z_loss = 0;
  float temperature = 1;

  auto operands() { return std::tie(logits, targets, gradient_scale, logprobs, log_sums); }
};

// Prepares logits for Sample. A row's edits are of distinct tokens. After them, tokens are dropped, to minus
// infinity: first those outside the row's mask, then those more than max_gap below the best that is left.
struct AdjustLogits {
  static constexpr std::string_view kName = "adjust_logits";
  Tensor logits;
  Tensor controls;  // LogitControls records.
  Tensor edits;     // LogitEdit records.
  Tensor masks;     // i32 [masks, ceil(vocabulary / 32)]: bit t % 32 of word t / 32 allows token t.
  Tensor out;       // wide

  auto operands() { return std::tie(logits, controls, edits, masks, out); }
};

// Chooses the token with the largest (logit - max logit) / temperature + GumbelNoise, the lowest id among
// equals.
//
// Only tokens whose logit reaches a threshold take part. top_k raises it to the k-th largest logit. top_p
// then raises it as far as leaves at least that share of the remaining probability, taken after the
// temperature. The result is a valid id whatever the logits hold.
struct Sample {
  static constexpr std::string_view kName = "sample";
  Tensor logits;
  Tensor controls;  // SamplingControls records.
  Tensor tokens;    // i32 [rows, 1]

  auto operands() { return std::tie(logits, controls, tokens); }
};

// Each row's controls.top_tokens likeliest tokens, best first and the lowest id among equals, with
// logit - log_sum for each. Further columns are left alone.
struct TopTokens {
  static constexpr std::string_view kName = "top_tokens";
  Tensor logits;
  Tensor log_sums;
  Tensor controls;
  Tensor tokens;    // i32 [rows, kMaxTopTokens]
  Tensor logprobs;  // wide [rows, kMaxTopTokens]

  auto operands() { return std::tie(logits, log_sums, controls, tokens, logprobs); }
};

}  // namespace tonic
