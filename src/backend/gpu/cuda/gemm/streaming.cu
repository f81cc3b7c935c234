// Which tiling of streaming.cuh takes each op.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/streaming.cuh"

namespace tonic::gpu {
namespace {

using namespace streaming;

// With few slabs to go round, each warp has a long walk, and long stages spare it barriers.
Kernel prepare_bf16(const Device& device, const FusedLinear& fused) {
  using Loader = DirectLoader<Bf16>;
  constexpr Tiling kHeld{.tokens = 1, .slabs = 2, .rounds = 4, .stages = 5, .holds = true};
  constexpr Tiling kPair{.tokens = 2, .slabs = 1, .rounds = 16, .stages = 4};
  constexpr Tiling kWide8{.tokens = 8, .slabs = 4, .rounds = 4, .stages = 3};
  constexpr Tiling kWide32{.tokens = 32, .slabs = 4, .rounds = 2, .stages = 4};
  constexpr Tiling kWide64{.tokens = 64, .slabs = 4, .rounds = 2, .stages = 3};
  constexpr Tiling kNarrow8{.tokens = 8, .slabs = 1, .rounds = 8, .stages = 4};
  constexpr Tiling kNarrow32{.tokens = 32, .slabs = 2, .rounds = 4, .stages = 5, .token_groups = 2};
  constexpr Tiling kNarrow64{.tokens = 64, .slabs = 2, .rounds = 4, .stages = 3, .token_groups = 2};

  const int64_t tokens = tokens_in_run(fused.linear);
  if (fused.has_prologue()) return bind_gemm<Loader, kHeld>(device, fused);
  if (tokens <= 2) return bind_gemm<Loader, kPair>(device, fused);
  if (is_wide(device, fused.linear)) return bind_smallest<Loader, kWide8, kWide32, kWide64>(device, fused);
  return bind_smallest<Loader, kNarrow8, kNarrow32, kNarrow64>(device, fused);
}

template <class Loader>
Kernel prepare_fp8(const Device& device, const FusedLinear& fused) {
  constexpr Tiling kHeld{.tokens = 1, .slabs = 2, .rounds = 2, .stages = 5, .splits = 2, .holds = true};
  constexpr Tiling kPair{.tokens = 2, .slabs = 2, .rounds = 2, .stages = 7, .splits = 2};
  constexpr Tiling k8{.tokens = 8, .slabs = 2, .rounds = 2, .stages = 6, .splits = 2};
  constexpr Tiling k16{.tokens = 16, .slabs = 2, .rounds = 2, .stages = 4, .splits = 2};
  constexpr Tiling k32{.tokens = 32, .slabs = 2, .rounds = 2, .stages = 3, .splits = 2};
  constexpr Tiling kWide64{.tokens = 64, .slabs = 4, .rounds = 2, .stages = 3};

  const int64_t tokens = tokens_in_run(fused.linear);
  if (fused.has_prologue()) return bind_gemm<Loader, kHeld>(device, fused);
  if (tokens > kSkinnyRows && !fused.rope.out) return bind_gemm<Loader, kManyTokens>(device, fused);
  if (tokens > k16.tokens && is_wide(device, fused.linear)) return bind_gemm<Loader, kWide64>(device, fused);
  return bind_smallest<Loader, kPair, k8, k16, k32>(device, fused);
}

// Its scales are kept whole, which for very long rows leaves no room.
Kernel prepare_mxfp4(const Device& device, const FusedLinear& fused) {
  constexpr int64_t kMostKeptScales = 512;
  constexpr Tiling kPair{.tokens = 2, .slabs = 2, .rounds = 2, .stages = 3, .splits = 2};
  constexpr Tiling k8{.tokens = 8, .slabs = 4, .rounds = 2, .stages = 4};
  constexpr Tiling k16{.tokens = 16, .slabs = 4, .rounds = 2, .stages = 3};

  const Linear& op = fused.linear;
  if (tokens_in_run(op) > 2 * k16.tokens || op.weight.scales.cols > kMostKeptScales)
    return bind_gemm<Mxfp4Loader, kManyTokens>(device, fused);
  const int64_t warps = op.x.rows * ceil_div(op.out.cols, kSlabRows);
  if (2 * op.x.rows <= op.experts() && warps < 2 * kFewestWarps * device.multiprocessors)
    return bind_gemm<Mxfp4Loader, kPair>(device, fused);
  return bind_smallest<Mxfp4Loader, k8, k16>(device, fused);
}

}  // namespace

bool fits_streaming_gemm(const FusedLinear& fused) {
  const Linear& op = fused.linear;
  const bool is_few = tokens_in_run(op) <= kSkinnyRows;
  const bool is_bf16 = op.x.dtype == DType::bf16 && are_direct(op.x, op.weight, op.out);
  const bool takes_all = is_few && !op.offsets && op.weight.encoding != kMxfp4;
  const bool holds =
      op.x.rows == 1 && op.x.cols <= kFewestWarps * kWave * kNormRuns * kRunLength && !fused.quantize.x;
  return (is_widened(op) || (is_bf16 && is_few)) && fits_slab_epilogue(fused) &&
         (!fused.rope.out || takes_all) && (!fused.has_prologue() || (takes_all && holds));
}

Kernel prepare_streaming_gemm(const Device& device, const FusedLinear& fused) {
  if (!is_widened(fused.linear)) return prepare_bf16(device, fused);
  const Encoding& encoding = fused.linear.weight.encoding;
  if (encoding.is_integer()) return prepare_integers(device, fused);
  if (encoding == kMxfp4) return prepare_mxfp4(device, fused);
  return encoding.is_grouped() ? prepare_fp8<Fp8Loader<true>>(device, fused)
                               : prepare_fp8<Fp8Loader<false>>(device, fused);
}

}  // namespace tonic::gpu
