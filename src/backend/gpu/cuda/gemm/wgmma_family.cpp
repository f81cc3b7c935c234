// Which of a Hopper's GEMM kernels takes each op.

#include "backend/gpu/cuda/gemm/family.h"
#include "backend/gpu/cuda/gemm/kernels.h"

namespace tonic::gpu {
namespace {

// Where one kernel overtakes another, as measured on an H100.
constexpr int64_t kLargeExpertRows = 192;  // For the average expert.
constexpr int64_t kLargeFp8ExpertRows = 112;
constexpr int64_t kStreamedRows = 8;
constexpr int64_t kStreamedProducts = 32 << 20;
constexpr int64_t kStreamedExpertRows = 12;
constexpr int64_t kMostRouterOutputs = 128;
constexpr double kPassBytes = 680;  // Of K, which take as long as a pass over the result.
constexpr double kCublasLead = 1.04;
constexpr double kTiledShare = 0.6;  // Of the large kernel's speed when it is full.

// A dense GEMM is cuBLASLt's, whose tiles come in all sizes, unless an epilogue saves more than ours waste.
// cuBLASLt has no part in block FP8, where the rival is the tiled kernel.
bool large_pays(const Device& device, const Tensor& x, const EncodedTensor& weight, const Tensor& offsets,
                int64_t cols, bool has_epilogue) {
  if (offsets)
    return x.rows / (offsets.rows - 1) >= (x.dtype == DType::fp8 ? kLargeFp8ExpertRows : kLargeExpertRows);
  const double occupancy = large_gemm_occupancy(device, x.rows, cols);
  if (weight.group_scales()) return occupancy >= kTiledShare;
  return has_epilogue && occupancy * (1 + kPassBytes / x.row_bytes()) >= kCublasLead;
}

// Each half of a tile has one block's scales, so a SwiGLU's ups must start where a block does.
bool suits_large(const Device& device, const FusedLinear& fused) {
  const Linear& op = fused.linear;
  return !fused.has_prologue() && !fused.rope.out && are_direct(op.x, op.weight, op.out) &&
         fused.result().cols % (op.weight.group_scales() ? kFp8Block : 8) == 0 &&
         large_pays(device, op.x, op.weight, op.offsets, op.out.cols, fused.has_epilogue());
}

bool suits_large(const Device& device, const GluInputGrad& fused) {
  const LinearInputGrad& op = fused.gemm;
  return !op.addend && are_direct(op.d_out, op.weight, op.d_x) &&
         large_pays(device, op.d_out, op.weight, op.offsets, op.d_x.cols, static_cast<bool>(fused.glu.out));
}

// The library's tiles for FP8, and for a router, are too large to spread a small GEMM over the GPU. With both
// scales and a bias, it is free to fuse a multiply-add where our kernels do not.
bool suits_cublas(const Device& device, const Linear& op) {
  if ((op.x.scales || op.out.cols <= kMostRouterOutputs) && fits_one_wave(device, op)) return false;
  return op.out.rows > kSkinnyRows && !op.offsets && op.out.row_bytes() % 16 == 0 &&
         !op.weight.group_scales() && !(op.x.scales && op.bias);
}

// Permuting the tokens takes a kernel of its own, which a small GEMM does not repay.
bool suits_widening_many(const Linear& op) {
  if (op.out.cols % 2 != 0) return false;
  if (op.offsets) return op.x.rows > kStreamedExpertRows * op.experts();
  return op.x.rows > kStreamedRows || (op.x.rows > 1 && op.out.cols * op.x.count() > kStreamedProducts);
}

class WgmmaGemms final : public GemmFamily {
 public:
  std::string_view name() const override { return kWgmmaGemm; }

  bool can_fuse(const Device& device, const FusedLinear& op) const override {
    if (is_widened(op.linear))
      return fits_widening_one(op) ||
             (suits_widening_many(op.linear) ? fits_widening_many(op) : fits_streaming_gemm(op));
    return fits_skinny_gemm(op) || suits_large(device, op);
  }

  bool can_fuse(const Device& device, const GluInputGrad& op) const override {
    return suits_large(device, op);
  }

  bool trails_cublas(const Device& device, const Linear& op) const override {
    return suits_cublas(device, op);
  }

  std::optional<Kernel> prepare(const Device& device, const FusedLinear& fused) const override {
    const Linear& op = fused.linear;
    if (fits_widening_one(fused)) return prepare_widening_one(device, fused);
    if (is_widened(op))
      return suits_widening_many(op) ? prepare_widening_many(device, fused)
                                     : prepare_streaming_gemm(device, fused);
    if (fits_skinny_gemm(fused)) return prepare_skinny_gemm(device, fused);
    if (suits_large(device, fused)) return prepare_large_gemm(device, fused);
    if (are_direct(op.x, op.weight, op.out)) return prepare_tiled_gemm(device, op);
    return std::nullopt;
  }

  std::optional<Kernel> prepare(const Device& device, const GluInputGrad& fused) const override {
    const LinearInputGrad& op = fused.gemm;
    if (op.addend || !are_direct(op.d_out, op.weight, op.d_x)) return std::nullopt;
    return prepare_large_gemm(device, fused);
  }

  std::optional<Kernel> prepare(const Device& device, const LinearWeightGrad& op) const override {
    if (!op.offsets || !are_direct(op.d_out, op.x, op.x)) return std::nullopt;
    return prepare_large_gemm(device, op);
  }
};

}  // namespace

const GemmFamily& wgmma_gemms() {
  static const WgmmaGemms family;
  return family;
}

}  // namespace tonic::gpu
