#pragma once

#include "backend/ref/definitions.h"
#include "core/error.h"
#include "ops/gumbel.h"

namespace tonic::ref {

inline Matrix decoded(const EncodedTensor& tensor, int64_t cols) {
  if (tensor.encoding.is_plain()) return Matrix(tensor);
  Matrix values(tensor.rows, cols);
  std::vector<float> widened(cols);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    tensor.encoding.decode(tensor.data() + row * tensor.row_bytes(),
                           tensor.scales.data() + row * tensor.scales.row_bytes(), cols, widened.data());
    std::ranges::copy(widened, values[row].begin());
  }
  return values;
}

inline int32_t draw(ConstValues logits, const SamplingControls& controls) {
  std::vector<int32_t> tokens = ranking(logits);
  if (controls.temperature == 0) return tokens[0];

  const auto tempered = [&, best = tokens[0]](int32_t token) {
    return (logits[token] - logits[best]) / controls.temperature;
  };
  const auto keep_down_to = [&](int32_t last) {
    std::erase_if(tokens, [&](int32_t token) { return logits[token] < logits[last]; });
  };
  if (controls.top_k > 0 && controls.top_k < std::ssize(tokens)) keep_down_to(tokens[controls.top_k - 1]);
  if (controls.top_p < 1) {
    std::vector<double> mass(tokens.size());
    std::transform_inclusive_scan(tokens.begin(), tokens.end(), mass.begin(), std::plus{},
                                  [&](int32_t token) { return std::exp(tempered(token)); });
    keep_down_to(tokens[std::ranges::lower_bound(mass, controls.top_p * mass.back()) - mass.begin()]);
  }
  const GumbelNoise noise(controls);
  return std::ranges::max(tokens, {}, [&](int32_t token) { return tempered(token) + noise(token); });
}

// The cache as one row for each slot: its keys, then its values.
inline Tensor slots_of(const Tensor& cache, const Heads& heads) {
  return cache ? cache.view(0, cache.rows * kPageTokens, 2 * heads.kv_width()) : Tensor{};
}

inline void run(const Gather& op) {
  for (int64_t t = 0; t < op.out.rows; ++t) {
    const int64_t row = op.indices ? op.indices.data<int32_t>()[t] : t;
    const std::byte* codes = op.table.data() + row * op.table.row_bytes();
    if (!op.table.scales) {
      std::copy_n(codes, op.out.row_bytes(), op.out.slice(t, 1).data());
      continue;
    }
    std::vector<float> values(op.out.cols);
    op.table.encoding.decode(codes, op.table.scales.data() + row * op.table.scales.row_bytes(), op.out.cols,
                             values.data());
    convert(values.data(), DType::f32, op.out.slice(t, 1).data(), op.out.dtype, op.out.cols);
  }
}

inline void run(const Add& op) {
  Matrix sum(op.a);
  add_scaled(sum.all(), Matrix(op.b).all());
  sum.store(op.out);
}

inline void run(const Scale& op) {
  Matrix x(op.x);
  const Matrix weights(op.weights);
  const Matrix gates(op.gates);
  for (int64_t t = 0; t < op.x.rows; ++t) {
    for (int64_t i = 0; i < op.x.cols; ++i) {
      x[t][i] *= op.factor * (op.weights ? weights[expert_of(op.offsets, t)][0] : 1) *
                 (op.gates ? sigmoid(gates[t][i % op.gates.cols]) : 1);
    }
  }
  x.store(op.out);
}

inline void run(const GatherColumns& op) {
  const Matrix x(op.x);
  Matrix out(op.out.rows, op.out.cols);
  for (int64_t t = 0; t < op.out.rows; ++t) {
    for (int64_t i = 0; i < op.out.cols; ++i) {
      const int32_t source = op.columns.data<int32_t>()[i];
      out[t][i] = source < 0 ? -kNoLimit : x[t][source];
    }
  }
  out.store(op.out);
}

inline void run(const Splice& op) {
  Matrix out(op.out.rows, op.out.cols);
  for (const auto& [tensor, of] : {std::pair(op.a, op.of_a), {op.b, op.of_b}}) {
    const Matrix x(tensor);
    for (int64_t t = 0; t < tensor.rows; ++t) {
      for (int64_t run = 0; run < of.runs; ++run)
        add_scaled(out[t].subspan(of.to + run * of.to_stride, of.width),
                   x[t].subspan(of.from + run * of.from_stride));
    }
  }
  out.store(op.out);
}

