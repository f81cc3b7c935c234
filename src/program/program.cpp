#include "program/program.h"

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
  check(op);
  ops_.push_back(std::move(op));
}

}  // namespace tonic
