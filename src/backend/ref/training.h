#pragma once

#include <array>
#include <optional>

#include "backend/ref/definitions.h"
#include "ops/stochastic_rounding.h"

namespace tonic::ref {

// Turns the gradient of a norm's output into that of its input, in place.
inline void unnormalise(Values gradient, ConstValues x, ConstValues gain, Values d_gain, double eps) {
  const double factor = inverse_rms(x, eps);
  for (size_t i = 0; i < x.size(); ++i) {
    d_gain[i] += gradient[i] * x[i] * factor;
    gradient[i] *= gain[i] * factor;
  }
  add_scaled(gradient, x, -dot(gradient, x) * factor * factor / x.size());
}

// Leaves an optimizer's gradient zero, and returns it clipped unless the step is to be skipped.
std::optional<Matrix> take_gradient(const auto& op, const AdamControls& controls) {
  const double norm = Matrix(op.gradient_norm)[0][0];
  Matrix gradient(op.gradient);
  Matrix(op.gradient.rows, op.gradient.cols).store(op.gradient);
  if (!std::isfinite(norm)) return std::nullopt;
  for (double& value : gradient.all()) value *= std::min(1.0, controls.max_gradient_norm / (norm + 1e-6));
  return gradient;
}

void store_state(const auto& op, Matrix values, const Tensor& target, StochasticRounding::Part part) {
  const Random draws(op.controls.template data<AdamControls>()->rounding_seed);
  for (int64_t i = 0; target.dtype == DType::bf16 && i < target.count(); ++i)
    values.all()[i] = StochasticRounding(draws, op.first_draw + i)(static_cast<float>(values.all()[i]), part);
  values.store(target);
}

void descend(const auto& op, const AdamControls& controls, ConstValues step) {
  const double rate = controls.learning_rate;
  Matrix master(op.master);
  if (op.decays) add_scaled(master.all(), master.all(), -rate * controls.weight_decay);
  add_scaled(master.all(), step, -rate);
  store_state(op, master, op.master, StochasticRounding::master);
  master.store(op.weight);
}

// x transpose(x) y
inline Matrix through_gram(const Matrix& x, const Matrix& y, int64_t rows, int64_t cols) {
  Matrix product(rows, cols);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < rows; ++j) add_scaled(product[i], y[j], dot(x[i], x[j]));
  }
  return product;
}

inline void run(const GatherGrad& op) {
  const Matrix d_out(op.d_out);
  Matrix d_table(op.d_table);
  for (int64_t t = 0; t < op.d_out.rows; ++t) {
    if (const int32_t row = op.indices.data<int32_t>()[t]; row != op.frozen_row)
      add_scaled(d_table[row], d_out[t]);
  }
  d_table.store(op.d_table);
}

inline void run(const BiasGrad& op) {
  const Matrix d_out(op.d_out);
  Matrix d_bias(op.d_bias);
  for (int64_t t = 0; t < op.d_out.rows; ++t) {
    add_scaled(d_bias.all().subspan(expert_of(op.offsets, t) * op.d_out.cols, op.d_out.cols), d_out[t]);
  }
  d_bias.store(op.d_bias);
}

inline void run(const NormGrad& op) {
  const Matrix gain = gain_of(op);
  Matrix x(op.x);
  Matrix gradient(op.d_out);
  Matrix d_gain = op.d_gain ? Matrix(op.d_gain) : Matrix(1, op.x.cols);
  for (int64_t t = 0; t < op.x.rows; ++t) {
    if (op.centered) subtract_mean(x[t]);
    unnormalise(gradient[t], x[t], gain[0], d_gain[0], op.eps);
    if (op.centered) subtract_mean(gradient[t]);
  }
  if (op.addend) add_scaled(gradient.all(), Matrix(op.addend).all());
  gradient.store(op.d_x);
  d_gain.store(op.d_gain);
  if (op.d_bias) run(BiasGrad{op.d_out, op.d_bias});
}

