// Which tiling of streaming.cuh takes each op.

#include <cstdlib>

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/streaming.cuh"

namespace tonic::gpu {
namespace {

using namespace streaming;

// Most experts' tokens fit in one run, though some experts have well over the mean.
int64_t tokens_in_run(const Linear& op) {
  return op.offsets ? ceil_div(2 * op.x.rows, op.experts()) : op.x.rows;
}

// Whether even blocks of four slabs give every SM several.
bool is_wide(const Device& device, const Linear& op) {
  return std::min(op.x.rows, op.experts()) * op.out.cols >= 2 * 4 * kSlabRows * device.multiprocessors;
}

int variant(const char* name) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : 0;
}
#define V(n, ...) \
  if (v == n) return bind_gemm<Loader, Tiling{__VA_ARGS__}>(device, fused);

Kernel prepare_bf16(const Device& device, const FusedLinear& fused) {
  using Loader = DirectLoader<Bf16>;
  const int64_t tokens = tokens_in_run(fused.linear);
  const bool wide = is_wide(device, fused.linear);
  if (fused.has_prologue()) {
    const int v = variant(wide ? "HW" : "HN");
    V(0, 1, 1, 8, 4, 1, 1, 1, true)
    V(1, 1, 2, 4, 5, 1, 1, 1, true)
    V(2, 1, 2, 8, 3, 1, 1, 1, true)
    V(3, 1, 4, 4, 3, 1, 1, 1, true) V(4, 1, 1, 16, 3, 1, 1, 1, true) V(5, 1, 4, 2, 5, 1, 1, 1, true)
  }
  if (tokens <= 2) {
    const int v = variant("N");
    V(0, 2, 1, 8, 5) V(1, 2, 1, 16, 4) V(2, 2, 2, 8, 4) V(3, 2, 1, 8, 8) V(4, 2, 2, 16, 2) V(5, 2, 1, 8, 3)
  }
  const int v = tokens <= 8 ? 0 : tokens <= 32 ? 1 : 2;
  if (wide) {
    V(0, 8, 4, 4, 3) V(1, 32, 4, 2, 4) V(2, 64, 4, 2, 3)
  }
  V(0, 8, 1, 8, 4) V(1, 32, 2, 4, 5, 1, 2) return bind_gemm<Loader, Tiling{64, 2, 4, 3, 1, 2}>(device, fused);
}

constexpr Tiling kManyTokens{.tokens = 64, .slabs = 8, .rounds = 1, .stages = 3, .warp_slabs = 2};

template <class Loader>
Kernel prepare_fp8(const Device& device, const FusedLinear& fused) {
  const int64_t tokens = tokens_in_run(fused.linear);
  const bool wide = is_wide(device, fused.linear);
  if (fused.has_prologue()) {
    const int v = variant(wide ? "HW" : "HN");
    if constexpr (Loader::kHasRowScales) {
      V(1, 1, 2, 2, 5, 2, 1, 1, true)
      V(2, 1, 2, 4, 3, 2, 1, 1, true)
      V(3, 1, 4, 4, 3, 1, 1, 1, true) V(4, 1, 1, 8, 3, 2, 1, 1, true) V(5, 1, 4, 2, 5, 1, 1, 1, true)
    }
    return bind_gemm<Loader, Tiling{1, 1, 4, 4, 2, 1, 1, true}>(device, fused);
  }
  if (tokens <= 2) {
    const int v = variant("N");
    if constexpr (Loader::kHasRowScales) {
      V(1, 2, 1, 8, 4, 2) V(2, 2, 2, 4, 4, 2) V(3, 2, 1, 4, 8, 2) V(4, 2, 2, 8, 2, 2) V(5, 2, 1, 4, 3, 2)
    }
    V(0, 2, 1, 4, 5, 2)
  }
  const int v = tokens <= 8 ? 0 : tokens <= 16 ? 1 : 2;
  V(0, 8, 2, 2, 6, 2)
  V(1, 16, 2, 2, 4, 2)
  if (tokens > kSkinnyRows && !fused.rope.out) return bind_gemm<Loader, kManyTokens>(device, fused);
  if (wide) return bind_gemm<Loader, Tiling{64, 4, 2, 3}>(device, fused);
  return bind_gemm<Loader, Tiling{32, 2, 2, 3, 2}>(device, fused);
}

// Its scales are kept whole, which for very long rows leaves no room.
Kernel prepare_mxfp4(const Device& device, const FusedLinear& fused) {
  constexpr int64_t kMostKeptScales = 512;
  const Linear& op = fused.linear;
  const int64_t tokens = tokens_in_run(op);
  if (tokens > 32 || op.weight.scales.cols > kMostKeptScales)
    return bind_gemm<Mxfp4Loader, kManyTokens>(device, fused);
  const int64_t warps = op.x.rows * ceil_div(op.out.cols, kSlabRows);
  if (2 * op.x.rows <= op.experts() && warps < 2 * kWarps * device.multiprocessors)
    return bind_gemm<Mxfp4Loader, Tiling{.tokens = 2, .slabs = 2, .rounds = 2, .stages = 3, .splits = 2}>(
        device, fused);
  if (tokens <= 8)
    return bind_gemm<Mxfp4Loader, Tiling{.tokens = 8, .slabs = 4, .rounds = 2, .stages = 4}>(device, fused);
  return bind_gemm<Mxfp4Loader, Tiling{.tokens = 16, .slabs = 4, .rounds = 2, .stages = 3}>(device, fused);
}

}  // namespace

bool fits_streaming_gemm(const FusedLinear& fused) {
  const Linear& op = fused.linear;
  const bool is_few = tokens_in_run(op) <= kSkinnyRows;
  const bool is_bf16 = op.x.dtype == DType::bf16 && are_direct(op.x, op.weight, op.out);
  const bool takes_all = is_few && !op.offsets && op.weight.encoding != kMxfp4;
  const bool holds = op.x.rows == 1 && op.x.cols <= kThreads * kNormRuns * kRunLength && !fused.quantize.x;
  return (is_widened(op) || (is_bf16 && is_few)) && fits_slab_epilogue(fused) &&
         (!fused.rope.out || takes_all) && (!fused.has_prologue() || (takes_all && holds));
}

Kernel prepare_streaming_gemm(const Device& device, const FusedLinear& fused) {
  if (!is_widened(fused.linear)) return prepare_bf16(device, fused);
  return for_widening_loader(fused.linear.weight.encoding, [&]<class Loader>(std::type_identity<Loader>) {
    if constexpr (std::is_same_v<Loader, Mxfp4Loader>) {
      return prepare_mxfp4(device, fused);
    } else {
      return prepare_fp8<Loader>(device, fused);
    }
  });
}

}  // namespace tonic::gpu
