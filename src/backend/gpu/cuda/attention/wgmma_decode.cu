// Decode attention with the bits of wgmma.cu.

#include "backend/gpu/cuda/attention/decode_walk.cuh"
#include "backend/gpu/cuda/kernels.h"

namespace tonic::gpu {

// Splitting pays for a few sequences, if a window leaves enough to split.
Kernel prepare_wgmma_decoding(const Device& device, const Attention& op) {
  using namespace decoding;
  const bool is_few = teams_of(op) * op.page_table.rows * (op.heads.dim / kSlab) <= device.multiprocessors;
  const bool splits = is_few && (op.window == 0 || op.window > 2 * kKeyBlock);
  return splits ? prepare_split_attention(device, op) : prepare_walk<kKeyBlock>(device, op);
}

}  // namespace tonic::gpu
