#pragma once

// Tensors as doubles on the host.

#include <cmath>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace tonic {

inline std::vector<double> values_of(Backend& backend, const Tensor& tensor) {
  std::vector<std::byte> stored(tensor.bytes());
  backend.download(tensor, stored.data());
  std::vector<double> values(tensor.count());
  convert(stored.data(), tensor.dtype, values.data(), DType::f64, tensor.count());
  return values;
}

inline double length_of(std::span<const double> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

inline double distance(std::span<const double> a, std::span<const double> b) {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(squares);
}

}  // namespace tonic