inline void run(const Collective& /*op*/) { fail("a collective is its communicator's to prepare"); }

inline void run(const Clear& op) { std::fill_n(op.x.data(), op.x.bytes(), std::byte{}); }

inline void run(const Norm& op) {
  Matrix x(op.x);
  const Matrix gain = gain_of(op);
  const Matrix bias(op.bias);
  for (int64_t t = 0; t < op.x.rows; ++t) {
    if (op.centered) subtract_mean(x[t]);
    normalise(x[t], gain[0], op.eps);
    if (op.bias) add_scaled(x[t], bias[0]);
  }
  x.store(op.out);
}

inline void run(const Quantize& op) {
  std::vector<float> row(op.x.cols);
  for (int64_t t = 0; t < op.x.rows; ++t) {
    convert(op.x.slice(t, 1).data(), op.x.dtype, row.data(), DType::f32, op.x.cols);
    kFp8ByRow.encode(row.data(), op.x.cols, op.out.slice(t, 1).data(), op.scales.slice(t, 1).data());
  }
}

inline void run(const Linear& op) {
  const Matrix x = decoded(op.x, op.x.cols);
  const Matrix weight = decoded(op.weight, op.x.cols);
  const Matrix bias(op.bias);
  Matrix out(op.out.rows, op.out.cols);
  for (int64_t t = 0; t < op.out.rows; ++t) {
    for (int64_t n = 0; n < op.out.cols; ++n) {
      const int64_t row = expert_of(op.offsets, t) * op.out.cols + n;
      out[t][n] = dot(x[t], weight[row]);
      if (op.bias) out[t][n] += bias[row][0];
    }
  }
  out.store(op.out);
}

inline void run(const QkvPrepare& op) {
  const Heads& heads = op.heads;
  Matrix qkv = normalised_qkv(op);
  for (double& value : qkv.all()) value = std::clamp<double>(value, -op.clip, op.clip);
  apply_positions(op, qkv, 1);
  const auto store = [](ConstValues values, const Tensor& row) {
    convert(values.data(), DType::f64, row.data(), row.dtype, row.cols);
  };
  for (int64_t t = 0; t < op.qkv.rows; ++t) {
    store(qkv[t], op.out.slice(t, 1));
    if (const int32_t slot = op.cache ? op.slots.data<int32_t>()[t] : -1; slot >= 0) {
      store(qkv[t].subspan(heads.q_width()), slots_of(op.cache, heads).slice(slot, 1));
    }
  }
}

inline void run(const Attention& op) {
  const Heads& heads = op.heads;
  const Matrix qkv(op.qkv);
  const Matrix slots(slots_of(op.cache, heads));
  const Matrix sinks(op.sinks);
  Matrix out(op.out);
  Matrix log_sums(op.out.rows, heads.query);

  for_each_query(op, [&](const Tile& tile, int64_t row, int64_t position) {
    const auto keys_and_values = [&](int64_t key) {
      if (!op.cache) return qkv[row - position + key].subspan(heads.q_width());
      const int64_t page = op.page_table.data<int32_t>()[tile.first_page + key / kPageTokens];
      return slots[page * kPageTokens + key % kPageTokens];
    };
    std::vector<double> scores(position + 2, -kNoLimit);  // The last is the sink's.
    for (int head = 0; head < heads.query; ++head) {
      const int64_t column = head / heads.group() * heads.dim;
      if (op.sinks) scores.back() = sinks[0][head];
      for (int64_t key = first_key(position, op.window); key <= position; ++key) {
        scores[key] = op.scale * dot(query_of(qkv[row], heads, head), keys_and_values(key).subspan(column));
      }
      const double log_sum = log_sums[row][head] = log_sum_exp(scores);
      const Values mixed = query_of(out[row], heads, head);
      std::ranges::fill(mixed, 0);
      for (int64_t key = first_key(position, op.window); key <= position; ++key) {
        add_scaled(mixed, keys_and_values(key).subspan(heads.kv_width() + column),
                   std::exp(scores[key] - log_sum));
      }
    }
  });
  out.store(op.out);
  log_sums.store(op.log_sums);
}

