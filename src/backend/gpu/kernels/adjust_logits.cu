// Penalties, biases, token masks and min_p, with a block for each row of logits.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    adjust_logits(Matrix<T> all_logits, const LogitControls* all_controls, const LogitEdit* edits,
                  Matrix<uint32_t> masks, Matrix<float> all_out) {
  begin_kernel();
  const LogitControls controls = all_controls[blockIdx.x];
  const T* logits = all_logits[blockIdx.x];
  float* out = all_out[blockIdx.x];
  const int vocabulary = all_out.cols;

  // The mask may come first, since an edit leaves minus infinity as it is.
  for_my_columns<N>(vocabulary, [&](int first) {
    const Floats<N> x = load<N>(logits + first);
    const uint32_t allowed = controls.mask < 0 ? ~0U : masks[controls.mask][first / 32] >> first % 32;
    store(out + first, each<N>([&](int i) { return (allowed >> i & 1) != 0 ? x[i] : -INFINITY; }));
  });
  __syncthreads();
  for_my_columns<1>(controls.edits, [&](int index) {
    const LogitEdit edit = edits[controls.first_edit + index];
    const float logit = out[edit.token];
    out[edit.token] = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.offset;
  });
  if (controls.max_gap == kNoLimit) return;

  __syncthreads();
  float best = -INFINITY;
  for_my_columns<N>(vocabulary, [&](int first) {
    for (const float logit : load<N>(out + first).values) best = fmaxf(best, logit);
  });
  const float lowest = block_reduce(best, Max{}, -INFINITY) - controls.max_gap;
  for_my_columns<N>(vocabulary, [&](int first) {
    const Floats<N> x = load<N>(out + first);
    store(out + first, each<N>([&](int i) { return x[i] < lowest ? -INFINITY : x[i]; }));
  });
}

}  // namespace

Kernel prepare(const Device& device, const AdjustLogits& op) {
  return for_packing(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("adjust_logits", device, adjust_logits<T, N>, block_per_row<N>(op.logits), op.logits,
                       op.controls, op.edits, op.masks, op.out);
  });
}

}  // namespace tonic::gpu
