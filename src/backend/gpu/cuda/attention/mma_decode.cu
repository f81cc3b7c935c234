// Decode attention with the bits of mma.cu.

#include "backend/gpu/cuda/attention/decode_walk.cuh"
#include "backend/gpu/cuda/kernels.h"

namespace tonic::gpu {

Kernel prepare_mma_decoding(const Device& device, const Attention& op) {
  return decoding::prepare_walk<kMostMmaKeys, 64, 128, 256, 512>(device, op);
}

}  // namespace tonic::gpu