inline void run(const Glu& op) {
  const Matrix gate_up(op.gate_up);
  const Matrix ups(op.up);
  Matrix out(op.out.rows, op.out.cols);
  for (int64_t t = 0; t < op.out.rows; ++t) {
    for (int64_t i = 0; i < op.out.cols; ++i) {
      const double gate = std::min<double>(gate_up[t][i], op.shape.limit);
      const double up = std::clamp<double>(ups_of(gate_up, ups, t)[i], -op.shape.limit, op.shape.limit);
      out[t][i] =
          gate * sigmoid(gate * (op.shape.slope + op.shape.cubic * gate * gate)) * (up + op.shape.shift);
    }
  }
  out.store(op.out);
}

inline void run(const Gelu& op) {
  Matrix values(op.x);
  for (double& x : values.all()) x *= sigmoid(x * (Gelu::kLinear + Gelu::kCubic * x * x));
  values.store(op.out);
}

inline void run(const SoftCap& op) {
  Matrix values(op.x);
  for (double& x : values.all()) x = op.cap * std::tanh(x / op.cap);
  values.store(op.out);
}

inline void run(const CrossEntropy& op) {
  Matrix logits(op.logits);
  Matrix logprobs(op.logits.rows, 1);
  Matrix log_sums(op.logits.rows, 1);
  for (double& logit : logits.all()) logit /= op.temperature;
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    const int32_t target = op.targets.data<int32_t>()[t];
    const double log_sum = log_sums[t][0] = log_sum_exp(logits[t]);
    logprobs[t][0] = target < 0 ? 0 : logits[t][target] - log_sum;
    if (!op.gradient_scale) continue;
    const double scale = target < 0 ? 0 : logit_gradient_scale(op, t);
    for (int64_t token = 0; token < op.logits.cols; ++token) {
      const double probability = std::exp(logits[t][token] - log_sum);
      logits[t][token] = (probability * (1 + 2 * op.z_loss * log_sum) - (token == target ? 1 : 0)) * scale;
    }
  }
  if (op.gradient_scale) logits.store(op.logits);
  logprobs.store(op.logprobs);
  log_sums.store(op.log_sums);
}

inline void run(const AdjustLogits& op) {
  Matrix logits(op.logits);
  for (int64_t row = 0; row < op.logits.rows; ++row) {
    const LogitControls& controls = op.controls.data<LogitControls>()[row];
    for (const LogitEdit& edit :
         std::span(op.edits.data<LogitEdit>() + controls.first_edit, controls.edits)) {
      double& logit = logits[row][edit.token];
      logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.offset;
    }
    for (int64_t token = 0; controls.mask >= 0 && token < op.logits.cols; ++token) {
      const uint32_t word = op.masks.slice(controls.mask, 1).data<uint32_t>()[token / 32];
      if ((word >> token % 32 & 1) == 0) logits[row][token] = -kNoLimit;
    }
    const double floor = std::ranges::max(logits[row]) - controls.max_gap;
    std::ranges::replace_if(
        logits[row], [&](double logit) { return logit < floor; }, -kNoLimit);
  }
  logits.store(op.out);
}

inline void run(const Sample& op) {
  const Matrix logits(op.logits);
  for (int64_t row = 0; row < op.logits.rows; ++row) {
    const SamplingControls& controls = op.controls.data<SamplingControls>()[row];
    op.tokens.data<int32_t>()[row] =
        controls.forced_token >= 0 ? controls.forced_token : draw(logits[row], controls);
  }
}

inline void run(const TopTokens& op) {
  const Matrix logits(op.logits);
  const Matrix log_sums(op.log_sums);
  Matrix logprobs(op.logprobs);
  for (int64_t row = 0; row < op.logits.rows; ++row) {
    const int64_t wanted =
        std::min<int64_t>(op.controls.data<SamplingControls>()[row].top_tokens, op.logits.cols);
    if (wanted == 0) continue;
    const std::vector<int32_t> tokens = ranking(logits[row]);
    std::copy_n(tokens.begin(), wanted, op.tokens.slice(row, 1).data<int32_t>());
    for (int64_t rank = 0; rank < wanted; ++rank)
      logprobs[row][rank] = logits[row][tokens[rank]] - log_sums[row][0];
  }
  logprobs.store(op.logprobs);
}

}  // namespace tonic::ref
