// Which of the GEMM kernels for any card takes each op.

#include "backend/gpu/cuda/gemm/family.h"
#include "backend/gpu/cuda/gemm/kernels.h"

namespace tonic::gpu {
namespace {

std::optional<Kernel> tiled_if_it_fits(const Device& device, const GemmProblem& problem) {
  return fits_mma_gemm(problem) ? std::optional(prepare_mma_gemm(device, problem)) : std::nullopt;
}

class MmaGemms final : public GemmFamily {
 public:
  std::string_view name() const override { return kMmaGemm; }

  bool can_fuse(const Device& /*device*/, const FusedLinear& op) const override {
    return fits_streaming_gemm(op);
  }
  bool can_fuse(const Device& /*device*/, const GluInputGrad& /*op*/) const override { return false; }

  bool trails_cublas(const Device& /*device*/, const Linear& op) const override {
    return !op.offsets && op.out.row_bytes() % 16 == 0;
  }

  std::optional<Kernel> prepare(const Device& device, const FusedLinear& op) const override {
    if (fits_streaming_gemm(op)) return prepare_streaming_gemm(device, op);
    return tiled_if_it_fits(device, problem_of(op.linear));
  }

  std::optional<Kernel> prepare(const Device& device, const GluInputGrad& op) const override {
    return tiled_if_it_fits(device, problem_of(op.gemm));
  }

  std::optional<Kernel> prepare(const Device& device, const LinearWeightGrad& op) const override {
    return tiled_if_it_fits(device, problem_of(op));
  }
};

}  // namespace

const GemmFamily& mma_gemms() {
  static const MmaGemms family;
  return family;
}

}  // namespace tonic::gpu
