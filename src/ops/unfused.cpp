#include "ops/unfused.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/sizes.h"

namespace tonic {
namespace {

struct Unfused {
  Tensor between;  // Absent if the op has a place of its own for the plain result.
  std::vector<Op> ops;
};

Unfused unfuse(Linear op) {
  const Tensor between = op.out ? Tensor{} : Tensor::unplaced(op.gated.dtype, op.x.rows, op.outputs());
  if (between) op.out = between;
  const Tensor gated = std::exchange(op.gated, {});
  return {between, {op, Glu{op.out, gated, op.glu}}};
}

Unfused unfuse(LinearInputGrad op) {
  const Tensor between = Tensor::unplaced(op.d_x.dtype, op.d_x.rows, op.weight.cols);
  const Tensor d_gate_up = std::exchange(op.d_x, between);
  const Tensor gate_up = std::exchange(op.gate_up, {});
  const Tensor gated = std::exchange(op.gated, {});
  Unfused unfused{between, {op, GluGrad{between, gate_up, d_gate_up, op.glu}}};
  if (gated) unfused.ops.emplace_back(Glu{gate_up, gated, op.glu});
  return unfused;
}

Unfused unfuse(const Projection& op) {
  Unfused unfused;
  op.for_each_part([&](const auto& part) { unfused.ops.emplace_back(part); });
  return unfused;
}

}  // namespace

bool has_epilogue(const Op& op) {
  if (std::holds_alternative<Projection>(op)) return true;
  if (const auto* linear = std::get_if<Linear>(&op)) return static_cast<bool>(linear->gated);
  const auto* gradient = std::get_if<LinearInputGrad>(&op);
  return gradient != nullptr && gradient->gate_up;
}

Kernel prepare_unfused(Backend& backend, const Op& op) {
  const auto* linear = std::get_if<Linear>(&op);
  const auto* projection = std::get_if<Projection>(&op);
  const Unfused unfused = linear != nullptr       ? unfuse(*linear)
                          : projection != nullptr ? unfuse(*projection)
                                                  : unfuse(std::get<LinearInputGrad>(op));
  const int64_t taken = round_up(unfused.between.bytes(), Backend::kAlignment);

  Kernel whole;
  std::vector<Kernel> parts;
  for (const Op& part : unfused.ops) {
    const Kernel& kernel = parts.emplace_back(backend.prepare(part));
    whole.name += (whole.name.empty() ? "" : "+") + kernel.name;
    whole.workspace_bytes = std::max(whole.workspace_bytes, taken + kernel.workspace_bytes);
  }
  whole.launch = [parts, between = unfused.between, taken](std::byte* workspace) {
    if (between) between.storage->address = workspace;
    for (const Kernel& part : parts) part.launch(workspace + taken);
  };
  return whole;
}

}  // namespace tonic
