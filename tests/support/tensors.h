#pragma once

#include <span>
#include <vector>

#include "check/values.h"

namespace tonic {

inline void set_values(Backend& backend, const Tensor& tensor, std::span<const double> values) {
  std::vector<std::byte> stored(tensor.bytes());
  convert(values.data(), DType::f64, stored.data(), tensor.dtype, tensor.count());
  backend.upload(tensor, stored.data());
}

}  // namespace tonic
