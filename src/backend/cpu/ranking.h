#pragma once

#include <algorithm>
#include <span>

#include "ops/tensor.h"

namespace tonic::cpu::scalar {

// Calls visit(values) with one row of a bf16 or f32 tensor, as a span of its own type.
template <class Visit>
void visit_row(const Tensor& tensor, int64_t row, const Visit& visit) {
  const auto visit_as = [&]<class T>(const T* all) {
    visit(std::span(all + row * tensor.cols, tensor.cols));
  };
  tensor.dtype == DType::bf16 ? visit_as(tensor.data<Bf16>()) : visit_as(tensor.data<float>());
}

// Fills `top` with the indices of the largest values, best first and the lowest among equals. They are
// distinct whatever the values hold. Few get past the comparison with the last, so insertion is quick.
template <class T>
void rank(std::span<const T> values, std::span<int32_t> top) {
  const auto beats = [&](int32_t a, int32_t b) {
    return static_cast<float>(values[a]) > static_cast<float>(values[b]);
  };
  for (int32_t index = 0; index < std::ssize(values); ++index) {
    if (index >= std::ssize(top) && !beats(index, top.back())) continue;
    int64_t place = std::min<int64_t>(index, std::ssize(top) - 1);
    for (; place > 0 && beats(index, top[place - 1]); --place) top[place] = top[place - 1];
    top[place] = index;
  }
}

}  // namespace tonic::cpu::scalar
