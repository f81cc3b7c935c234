#pragma once

#include "backend/ref/definitions.h"

namespace tonic::ref {

inline std::span<int32_t> integers(const Tensor& tensor) {
  return {tensor.data<int32_t>(), static_cast<size_t>(tensor.count())};
}
inline std::span<int32_t> integers(const Tensor& tensor, int64_t row) {
  return integers(tensor.slice(row, 1));
}

// The softmax over all experts, or over just the chosen ones.
inline std::vector<double> probabilities(ConstValues logits, std::span<const int32_t> chosen,
                                         bool renormalise) {
  std::vector<double> values(logits.begin(), logits.end());
  if (renormalise) {
    std::ranges::fill(values, -kNoLimit);
    for (const int32_t expert : chosen) values[expert] = logits[expert];
  }
  const double log_sum = log_sum_exp(values);
  for (double& value : values) value = std::exp(value - log_sum);
  return values;
}

inline void run(const Route& op) {
  const Matrix logits(op.logits);
  Matrix weights(op.weights.rows, op.weights.cols);
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    const std::span chosen = integers(op.experts, t);
    std::copy_n(ranking(logits[t]).begin(), chosen.size(), chosen.begin());
    const std::vector<double> softmax = probabilities(logits[t], chosen, op.renormalise);
    for (size_t j = 0; j < chosen.size(); ++j) weights[t][j] = softmax[chosen[j]];
  }
  weights.store(op.weights);
}

inline void run(const SortRoutes& op) {
  int32_t next = 0;
  for (int32_t expert = 0; expert < op.offsets.rows; ++expert) {
    integers(op.offsets)[expert] = next;
    for (int64_t route = 0; route < op.experts.count(); ++route) {
      if (integers(op.experts)[route] == expert) integers(op.places)[route] = next++;
    }
  }
}

inline void run(const Dispatch& op) {
  for (int64_t t = 0; t < op.x.rows; ++t) {
    for (const int32_t place : integers(op.places, t)) {
      std::copy_n(op.x.slice(t, 1).data(), op.x.row_bytes(), op.out.slice(place, 1).data());
    }
  }
}

inline void run(const Combine& op) {
  const Matrix routes(op.routes);
  const Matrix weights(op.weights);
  Matrix out(op.out.rows, op.out.cols);
  for (int64_t t = 0; t < op.out.rows; ++t) {
    for (int64_t j = 0; j < op.places.cols; ++j) {
      add_scaled(out[t], routes[integers(op.places, t)[j]], op.weights ? weights[t][j] : 1);
    }
  }
  out.store(op.out);
}

inline void run(const CombineGrad& op) {
  const Matrix d_out(op.d_out);
  const Matrix routes(op.routes);
  const Matrix weights(op.weights);
  Matrix d_routes(op.routes.rows, op.routes.cols);
  Matrix d_weights(op.weights.rows, op.weights.cols);
  for (int64_t t = 0; t < op.d_out.rows; ++t) {
    for (int64_t j = 0; j < op.places.cols; ++j) {
      const int32_t place = integers(op.places, t)[j];
      add_scaled(d_routes[place], d_out[t], weights[t][j]);
      d_weights[t][j] = dot(d_out[t], routes[place]);
    }
  }
  d_routes.store(op.d_routes);
  d_weights.store(op.d_weights);
}

inline void run(const RouteGrad& op) {
  const Matrix logits(op.logits);
  const Matrix d_weights(op.d_weights);
  Matrix gradient(op.logits.rows, op.logits.cols);
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    const std::span chosen = integers(op.experts, t);
    for (size_t j = 0; j < chosen.size(); ++j) gradient[t][chosen[j]] = d_weights[t][j];
    through_softmax(gradient[t], probabilities(logits[t], chosen, op.renormalise));
  }
  gradient.store(op.d_logits);
}

inline void run(const CountRoutes& op) {
  Matrix counts = op.earlier ? Matrix(op.earlier) : Matrix(1, op.counts.cols);
  for (int64_t t = 0; t < op.experts.rows; ++t) {
    if (integers(op.targets)[t] < 0) continue;
    for (const int32_t expert : integers(op.experts, t)) ++counts[0][expert];
  }
  counts.store(op.counts);
}

inline void run(const BalanceGrad& op) {
  const Matrix logits(op.logits);
  const Matrix counts(op.counts);
  const double total = std::reduce(counts[0].begin(), counts[0].end());
  Matrix gradient(op.logits.rows, op.logits.cols);
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    if (integers(op.targets)[t] < 0) continue;
    add_scaled(gradient[t], counts[0], op.weight * Matrix(op.scale)[0][0] / total);
    through_softmax(gradient[t], probabilities(logits[t], {}, false));
  }
  gradient.store(op.d_logits);
}

}  // namespace tonic::ref
