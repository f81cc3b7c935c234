// Decode attention with the bits of wgmma.cu.

#include "backend/gpu/cuda/attention/decode_walk.cuh"
#include "backend/gpu/cuda/kernels.h"

namespace tonic::gpu {

// Splitting pays for a few sequences, if a window leaves enough to split. The wider a head, the longer one
// thread block takes to walk it, and so the more waves of clusters are worth their while.
Kernel prepare_wgmma_decoding(const Device& device, const Attention& op) {
  using namespace decoding;
  const int dim = for_padded_dim<64, 128, 256, 512>(op.heads, [](int padded) { return padded; });
  const int waves = std::max(dim / 128, 1);
  const bool is_few =
      teams_of(op) * op.page_table.rows * op.queries * cluster_for(dim) <= waves * device.multiprocessors;
  if (is_few && (op.window == 0 || op.window > 2 * keys_in_block(kMostWgmmaKeys, dim)))
    return prepare_split_attention(device, op);

  // Wide heads have the same blocks in both families.
  static_assert(kWgmmaKeyBlock<256> == kMmaKeyBlock<256>);
  return dim <= 128 ? prepare_walk<kMostWgmmaKeys, 64, 128>(device, op) : prepare_mma_decoding(device, op);
}

}  // namespace tonic::gpu
