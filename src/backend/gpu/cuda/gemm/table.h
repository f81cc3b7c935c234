#pragma once

#include <vector>

#include "backend/gpu/cuda/gemm/cublaslt.h"
#include "backend/gpu/cuda/gemm/family.h"
#include "backend/gpu/families.h"
#include "backend/gpu/kernels/kernels.h"

namespace tonic::gpu {

// Chooses the kernel for each GEMM: cuBLASLt's, one of the first family that is allowed, or the general one.
class GemmTable {
 public:
  // `own` are the families that this card can run, best first.
  GemmTable(const Device& device, const Families& families, std::vector<const GemmFamily*> own)
      : device_(device), families_(families), own_(std::move(own)), cublas_(device) {}

  size_t cublas_version() const { return cublas_.version(); }

  bool can_fuse(const auto& op) const { return family() != nullptr && family()->can_fuse(device_, op); }

  Kernel choose(const Linear& op) { return choose(FusedLinear{.linear = op}); }
  Kernel choose(const FusedLinear& fused);
  Kernel choose(const LinearInputGrad& op);
  Kernel choose(const GluInputGrad& op) { return own_or_general(op, op.gemm); }
  Kernel choose(const LinearWeightGrad& op);
  Kernel choose(const Fp8Gemm& op);
  Kernel choose(const Orthogonalise& op);

 private:
  const GemmFamily* family() const;

  template <class TypedOp, class Plain>
  Kernel own_or_general(const TypedOp& op, const Plain& plain) const {
    const std::optional<Kernel> kernel = family() != nullptr ? family()->prepare(device_, op) : std::nullopt;
    return kernel ? of_family(family()->name(), *kernel) : prepare(device_, plain);
  }

  // For a dense product outside the numerics contract.
  std::optional<Kernel> from_library(const GemmProblem& problem, bool short_sums = false);
  std::optional<Kernel> from_library_or_mma(const GemmProblem& problem, bool short_sums = false);

  const Device& device_;
  const Families& families_;
  std::vector<const GemmFamily*> own_;
  CublasLt cublas_;
};

}  // namespace tonic::gpu
