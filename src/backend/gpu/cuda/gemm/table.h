#pragma once

#include "backend/gpu/cuda/gemm/cublaslt.h"
#include "backend/gpu/kernels/orthogonalise.h"

namespace tonic::gpu {

// Chooses the kernel for each GEMM on a Hopper: one of ours, cuBLASLt's, or the general one.
class GemmTable {
 public:
  explicit GemmTable(const Device& device) : device_(device), cublas_(device) {}

  bool can_fuse(const FusedLinear& op) const;
  bool can_fuse(const GluInputGrad& op) const;

  Kernel choose(const Linear& op) { return choose(FusedLinear{.linear = op}); }
  Kernel choose(const FusedLinear& fused);
  Kernel choose(const LinearInputGrad& op);
  Kernel choose(const GluInputGrad& op);
  Kernel choose(const LinearWeightGrad& op);
  Kernel choose(const Fp8Gemm& op);
  Kernel choose(const Orthogonalise& op);

 private:
  const Device& device_;
  CublasLt cublas_;
};

}  // namespace tonic::gpu
