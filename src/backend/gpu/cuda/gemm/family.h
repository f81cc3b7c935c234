#pragma once

#include <optional>

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

constexpr std::string_view kWgmmaGemm = "wgmma_gemm";
constexpr std::string_view kMmaGemm = "mma_gemm";

// Our GEMM kernels for one generation of tensor cores, and the choice among them.
class GemmFamily {
 public:
  virtual ~GemmFamily() = default;

  virtual std::string_view name() const = 0;

  // Whether a kernel that takes epilogues is the one to use. That goes for an op with none too.
  virtual bool can_fuse(const Device& device, const FusedLinear& op) const = 0;
  virtual bool can_fuse(const Device& device, const GluInputGrad& op) const = 0;

  // For direct operands that no such kernel takes: whether the library is the faster.
  virtual bool trails_cublas(const Device& device, const Linear& op) const = 0;

  // Nothing, where no kernel of the family can run the op.
  virtual std::optional<Kernel> prepare(const Device& device, const FusedLinear& op) const = 0;
  virtual std::optional<Kernel> prepare(const Device& device, const GluInputGrad& op) const = 0;
  virtual std::optional<Kernel> prepare(const Device& device, const LinearWeightGrad& op) const = 0;
};

const GemmFamily& wgmma_gemms();  // Only in a build for a Hopper.
const GemmFamily& mma_gemms();

}  // namespace tonic::gpu
