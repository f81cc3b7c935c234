#include "backend/gpu/cuda/gemm/table.h"

#include <algorithm>

#include "backend/gpu/cuda/gemm/kernels.h"
#include "core/error.h"
#include "ops/avoided_kernel.h"

namespace tonic::gpu {

const GemmFamily* GemmTable::family() const {
  const auto found =
      std::ranges::find_if(own_, [&](const auto* own) { return families_.allows(own->name()); });
  return found != own_.end() ? *found : nullptr;
}

std::optional<Kernel> GemmTable::from_library(const GemmProblem& problem, bool short_sums) {
  if (!families_.allows(kCublasLt)) return std::nullopt;
  return cublas_.prepare(problem, short_sums);
}

std::optional<Kernel> GemmTable::from_library_or_mma(const GemmProblem& problem, bool short_sums) {
  if (std::optional<Kernel> kernel = from_library(problem, short_sums)) return kernel;
  if (!families_.allows(kMmaGemm) || !fits_mma_gemm(problem)) return std::nullopt;
  return of_family(kMmaGemm, prepare_mma_gemm(device_, problem));
}

Kernel GemmTable::choose(const FusedLinear& fused) {
  const Linear& op = fused.linear;
  if (can_fuse(fused)) return own_or_general(fused, op);

  // Only a plain Linear is left.
  std::optional<Kernel> kernel;
  if (op.any_order) {
    kernel = from_library(problem_of(op));
  } else if (families_.allows(kCublasLt) && family() != nullptr && are_direct(op.x, op.weight, op.out) &&
             family()->trails_cublas(device_, op)) {
    kernel = cublas_.prepare_exactly(
        op, [this](const Linear& trial) { return own_or_general(FusedLinear{.linear = trial}, trial); });
  }
  return kernel ? *kernel : own_or_general(fused, op);
}

Kernel GemmTable::choose(const LinearInputGrad& op) {
  // For a single row, cuBLASLt's chain of float sums is less exact than a matrix-vector product should be.
  if (op.d_x.dtype == DType::f32 && op.d_x.rows == 1) return prepare(device_, op);
  const std::optional<Kernel> kernel = op.offsets ? std::nullopt : from_library_or_mma(problem_of(op));
  return kernel ? *kernel : choose(GluInputGrad{op});
}

Kernel GemmTable::choose(const LinearWeightGrad& op) {
  const std::optional<Kernel> kernel = op.offsets ? std::nullopt : from_library_or_mma(problem_of(op));
  return kernel ? *kernel : own_or_general(op, op);
}

// Short sums are faster, but truncate. At this depth that costs 0.3%, or 1.4% where the terms lean one way,
// and it grows from there.
Kernel GemmTable::choose(const Fp8Gemm& op) {
  constexpr int64_t kDeepestShortSum = 16384;
  const std::optional<Kernel> kernel = from_library_or_mma(problem_of(op), op.a.cols <= kDeepestShortSum);
  if (kernel) return *kernel;
  throw AvoidedKernel(
      fmt::format("{} has no kernel here but {}: train with --dtype bf16", op.kName, kMmaGemm));
}

Kernel GemmTable::choose(const Orthogonalise& op) {
  std::string_view family;
  const Kernel all = prepare(device_, op, [&](const BatchedGemm& stack) {
    const std::optional<Kernel> kernel = from_library_or_mma(problem_of(stack));
    if (kernel) family = kernel->family;
    return kernel ? *kernel : prepare(device_, stack);
  });
  return of_family(family, all);
}

}  // namespace tonic::gpu
