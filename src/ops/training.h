#pragma once

// The ops of the backward pass and of the optimizer. d_x is the gradient of x. An activation's gradient has
// the activation's dtype and is written; a parameter's gradient is wide and is added to.
//
// These may depend on the batch, but they give the same bits on every run and at any thread count.

#include <string_view>
#include <tuple>

#include "ops/records.h"
#include "ops/tensor.h"

namespace tonic {

// d_table[indices[t]] += d_out[t], except for frozen_row.
struct GatherGrad {
  static constexpr std::string_view kName = "gather_grad";
  Tensor d_out;
  Tensor indices;
  Tensor order;  // i32 [tokens, 1]: every t, sorted by index, so that one worker can own each row of d_table.
  Tensor d_table;
  int32_t frozen_row = -1;

  auto operands() { return std::tie(d_out, indices, order, d_table); }
};

// The gradient of a Norm of `x`, with `addend` added to d_x.
struct NormGrad {
  static constexpr std::string_view kName = "norm_grad";
  Tensor d_out;
  Tensor x;
  Tensor gain;    // Optional, with d_gain.
  Tensor addend;  // Optional.
  Tensor d_x;
  Tensor d_gain;
  float eps;
  bool centered = false;
  Tensor d_bias;  // Optional.
  float gain_offset = 0;

  auto operands() { return std::tie(d_out, x, gain, addend, d_x, d_gain, d_bias); }
};

// d_x = d_out weight + addend
struct LinearInputGrad {
  static constexpr std::string_view kName = "linear_input_grad";
  Tensor d_out;
  Tensor weight;
  Tensor addend;  // Optional.
  Tensor d_x;
  Tensor offsets;  // Optional, as in Linear.

  auto operands() { return std::tie(d_out, weight, addend, d_x, offsets); }
};

// d_weight += transpose(d_out) x
struct LinearWeightGrad {
  static constexpr std::string_view kName = "linear_weight_grad";
  Tensor d_out;
  Tensor x;
  Tensor d_weight;          // Without offsets it may be bf16: see DeviceInfo::bf16_weight_gradients.
  Tensor offsets;           // Optional, as in Linear.
  bool overwrites = false;  // As if d_weight had been zero.

  auto operands() { return std::tie(d_out, x, d_weight, offsets); }
};

// d_bias += the sum of d_out's rows.
struct BiasGrad {
  static constexpr std::string_view kName = "bias_grad";
  Tensor d_out;
  Tensor d_bias;   // A row or a column.
  Tensor offsets;  // Optional, as in Linear.

  auto operands() { return std::tie(d_out, d_bias, offsets); }
};

struct QkvPrepareGrad {
  static constexpr std::string_view kName = "qkv_prepare_grad";
  Tensor d_out;
  Tensor qkv;  // The forward op's input, when there is a norm or a clip. A value at the clip passes its
               // gradient.
  Tensor q_gain;
  Tensor k_gain;
  Tensor positions;
  Tensor rotary;
  Tensor d_qkv;
  Tensor d_q_gain;
  Tensor d_k_gain;
  Heads heads;
  float eps;
  float clip = kNoLimit;
  float gain_offset = 0;
  bool normalises_values = false;
  Tensor query_scales;

  auto operands() {
    return std::tie(d_out, qkv, q_gain, k_gain, positions, rotary, d_qkv, d_q_gain, d_k_gain, query_scales);
  }
};

// The tiles cover every row.
struct AttentionGrad {
  static constexpr std::string_view kName = "attention_grad";
  Tensor d_out;
  Tensor qkv;
  Tensor out;
  Tensor log_sums;
  Tensor tiles;
  Tensor tile_count;
  Tensor d_qkv;
  Heads heads;
  float scale;
  int32_t window = 0;

  auto operands() { return std::tie(d_out, qkv, out, log_sums, tiles, tile_count, d_qkv); }
};

// d_sinks[h] -= the sum over t of exp(sinks[h] - log_sums[t, h]) * (d_out[t, h] . out[t, h])
struct SinkGrad {
  static constexpr std::string_view kName = "sink_grad";
  Tensor d_out;
  Tensor out;
  Tensor log_sums;
  Tensor sinks;
  Tensor d_sinks;

  auto operands() { return std::tie(d_out, out, log_sums, sinks, d_sinks); }
};

// A value at the limit passes its gradient.
struct GluGrad {
  static constexpr std::string_view kName = "glu_grad";
  Tensor d_out;
  Tensor gate_up;
  Tensor d_gate_up;
  GluShape shape;
  Tensor up;    // Optional, as in Glu.
  Tensor d_up;  // Likewise, whether or not `up` is apart.

  auto operands() { return std::tie(d_out, gate_up, d_gate_up, up, d_up); }
};

struct GeluGrad {
  static constexpr std::string_view kName = "gelu_grad";
  Tensor d_out;
  Tensor x;
  Tensor d_x;

  auto operands() { return std::tie(d_out, x, d_x); }
};

// The gradient of what multiplied x in a Scale: d_out * x, summed along each row if d_factors is a column,
// and taken back through the sigmoid if there are gates.
struct ScaleGrad {
  static constexpr std::string_view kName = "scale_grad";
  Tensor d_out;
  Tensor x;
  Tensor gates;  // Optional.
  Tensor d_factors;

