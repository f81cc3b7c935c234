#pragma once

// The op table: everything that a back end may be asked for.

#include <functional>
#include <string_view>
#include <type_traits>
#include <variant>

#include "ops/collective.h"
#include "ops/delta_net.h"
#include "ops/forward.h"
#include "ops/fp8_training.h"
#include "ops/fused.h"
#include "ops/library.h"
#include "ops/routing.h"
#include "ops/training.h"

namespace tonic {

using Op = std::variant<
    // ops/forward.h
    Gather, GatherColumns, Add, Scale, Splice, Norm, Quantize, Linear, QkvPrepare, Attention, Glu, Gelu,
    SoftCap, CrossEntropy, AdjustLogits, Sample, TopTokens,
    // ops/delta_net.h
    DeltaNet, DeltaNetGrad,
    // ops/collective.h
    Collective, Clear,
    // ops/routing.h
    Route, SortRoutes, Dispatch, Combine, CombineGrad, RouteGrad, CountRoutes, BalanceGrad,
    // ops/training.h
    GatherGrad, NormGrad, LinearInputGrad, LinearWeightGrad, BiasGrad, QkvPrepareGrad, AttentionGrad,
    SinkGrad, GluGrad, GeluGrad, ScaleGrad, SoftCapGrad, Divergence, Convert, GradientNorm, AdamW,
    MuonDirection, Orthogonalise, MuonUpdate,
    // ops/fp8_training.h
    Cast, Fp8Gemm,
    // ops/library.h
    Relayout, Softmax, SoftmaxGrad, Rope, Attend, AttendGrad,
    // ops/fused.h
    ResidualNorm, QuantizedNorm, FusedLinear, GluInputGrad, GluCast, RouteAndDispatch>;

template <class TypedOp, class... Listed>
constexpr bool kIsOneOf = (std::is_same_v<TypedOp, Listed> || ...);

// The ops that the kernel library emits, which alone take f16.
template <class TypedOp>
concept LibraryOp =
    kIsOneOf<TypedOp, Relayout, Attend, AttendGrad, SinkGrad, Softmax, SoftmaxGrad, Norm, NormGrad, BiasGrad,
             Rope, Glu, GluGrad, Linear, LinearInputGrad, LinearWeightGrad, CrossEntropy>;

std::string_view name_of(const Op& op);

// Calls visit(Tensor&) on each operand that is present.
void for_each_operand(Op& op, const std::function<void(Tensor&)>& visit);
void for_each_operand(const Op& op, const std::function<void(const Tensor&)>& visit);

// Throws an Error that names the op and what it received, unless the shapes and dtypes agree. Back ends rely
// on this having passed.
void check(const Op& op);

// The least work that an op needs.
struct Cost {
  double bytes = 0;
  double flops = 0;  // Of matrix products alone.
};

// `context` is the length of each sequence, which attention's cost depends on.
Cost cost_of(const Op& op, int64_t context);

}  // namespace tonic
