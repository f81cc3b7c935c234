#include "backend/gpu/cuda/gemm/table.h"

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/kernels/kernels.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

// Where one kernel overtakes another, as measured on an H100.
constexpr int64_t kLargeExpertRows = 192;  // For the average expert.
constexpr int64_t kLargeFp8ExpertRows = 112;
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

}  // namespace

bool GemmTable::can_fuse(const FusedLinear& op) const {
  return fits_skinny_gemm(op) || fits_widening_gemm(op) || suits_large(device_, op);
}

bool GemmTable::can_fuse(const GluInputGrad& op) const { return suits_large(device_, op); }

Kernel GemmTable::choose(const FusedLinear& fused) {
  if (fits_skinny_gemm(fused)) return prepare_skinny_gemm(device_, fused);
  if (fits_widening_gemm(fused)) return prepare_widening_gemm(device_, fused);
  if (suits_large(device_, fused)) return prepare_large_gemm(device_, fused);

  // Only a plain Linear is left, for the kernels with no epilogue.
  const Linear& op = fused.linear;
  const bool is_direct = are_direct(op.x, op.weight, op.out);
  if (op.any_order || (is_direct && suits_cublas(device_, op))) {
    const std::optional<Kernel> kernel = cublas_.prepare({.a = op.x,
                                                          .b = op.weight,
                                                          .transpose_b = true,
                                                          .out = op.out,
                                                          .in_order = !op.any_order,
                                                          .bias = op.bias,
                                                          .a_scales = op.x.scales,
                                                          .b_scales = op.weight.scales});
    if (kernel) return *kernel;
  }
  return is_direct ? prepare_tiled_gemm(device_, op) : prepare(device_, op);
}

Kernel GemmTable::choose(const GluInputGrad& op) { return prepare_large_gemm(device_, op); }

Kernel GemmTable::choose(const LinearInputGrad& op) {
  if (op.offsets) {
    return !op.addend && are_direct(op.d_out, op.weight, op.d_x) ? choose(GluInputGrad{op})
                                                                 : prepare(device_, op);
  }
  // For a single row, cuBLASLt's chain of float sums is less exact than a matrix-vector product should be.
  if (op.d_x.dtype == DType::f32 && op.d_x.rows == 1) return prepare(device_, op);
  const std::optional<Kernel> kernel =
      cublas_.prepare({.a = op.d_out, .b = op.weight, .addend = op.addend, .out = op.d_x});
  return kernel ? *kernel : prepare(device_, op);
}

Kernel GemmTable::choose(const LinearWeightGrad& op) {
  if (op.offsets)
    return are_direct(op.d_out, op.x, op.x) ? prepare_large_gemm(device_, op) : prepare(device_, op);
  const std::optional<Kernel> kernel = cublas_.prepare({.a = op.d_out,
                                                        .transpose_a = true,
                                                        .b = op.x,
                                                        .addend = op.overwrites ? Tensor{} : op.d_weight,
                                                        .out = op.d_weight});
  return kernel ? *kernel : prepare(device_, op);
}

// Short sums are faster, but truncate. At this depth that costs 0.3%, or 1.4% where the terms lean one way,
// and it grows from there.
Kernel GemmTable::choose(const Fp8Gemm& op) {
  constexpr int64_t kDeepestShortSum = 16384;
  const std::optional<Kernel> kernel = cublas_.prepare({.a = op.a,
                                                        .b = op.b,
                                                        .transpose_b = true,
                                                        .addend = op.addend,
                                                        .out = op.out,
                                                        .bias = op.bias,
                                                        .a_scales = op.a_scale,
                                                        .b_scales = op.b_scale,
                                                        .short_sums = op.a.cols <= kDeepestShortSum});
  if (!kernel) fail("{}: cuBLASLt cannot make {} from {}", op.kName, op.out.describe(), op.a.describe());
  return *kernel;
}

Kernel GemmTable::choose(const Orthogonalise& op) {
  return prepare(device_, op, [this](const BatchedGemm& stack) {
    const std::optional<Kernel> kernel = cublas_.prepare({.a = stack.a,
                                                          .transpose_a = stack.transpose_a,
                                                          .b = stack.b,
                                                          .transpose_b = stack.transpose_b,
                                                          .addend = stack.addend,
                                                          .out = stack.out,
                                                          .matrices = stack.matrices,
                                                          .scale = stack.scale,
                                                          .addend_scale = stack.addend_scale});
    return kernel ? *kernel : prepare(device_, stack);
  });
}

}  // namespace tonic::gpu
