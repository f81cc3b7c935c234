#pragma once

// Runs of plain ops that a back end can do as one kernel. No program holds these: program/fusion.h forms them
// as a program is bound, wherever Backend::can_fuse() agrees. Each gives the bits of its parts run in turn.
//
// A part that is left out has no tensors at all. A tensor that only passes from one part to the next keeps
// its shape, but has no storage, and is never written.

#include "ops/forward.h"
#include "ops/fp8_training.h"
#include "ops/routing.h"
#include "ops/training.h"

namespace tonic {

template <class TypedOp>
concept FusedOp = requires(TypedOp op) { op.parts(); };

// A norm with the residual's addition on one side: `before` in a pre-norm layer, else `after`.
struct ResidualNorm {
  static constexpr std::string_view kName = "residual_norm";
  Add before{};
  Norm norm{};
  Add after{};  // Its b is the norm's result.

  const Tensor& x() const { return before.out ? before.a : norm.x; }
  const Tensor& residual() const { return before.out ? before.b : after.a; }
  const Tensor& out() const { return after.out ? after.out : norm.out; }

  auto parts() { return std::tie(before, norm, after); }
};

struct QuantizedNorm {
  static constexpr std::string_view kName = "quantized_norm";
  ResidualNorm pre_norm;
  Quantize quantize;

  auto parts() { return std::tie(pre_norm, quantize); }
};

// A GEMM with a prologue, an epilogue or both. A decoding step spends longer between such ops than in them.
struct FusedLinear {
  static constexpr std::string_view kName = "fused_linear";
  ResidualNorm pre_norm{};
  Quantize quantize{};
  Linear linear{};
  Glu glu{};
  QkvPrepare rope{};  // In place of the Glu.

  bool has_prologue() const { return pre_norm.norm.x || quantize.x; }
  bool has_epilogue() const { return glu.out || rope.out; }
  const Tensor& result() const { return glu.out ? glu.out : rope.out ? rope.out : linear.out; }

  auto parts() { return std::tie(pre_norm, quantize, linear, glu, rope); }
};

// The gradient of a GEMM's input, taken on through the SwiGLU that made that input. The SwiGLU is computed
// again in passing, for the weight's gradient.
struct GluInputGrad {
  static constexpr std::string_view kName = "glu_input_grad";
  LinearInputGrad gemm;
  GluGrad glu_grad{};
  Glu glu{};

  auto parts() { return std::tie(gemm, glu_grad, glu); }
};

// A Cast of either a SwiGLU or its gradient.
struct GluCast {
  static constexpr std::string_view kName = "glu_cast";
  Glu glu{};
  GluGrad glu_grad{};
  Cast cast;

  auto parts() { return std::tie(glu, glu_grad, cast); }
};

struct RouteAndDispatch {
  static constexpr std::string_view kName = "route_and_dispatch";
  Route route;
  SortRoutes sort;
  Dispatch dispatch;

  auto parts() { return std::tie(route, sort, dispatch); }
};

}  // namespace tonic
