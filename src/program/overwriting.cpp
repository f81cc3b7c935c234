#include "program/overwriting.h"

#include <algorithm>

namespace tonic {
namespace {

// Where an op puts a weight's gradient, if anywhere, and whether it ignores what was there.
struct WeightGradient {
  Tensor tensor;
  bool overwritten = false;
};

WeightGradient weight_gradient_of(const Program& program, const Op& op) {
  WeightGradient gradient;
  if (const auto* product = std::get_if<LinearWeightGrad>(&op))
    gradient = {product->d_weight, product->overwrites};
  if (const auto* product = std::get_if<Fp8Gemm>(&op)) gradient = {product->out, !product->addend};
  return program.is_temporary(gradient.tensor) ? WeightGradient{} : gradient;
}

// The parts of each Storage that the ops so far have named.
class Touched {
 public:
  void add(const Op& op) {
    for_each_operand(op, [&](const Tensor& tensor) { parts_[tensor.storage.get()].push_back(tensor); });
  }

  bool overlaps(const Tensor& tensor) {
    return std::ranges::any_of(parts_[tensor.storage.get()], [&](const Tensor& part) {
      return part.offset < tensor.offset + tensor.bytes() && tensor.offset < part.offset + part.bytes();
    });
  }

 private:
  std::unordered_map<const Storage*, std::vector<Tensor>> parts_;
};

}  // namespace

Program overwriting_gradients(Program program) {
  Touched touched;
  for (Op& op : program.take_ops()) {
    const Tensor gradient = weight_gradient_of(program, op).tensor;
    if (gradient && !touched.overlaps(gradient)) {
      if (auto* product = std::get_if<LinearWeightGrad>(&op)) product->overwrites = true;
      if (auto* product = std::get_if<Fp8Gemm>(&op)) product->addend = {};
    }
    touched.add(program.emit(op));
  }
  return program;
}

std::vector<IdleTensor> idle_tensors(const Program& program, const std::vector<Op>& ops) {
  std::vector<IdleTensor> idle;
  Touched touched;
  for (size_t index = 0; index < ops.size(); ++index) {
    const auto [tensor, overwritten] = weight_gradient_of(program, ops[index]);
    if (overwritten && !touched.overlaps(tensor)) idle.push_back({tensor, index});
    touched.add(ops[index]);
  }
  return idle;
}

}  // namespace tonic
