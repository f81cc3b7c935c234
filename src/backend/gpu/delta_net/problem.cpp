#include "backend/gpu/delta_net/problem.h"

#include "backend/gpu/kernels/kernels.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

constexpr DeltaRule kRecurrentRule{"general_delta_net", add_recurrent_rule};

DeltaProblem forward_problem(Steps& steps, const DeltaNet& op) {
  const DeltaHeads& heads = op.heads;
  require(heads.key_dim <= kMaxKeyDim && heads.value_dim <= kMaxValueDim,
          "{}: a GPU takes keys of up to {} and values of up to {}, not {} and {}; use --device cpu",
          DeltaNet::kName, kMaxKeyDim, kMaxValueDim, heads.key_dim, heads.value_dim);
  const DType dtype = op.projected.dtype;
  return {.op = op,
          .qkv = steps.scratch(dtype, op.staged_rows(), heads.convolved_width()),
          .gates = steps.scratch(DType::f32, op.staged_rows(), op.gates.cols),
          .mixed = steps.scratch(dtype, op.projected.rows, heads.value_width())};
}

Kernel named(const Steps& steps, const DeltaRule& rule) {
  Kernel kernel = steps.kernel();
  kernel.name = rule.name;
  return kernel;
}

}  // namespace

Kernel prepare(const Device& device, const DeltaNet& op, const DeltaRule& rule) {
  Steps steps;
  const DeltaProblem problem = forward_problem(steps, op);
  add_delta_inputs(steps, device, problem);
  rule.add(steps, device, problem, [&] { add_delta_outputs(steps, device, problem); });
  return named(steps, rule);
}

Kernel prepare(const Device& device, const DeltaNetGrad& op, const DeltaRule& rule) {
  Steps steps;
  DeltaProblem problem = forward_problem(steps, op.forward);
  const DeltaHeads& heads = op.forward.heads;
  const auto by_token = [&](int64_t cols) { return steps.scratch(op.d_out.dtype, op.d_out.rows, cols); };
  problem.grad = op;
  problem.updates = by_token(heads.value_width());
  problem.d_mixed = by_token(heads.value_width());
  problem.d_values = problem.mixed;  // Which has been read by then.
  problem.d_keys = by_token(int64_t{2} * heads.value * heads.key_dim);
  problem.d_gates = steps.scratch(DType::f32, op.d_out.rows, op.d_gates.cols);
  add_delta_inputs(steps, device, problem);
  rule.add(steps, device, problem, [&] { add_delta_outputs_grad(steps, device, problem); });
  add_delta_inputs_grad(steps, device, problem);
  return named(steps, rule);
}

Kernel prepare(const Device& device, const DeltaNet& op) { return prepare(device, op, kRecurrentRule); }
Kernel prepare(const Device& device, const DeltaNetGrad& op) { return prepare(device, op, kRecurrentRule); }

}  // namespace tonic::gpu
