#pragma once

// The kernels that need no matrix cores, and so serve any vendor. They take every shape, in bf16 and f32, and
// those of a LibraryOp in f16.

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

Kernel prepare(const Device& device, const Gather& op);
Kernel prepare(const Device& device, const GatherGrad& op);
Kernel prepare(const Device& device, const Add& op);
Kernel prepare(const Device& device, const Clear& op);
Kernel prepare(const Device& device, const Scale& op);
Kernel prepare(const Device& device, const ScaleGrad& op);
Kernel prepare(const Device& device, const GatherColumns& op);
Kernel prepare(const Device& device, const Splice& op);
Kernel prepare(const Device& device, const SoftCap& op);
Kernel prepare(const Device& device, const SoftCapGrad& op);
Kernel prepare(const Device& device, const Glu& op);
Kernel prepare(const Device& device, const GluGrad& op);
Kernel prepare(const Device& device, const Gelu& op);
Kernel prepare(const Device& device, const GeluGrad& op);
Kernel prepare(const Device& device, const BiasGrad& op);
Kernel prepare(const Device& device, const SinkGrad& op);
Kernel prepare(const Device& device, const Route& op);
Kernel prepare(const Device& device, const RouteGrad& op);
Kernel prepare(const Device& device, const SortRoutes& op);
Kernel prepare(const Device& device, const Dispatch& op);
Kernel prepare(const Device& device, const Combine& op);
Kernel prepare(const Device& device, const CombineGrad& op);
Kernel prepare(const Device& device, const CountRoutes& op);
Kernel prepare(const Device& device, const BalanceGrad& op);
Kernel prepare(const Device& device, const Quantize& op);
Kernel prepare(const Device& device, const Cast& op);  // From bf16 only.
Kernel prepare(const Device& device, const GluCast& op);
Kernel prepare(const Device& device, const Norm& op);
Kernel prepare(const Device& device, const ResidualNorm& op);
Kernel prepare(const Device& device, const NormGrad& op);
Kernel prepare(const Device& device, const QkvPrepare& op);
Kernel prepare(const Device& device, const QkvPrepareGrad& op);
Kernel prepare(const Device& device, const CrossEntropy& op);
Kernel prepare(const Device& device, const Divergence& op);
Kernel prepare(const Device& device, const Relayout& op);
Kernel prepare(const Device& device, const Softmax& op);
Kernel prepare(const Device& device, const SoftmaxGrad& op);
Kernel prepare(const Device& device, const Rope& op);
Kernel prepare(const Device& device, const AdjustLogits& op);
Kernel prepare(const Device& device, const Sample& op);
Kernel prepare(const Device& device, const TopTokens& op);
Kernel prepare(const Device& device, const GradientNorm& op);
Kernel prepare(const Device& device, const AdamW& op);
Kernel prepare(const Device& device, const MuonDirection& op);
Kernel prepare(const Device& device, const MuonUpdate& op);
Kernel prepare(const Device& device, const Convert& op);

// For a few tokens only.
bool suits(const RouteAndDispatch& op);
Kernel prepare(const Device& device, const RouteAndDispatch& op);

// These stand behind the matrix-core kernels, for f32 and for the shapes that those decline.
Kernel prepare(const Device& device, const Linear& op);
Kernel prepare(const Device& device, const LinearInputGrad& op);
Kernel prepare(const Device& device, const LinearWeightGrad& op);
Kernel prepare(const Device& device, const Orthogonalise& op);
Kernel prepare(const Device& device, const DeltaNet& op);
Kernel prepare(const Device& device, const DeltaNetGrad& op);

}  // namespace tonic::gpu