inline void run(const LinearInputGrad& op) {
  const Matrix d_out(op.d_out);
  const Matrix weight(op.weight);
  Matrix d_x = op.addend ? Matrix(op.addend) : Matrix(op.d_x.rows, op.d_x.cols);
  for (int64_t t = 0; t < op.d_out.rows; ++t) {
    const int64_t first = expert_of(op.offsets, t) * op.d_out.cols;
    for (int64_t n = 0; n < op.d_out.cols; ++n) add_scaled(d_x[t], weight[first + n], d_out[t][n]);
  }
  d_x.store(op.d_x);
}

inline void run(const LinearWeightGrad& op) {
  const Matrix d_out(op.d_out);
  const Matrix x(op.x);
  Matrix d_weight = op.overwrites ? Matrix(op.d_weight.rows, op.d_weight.cols) : Matrix(op.d_weight);
  for (int64_t t = 0; t < op.d_out.rows; ++t) {
    const int64_t first = expert_of(op.offsets, t) * op.d_out.cols;
    for (int64_t n = 0; n < op.d_out.cols; ++n) add_scaled(d_weight[first + n], x[t], d_out[t][n]);
  }
  d_weight.store(op.d_weight);
}

inline void run(const QkvPrepareGrad& op) {
  Matrix gradient(op.d_out);
  apply_positions(op, gradient, -1);
  const Matrix unclipped = normalised_qkv(op);
  for (int64_t i = 0; i < op.qkv.count(); ++i) {
    if (std::abs(unclipped.all()[i]) > op.clip) gradient.all()[i] = 0;
  }
  const Matrix qkv(op.qkv);
  for_each_qkv_norm(op, [&](int part, int64_t begin, int64_t width, const Matrix& gains) {
    const Tensor d_gain = std::array{op.d_q_gain, op.d_k_gain, Tensor{}}[part];
    const int64_t span = std::ssize(gains[0]);
    Matrix d_gains = d_gain ? Matrix(d_gain) : Matrix(1, span);
    for (int64_t t = 0; t < op.d_out.rows; ++t) {
      for (int64_t first = begin; first < begin + width; first += span)
        unnormalise(gradient[t].subspan(first, span), qkv[t].subspan(first, span), gains[0], d_gains[0],
                    op.eps);
    }
    d_gains.store(d_gain);
  });
  gradient.store(op.d_qkv);
}

inline void run(const AttentionGrad& op) {
  const Heads& heads = op.heads;
  const Matrix d_out(op.d_out);
  const Matrix qkv(op.qkv);
  const Matrix out(op.out);
  const Matrix log_sums(op.log_sums);
  Matrix d_qkv(op.qkv.rows, op.qkv.cols);

  for_each_query(op, [&](const Tile&, int64_t row, int64_t position) {
    for (int head = 0; head < heads.query; ++head) {
      const int64_t key_column = heads.q_width() + head / heads.group() * heads.dim;
      const auto key_in = [&](auto fused_row) { return fused_row.subspan(key_column, heads.dim); };
      const auto value_in = [&](auto fused_row) {
        return fused_row.subspan(key_column + heads.kv_width(), heads.dim);
      };
      const ConstValues query = query_of(qkv[row], heads, head);
      const ConstValues d_mixed = query_of(d_out[row], heads, head);
      const double mean_d_weight = dot(d_mixed, query_of(out[row], heads, head));

      for (int64_t other = row - position + first_key(position, op.window); other <= row; ++other) {
        const double weight = std::exp(op.scale * dot(query, key_in(qkv[other])) - log_sums[row][head]);
        const double d_score = op.scale * weight * (dot(d_mixed, value_in(qkv[other])) - mean_d_weight);
        add_scaled(query_of(d_qkv[row], heads, head), key_in(qkv[other]), d_score);
        add_scaled(key_in(d_qkv[other]), query, d_score);
        add_scaled(value_in(d_qkv[other]), d_mixed, weight);
      }
    }
  });
  d_qkv.store(op.d_qkv);
}