  auto operands() { return std::tie(d_out, x, gates, d_factors); }
};

// d_x may be d_out.
struct SoftCapGrad {
  static constexpr std::string_view kName = "soft_cap_grad";
  Tensor d_out;
  Tensor x;
  Tensor d_x;
  float cap;

  auto operands() { return std::tie(d_out, x, d_x); }
};

// Distillation's loss. Each model's distribution is exp(logits / temperature - log_sums), with the log_sums
// that CrossEntropy gives. scores[t] is minus the sum of divergence_term() over the student's columns, so
// that it stands where a log-probability does.
//
// With a gradient_scale, each row of logits is then replaced by the gradient of -score * scale. A row whose
// target is negative gives zero for both.
struct Divergence {
  static constexpr std::string_view kName = "divergence";
  Tensor logits;
  Tensor log_sums;
  Tensor teacher_logits;  // It may have more columns.
  Tensor teacher_log_sums;
  Tensor targets;         // i32 [tokens, 1]
  Tensor gradient_scale;  // As CrossEntropy's.
  Tensor scores;          // wide [tokens, 1]
  float beta = 1;
  float temperature = 1;

  auto operands() {
    return std::tie(logits, log_sums, teacher_logits, teacher_log_sums, targets, gradient_scale, scores);
  }
};

// out = x, rounded to nearest. Each of them is wide or bf16.
struct Convert {
  static constexpr std::string_view kName = "convert";
  Tensor x;
  Tensor out;

  auto operands() { return std::tie(x, out); }
};

// out = sqrt(sum(x^2)), over every element of a wide or bf16 tensor.
struct GradientNorm {
  static constexpr std::string_view kName = "gradient_norm";
  Tensor x;
  Tensor out;  // wide [1, 1]

  auto operands() { return std::tie(x, out); }
};

// One step of AdamW with clipping, as PyTorch defines both:
//   g = gradient * min(1, max_gradient_norm / (gradient_norm + 1e-6))
//   first = beta1 * first + (1 - beta1) * g;  second = beta2 * second + (1 - beta2) * g^2
//   master = master * (1 - learning_rate * weight_decay)
//            - learning_rate * (first / first_correction) / (sqrt(second / second_correction) + eps)
//
// It leaves the gradient zero. When gradient_norm is not finite, that is all it does.
//
// An optimizer's state is all wide or all bf16. In bf16, element i is stored by the StochasticRounding of
// controls.rounding_seed and first_draw + i.
struct AdamW {
  static constexpr std::string_view kName = "adamw";
  Tensor controls;  // One AdamControls record.
  Tensor gradient_norm;
  Tensor gradient;
  Tensor first;
  Tensor second;
  Tensor master;
  Tensor weight;  // Optional: receives a wide master, rounded to bf16.
  bool decays;
  int64_t first_draw = 0;

  auto operands() { return std::tie(controls, gradient_norm, gradient, first, second, master, weight); }
};

// One step of Muon, as PyTorch defines it with Nesterov momentum and "match_rms_adamw", is the next three
// ops. Only the middle one looks at whole matrices, and it takes many at once. The others treat the gradient,
// its norm and bf16 state as AdamW does.
//
//   momentum  = beta1 * momentum + (1 - beta1) * g
//   direction = beta1 * momentum + (1 - beta1) * g, or zero when gradient_norm is not finite
struct MuonDirection {
  static constexpr std::string_view kName = "muon_direction";
  Tensor controls;  // One AdamControls record.
  Tensor gradient_norm;
  Tensor gradient;
  Tensor momentum;
  Tensor direction;  // In the weights' dtype.
  int64_t first_draw = 0;

  auto operands() { return std::tie(direction, controls, gradient_norm, gradient, momentum); }
};

// Drives the singular values of each matrix in a stack towards one, in place:
//   x /= its Frobenius norm, or kMinNorm if that is larger
//   kIterations times:  x = kLinear * x + (kCubic * a + kQuintic * a a) x,  where a = x transpose(x)
// x, a and the bracket are rounded to x's dtype.
struct Orthogonalise {
  static constexpr std::string_view kName = "orthogonalise";
  static constexpr int kIterations = 5;
  static constexpr float kLinear = 3.4445F;
  static constexpr float kCubic = -4.775F;
  static constexpr float kQuintic = 2.0315F;
  static constexpr float kMinNorm = 1e-7F;
  Tensor x;
  int64_t matrices = 1;

  int64_t rows() const { return x.rows / matrices; }

  auto operands() { return std::tie(x); }
};

// master = master * (1 - learning_rate * weight_decay) - learning_rate * scale * direction
struct MuonUpdate {
  static constexpr std::string_view kName = "muon_update";
  Tensor controls;
  Tensor gradient_norm;
  Tensor direction;
  Tensor master;
  Tensor weight;  // Optional, as in AdamW.
  float scale;
  bool decays;
  int64_t first_draw = 0;

  auto operands() { return std::tie(direction, controls, gradient_norm, master, weight); }
};

}  // namespace tonic
