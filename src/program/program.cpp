#include "program/program.h"

#include <functional>

namespace tonic {

Tensor Program::temporary(DType dtype, int64_t rows, int64_t cols) {
  Tensor tensor = Tensor::unplaced(dtype, rows, cols);
  writers_[tensor.storage] = ops_.size();
  return tensor;
}

std::optional<size_t> Program::writer_of(const Tensor& tensor) const {
  const auto found = writers_.find(tensor.storage);
  return found == writers_.end() ? std::nullopt : std::optional(found->second);
}

void Program::append(Op op) {
  if (fuses_projections_) op = as_projection(std::move(op));
  check(op);
  ops_.push_back(std::move(op));
}

Op Program::as_projection(Op op) {
  // Moves the last op to `part`, if it is of that type and output_of() it is `input`.
  const auto take_last = [&]<class Part>(Part& part, const Tensor& input, auto output_of) {
    const Part* last = ops_.empty() ? nullptr : std::get_if<Part>(&ops_.back());
    if (last == nullptr || std::invoke(output_of, *last).storage != input.storage) return false;
    part = *last;
    ops_.pop_back();
    return true;
  };
  Projection fused;
  if (const auto* linear = std::get_if<Linear>(&op); linear != nullptr && !linear->offsets) {
    fused.linear = *linear;
    const bool quantizes = take_last(fused.quantize, linear->x, &Quantize::out);
    take_last(fused.norm, quantizes ? fused.quantize.x : linear->x, &Norm::out);
    return fused;
  }
  const auto* rotation = std::get_if<QkvPrepare>(&op);
  if (rotation == nullptr || !take_last(fused, rotation->qkv, [](auto& last) { return last.linear.out; }))
    return op;
  fused.rotation = *rotation;
  return fused;
}

}  // namespace tonic
