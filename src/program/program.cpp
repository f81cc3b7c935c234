#include "program/program.h"

#include <algorithm>

namespace tonic {
namespace {

// The result of an op that is of no use without it.
Tensor sole_result(const Op& op) {
  return std::visit(
      []<class Typed>(const Typed& typed) -> Tensor {
        if constexpr (kIsOneOf<Typed, Gather, Add, Scale, Splice, Norm, Linear, Glu, Combine, Fp8Gemm>)
          return typed.out;
        if constexpr (std::is_same_v<Typed, Cast>) return typed.scale;
        return {};
      },
      op);
}

}  // namespace

Tensor Program::temporary(DType dtype, int64_t rows, int64_t cols) {
  Tensor tensor = Tensor::unplaced(dtype, rows, cols);
  temporaries_.insert(tensor.storage);
  return tensor;
}

void Program::append(Op op) {
  check(op);
  ops_.push_back(std::move(op));
}

Tensor widened(Program& program, const EncodedTensor& weight, int64_t cols, DType dtype) {
  if (!weight.scales) return weight;
  return program.emit(Gather{.table = weight, .out = program.temporary(dtype, weight.rows, cols)}).out;
}

std::unordered_map<const Storage*, Uses> uses_in(const std::vector<Op>& ops) {
  std::unordered_map<const Storage*, Uses> all;
  for (size_t index = 0; index < ops.size(); ++index) {
    for_each_operand(ops[index], [&](const Tensor& tensor) {
      Uses& uses = all.try_emplace(tensor.storage.get(), Uses{index, index, 1}).first->second;
      uses.ops += std::exchange(uses.last, index) != index;
    });
  }
  return all;
}

void drop_unused_ops(Program& program) {
  std::unordered_set<const Storage*> named_later;
  const auto is_unused = [&](const Tensor& tensor) {
    return program.is_temporary(tensor) && !named_later.contains(tensor.storage.get());
  };
  std::vector<Op> ops = program.take_ops();
  std::vector<const Op*> kept;
  for (size_t index = ops.size(); index-- > 0;) {
    Op& op = ops[index];
    if (is_unused(sole_result(op))) continue;
    if (auto* cast = std::get_if<Cast>(&op)) {
      if (is_unused(cast->out)) cast->out = {};
      if (is_unused(cast->transposed)) cast->transposed = {};
    }
    for_each_operand(op, [&](const Tensor& tensor) { named_later.insert(tensor.storage.get()); });
    kept.push_back(&op);
  }
  std::for_each(kept.rbegin(), kept.rend(), [&](const Op* op) { program.emit(*op); });
}

}  // namespace tonic
