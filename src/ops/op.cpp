#include "ops/op.h"

namespace tonic {
namespace {

template <class TypedOp, class Visit>
void visit_operands(TypedOp& op, const Visit& visit) {
  if constexpr (FusedOp<TypedOp>) {
    std::apply([&](auto&... parts) { (visit_operands(parts, visit), ...); }, op.parts());
  } else {
    std::apply([&](auto&... tensors) { ((tensors ? visit(tensors) : void()), ...); }, op.operands());
  }
}

}  // namespace

std::string_view name_of(const Op& op) {
  return std::visit([](const auto& typed) { return typed.kName; }, op);
}

void for_each_operand(Op& op, const std::function<void(Tensor&)>& visit) {
  std::visit([&](auto& typed) { visit_operands(typed, visit); }, op);
}

void for_each_operand(const Op& op, const std::function<void(const Tensor&)>& visit) {
  for_each_operand(const_cast<Op&>(op), [&](Tensor& tensor) { visit(tensor); });
}

}  // namespace tonic