inline void run(const SinkGrad& op) {
  const Matrix d_out(op.d_out);
  const Matrix out(op.out);
  const Matrix log_sums(op.log_sums);
  const Matrix sinks(op.sinks);
  const int64_t dim = op.out.cols / op.sinks.cols;
  Matrix d_sinks(op.d_sinks);
  for (int64_t t = 0; t < op.out.rows; ++t) {
    for (int64_t head = 0; head < op.sinks.cols; ++head) {
      d_sinks[0][head] -= std::exp(sinks[0][head] - log_sums[t][head]) *
                          dot(d_out[t].subspan(head * dim, dim), out[t].subspan(head * dim));
    }
  }
  d_sinks.store(op.d_sinks);
}

inline void run(const Divergence& op) {
  Matrix logits(op.logits);
  const Matrix teacher_logits(op.teacher_logits);
  const Matrix log_sums(op.log_sums);
  const Matrix teacher_log_sums(op.teacher_log_sums);
  Matrix scores(op.logits.rows, 1);
  const double beta = op.beta;
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    const bool counts = op.targets.data<int32_t>()[t] >= 0;
    std::vector<double> p(op.logits.cols);
    std::vector<double> d_p(op.logits.cols);
    for (int64_t token = 0; counts && token < op.logits.cols; ++token) {
      p[token] = std::exp(logits[t][token] / op.temperature - log_sums[t][0]);
      const double q = std::exp(teacher_logits[t][token] / op.temperature - teacher_log_sums[t][0]);
      const double m = beta * q + (1 - beta) * p[token];
      const double teachers = beta == 0 ? 1 : beta;  // The weights of KL(q || m) and of KL(p || m).
      const double students = beta == 1 ? 1 : 1 - beta;
      scores[t][0] -= teachers * q * std::log(q / m) + students * p[token] * std::log(p[token] / m);
      d_p[token] = beta == 0 ? -q / p[token] : students * std::log(p[token] / m);
    }
    if (!op.gradient_scale) continue;
    const double mean = dot(p, d_p);
    const double scale = logit_gradient_scale(op, t);
    for (int64_t token = 0; token < op.logits.cols; ++token)
      logits[t][token] = scale * p[token] * (d_p[token] - mean);
  }
  logits.store(op.logits);
  scores.store(op.scores);
}

inline void run(const GeluGrad& op) {
  const Matrix inputs(op.x);
  Matrix gradient(op.d_out);
  for (int64_t i = 0; i < op.x.count(); ++i) {
    const double x = inputs.all()[i];
    const double open = sigmoid(x * (Gelu::kLinear + Gelu::kCubic * x * x));
    gradient.all()[i] *= open * (1 + x * (1 - open) * (Gelu::kLinear + 3 * Gelu::kCubic * x * x));
  }
  gradient.store(op.d_x);
}

inline void run(const GluGrad& op) {
  const Matrix d_out(op.d_out);
  const Matrix gate_up(op.gate_up);
  const Matrix ups(op.up);
  Matrix d_gate_up(op.d_gate_up.rows, op.d_gate_up.cols);
  Matrix d_ups(op.d_up.rows, op.d_up.cols);
  for (int64_t t = 0; t < op.d_out.rows; ++t) {
    for (int64_t i = 0; i < op.d_out.cols; ++i) {
      const auto [slope, limit, shift, cubic] = op.shape;
      const double raw_up = ups_of(gate_up, ups, t)[i];
      const double gate = std::min<double>(gate_up[t][i], limit);
      const double up = std::clamp<double>(raw_up, -limit, limit);
      const double open = sigmoid(gate * (slope + cubic * gate * gate));
      if (gate == gate_up[t][i])
        d_gate_up[t][i] =
            d_out[t][i] * (up + shift) * open * (1 + gate * (slope + 3.0 * cubic * gate * gate) * (1 - open));
      if (up == raw_up) ups_of(d_gate_up, d_ups, t)[i] = d_out[t][i] * gate * open;
    }
  }
  d_gate_up.store(op.d_gate_up);
  d_ups.store(op.d_up);
}

