#pragma once

#include "backend/ref/definitions.h"

namespace tonic::ref {

// Calls visit(row, head, keys) for each query of each head, with the rows of the keys that it sees.
void for_each_query_head(const Attend& op, const auto& visit) {
  const auto start = [&](int64_t sequence, int64_t rows) -> int64_t {
    return op.starts ? op.starts.data<int32_t>()[sequence] : rows / op.sequences * sequence;
  };
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence) {
    const int64_t query_end = start(sequence + 1, op.queries());
    const int64_t key_end = start(sequence + 1, op.keys());
    for (int64_t row = start(sequence, op.queries()); row < query_end; ++row) {
      std::vector<int64_t> keys;
      for (int64_t key = start(sequence, op.keys()); key < key_end; ++key) {
        const int64_t age = (key_end - key) - (query_end - row);
        const bool hidden = (op.causal && age < 0) || (op.window > 0 && std::abs(age) >= op.window) ||
                            (op.key_mask && op.key_mask.data<uint8_t>()[key] == 0);
        if (!hidden) keys.push_back(key);
      }
      for (int head = 0; head < op.heads.query; ++head) visit(row, head, keys);
    }
  }
}

// The columns of k or v that a query head reads.
template <class Row>
Row key_of(Row row, const Heads& heads, int head) {
  return query_of(row, heads, head / heads.group());
}

// An operand's heads, as a matrix of tokens.
inline Matrix dense_heads(const Tensor& operand, const HeadLayout& layout, int64_t rows, int64_t width,
                          int64_t dim) {
  Matrix given(operand);
  if (!layout) return given;
  Matrix heads(rows, width);
  for (int64_t t = 0; t < rows; ++t) {
    for (int64_t i = 0; i < width; ++i) heads[t][i] = given[0][layout.offset(t, i / dim) + i % dim];
  }
  return heads;
}

inline std::array<Matrix, 3> dense_qkv(const Attend& op) {
  const Heads& heads = op.heads;
  return {dense_heads(op.q, op.q_layout, op.queries(), heads.q_width(), heads.dim),
          dense_heads(op.k, op.k_layout, op.keys(), heads.kv_width(), heads.dim),
          dense_heads(op.v, op.v_layout, op.keys(), heads.kv_width(), heads.dim)};
}

inline void run(const Relayout& op) {
  const int64_t bytes = size_of(op.source.dtype);
  const int64_t count = std::reduce(op.extents.begin(), op.extents.end(), int64_t{1}, std::multiplies{});
  for (int64_t element = 0; element < count; ++element) {
    int64_t from = 0;
    int64_t to = 0;
    for (int64_t axis = 0, rest = element; axis < std::ssize(op.extents); rest /= op.extents[axis++]) {
      from += rest % op.extents[axis] * op.source_strides[axis];
      to += rest % op.extents[axis] * op.target_strides[axis];
    }
    std::copy_n(op.source.data() + from * bytes, bytes, op.target.data() + to * bytes);
  }
}

inline void run(const Softmax& op) {
  Matrix x(op.x);
  for (int64_t t = 0; t < op.x.rows; ++t) {
    const double log_sum = log_sum_exp(x[t]);
    for (double& value : x[t]) value = value == -kNoLimit ? 0 : std::exp(value - log_sum);
  }
  x.store(op.out);
}

inline void run(const SoftmaxGrad& op) {
  const Matrix out(op.out);
  Matrix gradient(op.d_out);
  for (int64_t t = 0; t < op.out.rows; ++t) through_softmax(gradient[t], out[t]);
  gradient.store(op.d_x);
}

inline void run(const Rope& op) {
  const Matrix cosines(op.cos);
  const Matrix sines(op.sin);
  const int64_t half = op.cos.cols;
  Matrix x = dense_heads(op.x, op.x_layout, op.out.rows, op.out.cols, 2 * half);
  for (int64_t t = 0; t < op.out.rows; ++t) {
    const int64_t position = op.positions ? op.positions.data<int32_t>()[t] : t % op.cos.rows;
    for (int64_t pair = 0; pair < op.out.cols / 2; ++pair) {
      const int64_t low = op.interleaved ? 2 * pair : pair + pair / half * half;
      const int64_t high = low + (op.interleaved ? 1 : half);
      const double cos = cosines[position][pair % half];
      const double sin = sines[position][pair % half] * (op.inverse ? -1 : 1);
      std::tie(x[t][low], x[t][high]) =
          std::pair(x[t][low] * cos - x[t][high] * sin, x[t][high] * cos + x[t][low] * sin);
    }
  }
  x.store(op.out);
}

inline void run(const Attend& op) {
  const auto [q, k, v] = dense_qkv(op);
  const Matrix sinks(op.sinks);
  Matrix out(op.out.rows, op.out.cols);
  Matrix log_sums(op.out.rows, op.heads.query);
  for_each_query_head(op, [&](int64_t row, int head, const std::vector<int64_t>& keys) {
    std::vector<double> scores;
    scores.reserve(keys.size() + 1);
    for (const int64_t key : keys) {
      scores.push_back(op.scale * dot(query_of(q[row], op.heads, head), key_of(k[key], op.heads, head)));
    }
    if (op.sinks) scores.push_back(sinks[0][head]);
    log_sums[row][head] = scores.empty() ? -kNoLimit : log_sum_exp(scores);
    for (size_t i = 0; i < keys.size(); ++i) {
      add_scaled(query_of(out[row], op.heads, head), key_of(v[keys[i]], op.heads, head),
                 std::exp(scores[i] - log_sums[row][head]));
    }
  });
  out.store(op.out);
  log_sums.store(op.log_sums);
}

inline void run(const AttendGrad& op) {
  const Attend& forward = op.forward;
  const Heads& heads = forward.heads;
  const auto [q, k, v] = dense_qkv(forward);
  const Matrix out(forward.out);
  const Matrix log_sums(forward.log_sums);
  const Matrix d_out(op.d_out);
  Matrix d_q(op.d_q.rows, op.d_q.cols);
  Matrix d_k(op.d_k.rows, op.d_k.cols);
  Matrix d_v = d_k;
  for_each_query_head(forward, [&](int64_t row, int head, const std::vector<int64_t>& keys) {
    const ConstValues query = query_of(q[row], heads, head);
    const ConstValues d_mixed = query_of(d_out[row], heads, head);
    const double mean_d_weight = dot(d_mixed, query_of(out[row], heads, head));
    for (const int64_t key : keys) {
      const double weight =
          std::exp(forward.scale * dot(query, key_of(k[key], heads, head)) - log_sums[row][head]);
      const double d_score =
          forward.scale * weight * (dot(d_mixed, key_of(v[key], heads, head)) - mean_d_weight);
      add_scaled(query_of(d_q[row], heads, head), key_of(k[key], heads, head), d_score);
      add_scaled(key_of(d_k[key], heads, head), query, d_score);
      add_scaled(key_of(d_v[key], heads, head), d_mixed, weight);
    }
  });
  d_q.store(op.d_q);
  d_k.store(op.d_k);
  d_v.store(op.d_v);
}

}  // namespace tonic::ref
