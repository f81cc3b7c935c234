// Which tiling of streaming.cuh takes a weight in an integer encoding.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/streaming.cuh"

namespace tonic::gpu::streaming {

namespace {

constexpr Tiling kHeld{.tokens = 1, .slabs = 1, .rounds = 2, .stages = 4, .splits = 4, .holds = true};
constexpr Tiling kPair{.tokens = 2, .slabs = 2, .rounds = 2, .stages = 4, .splits = 4};
constexpr Tiling k8{.tokens = 8, .slabs = 2, .rounds = 2, .stages = 2, .splits = 4};
constexpr Tiling k16{.tokens = 16, .slabs = 2, .rounds = 1, .stages = 3, .splits = 4};
constexpr Tiling kWide32{.tokens = 32, .slabs = 4, .rounds = 1, .stages = 4};

}  // namespace

Kernel prepare_integers(const Device& device, const FusedLinear& fused) {
  const int64_t tokens = tokens_in_run(fused.linear);
  return for_integer_loader(fused.linear.weight.encoding, [&]<class Loader>(std::type_identity<Loader>) {
    if (fused.has_prologue()) return bind_gemm<Loader, kHeld>(device, fused);
    if (tokens > kWide32.tokens && !fused.rope.out) return bind_gemm<Loader, kManyTokens>(device, fused);
    if (tokens > k8.tokens && is_wide(device, fused.linear)) return bind_gemm<Loader, kWide32>(device, fused);
    return bind_smallest<Loader, kPair, k8, k16>(device, fused);
  });
}

}  // namespace tonic::gpu::streaming