inline void run(const ScaleGrad& op) {
  const Matrix d_out(op.d_out);
  const Matrix x(op.x);
  const Matrix gates(op.gates);
  Matrix d_factors(op.d_factors.rows, op.d_factors.cols);
  for (int64_t t = 0; t < op.x.rows; ++t) {
    for (int64_t i = 0; i < op.x.cols; ++i) {
      const int64_t at = i % op.d_factors.cols;
      d_factors[t][at] +=
          d_out[t][i] * x[t][i] * (op.gates ? sigmoid(gates[t][at]) * sigmoid(-gates[t][at]) : 1);
    }
  }
  d_factors.store(op.d_factors);
}

inline void run(const SoftCapGrad& op) {
  Matrix gradient(op.d_out);
  const Matrix x(op.x);
  for (int64_t i = 0; i < op.x.count(); ++i)
    gradient.all()[i] *= 1 - std::pow(std::tanh(x.all()[i] / op.cap), 2);
  gradient.store(op.d_x);
}

inline void run(const Convert& op) { Matrix(op.x).store(op.out); }

inline void run(const GradientNorm& op) {
  const Matrix x(op.x);
  Matrix norm(1, 1);
  norm[0][0] = std::sqrt(dot(x.all(), x.all()));
  norm.store(op.out);
}

inline void run(const AdamW& op) {
  const AdamControls& controls = *op.controls.data<AdamControls>();
  std::optional<Matrix> step = take_gradient(op, controls);
  if (!step) return;

  Matrix first(op.first);
  Matrix second(op.second);
  for (int64_t i = 0; i < op.master.count(); ++i) {
    const double g = step->all()[i];
    const double m = first.all()[i] = controls.beta1 * first.all()[i] + (1.0 - controls.beta1) * g;
    const double v = second.all()[i] = controls.beta2 * second.all()[i] + (1.0 - controls.beta2) * g * g;
    step->all()[i] =
        m / controls.first_correction / (std::sqrt(v / controls.second_correction) + controls.eps);
  }
  store_state(op, first, op.first, StochasticRounding::first);
  store_state(op, second, op.second, StochasticRounding::second);
  descend(op, controls, step->all());
}

inline void run(const MuonDirection& op) {
  const AdamControls& controls = *op.controls.data<AdamControls>();
  std::optional<Matrix> direction = take_gradient(op, controls);
  if (!direction) return Matrix(op.direction.rows, op.direction.cols).store(op.direction);

  const Values x = direction->all();
  Matrix momentum(op.momentum);
  for (size_t i = 0; i < x.size(); ++i) {
    momentum.all()[i] = std::lerp(x[i], momentum.all()[i], controls.beta1);
    x[i] = std::lerp(x[i], momentum.all()[i], controls.beta1);
  }
  store_state(op, momentum, op.momentum, StochasticRounding::first);
  direction->store(op.direction);
}

inline void run(const Orthogonalise& op) {
  for (int64_t first = 0; first < op.x.rows; first += op.rows()) {
    const Tensor stored = op.x.slice(first, op.rows());
    Matrix matrix(stored);
    const Values x = matrix.all();
    const auto scale = [&](double factor) { add_scaled(x, x, factor - 1); };
    scale(1 / std::max<double>(std::sqrt(dot(x, x)), Orthogonalise::kMinNorm));
    for (int i = 0; i < Orthogonalise::kIterations; ++i) {
      const Matrix cubic = through_gram(matrix, matrix, stored.rows, stored.cols);
      const Matrix quintic = through_gram(matrix, cubic, stored.rows, stored.cols);
      scale(Orthogonalise::kLinear);
      add_scaled(x, cubic.all(), Orthogonalise::kCubic);
      add_scaled(x, quintic.all(), Orthogonalise::kQuintic);
    }
    matrix.store(stored);
  }
}

inline void run(const MuonUpdate& op) {
  if (!std::isfinite(Matrix(op.gradient_norm)[0][0])) return;
  Matrix step(op.direction);
  for (double& value : step.all()) value *= op.scale;
  descend(op, *op.controls.data<AdamControls>(), step.all());
}

}  // namespace tonic::ref
