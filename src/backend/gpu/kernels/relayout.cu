// Copies between strided views. A thread moves a run of N elements along the last axis: 16 bytes if the
// target allows it, and otherwise one element. Neighbouring threads follow the axis along which the source is
// densest, so that even a transposition reads whole cache lines.

#include <numeric>

#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {
namespace {

constexpr int kCopyThreads = 256;

struct CopyAxis {
  int64_t extent;
  int64_t source_stride;
  int64_t target_stride;
};

// In runs, with the fastest axis first.
using CopyAxes = std::array<CopyAxis, 4>;

template <class Word, int N>
struct alignas(sizeof(Word) * N) Words {
  Word items[N];
};

// `step` is the source's stride within a run. With `is_whole`, each of its runs is dense and aligned too.
template <class Word, int N>
__global__ void relayout(const Word* source, Word* target, CopyAxes axes, int64_t step, bool is_whole) {
  begin_kernel();
  uint64_t rest = uint64_t{blockIdx.x} * kCopyThreads + threadIdx.x;
#pragma unroll
  for (const CopyAxis& axis : axes) {
    const int64_t index = rest % axis.extent;
    rest /= axis.extent;
    source += index * axis.source_stride;
    target += index * axis.target_stride;
  }
  if (rest > 0) return;

  Words<Word, N> run;
  if (is_whole) {
    run = *reinterpret_cast<const Words<Word, N>*>(source);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) run.items[i] = source[i * step];
  }
  *reinterpret_cast<Words<Word, N>*>(target) = run;
}

bool has_whole_runs(const Tensor& tensor, const Relayout::Sizes& extents, const Relayout::Sizes& strides,
                    int run) {
  int64_t common = std::gcd(tensor.offset / size_of(tensor.dtype), extents[3]);
  for (int axis = 0; axis < 3; ++axis) common = std::gcd(common, extents[axis] > 1 ? strides[axis] : 0);
  return strides[3] == 1 && common % run == 0;
}

template <class Word>
Kernel relayout_of(const Device& device, const Relayout& op) {
  constexpr int N = 16 / sizeof(Word);
  const int run = has_whole_runs(op.target, op.extents, op.target_strides, N) ? N : 1;
  CopyAxes axes;
  for (int i = 0; i < 4; ++i) axes[3 - i] = {op.extents[i], op.source_strides[i], op.target_strides[i]};
  const int64_t step = axes[0].source_stride;
  axes[0] = {axes[0].extent / run, step * run, axes[0].target_stride * run};

  const auto is_dense = [](const CopyAxis& axis) { return axis.extent > 1 && axis.source_stride == 1; };
  if (const auto dense = std::ranges::find_if(axes, is_dense); step > 1 && dense != axes.end())
    std::swap(axes[0], *dense);

  int64_t runs = 1;
  for (const CopyAxis& axis : axes) runs *= axis.extent;
  return bind_kernel("relayout", device, run == N ? relayout<Word, N> : relayout<Word, 1>,
                     {blocks(ceil_div(runs, kCopyThreads)), kCopyThreads}, op.source, op.target, axes, step,
                     has_whole_runs(op.source, op.extents, op.source_strides, run));
}

}  // namespace

Kernel prepare(const Device& device, const Relayout& op) {
  const int64_t bytes = size_of(op.source.dtype);
  if (bytes == 1) return relayout_of<uint8_t>(device, op);
  return bytes == 2 ? relayout_of<uint16_t>(device, op) : relayout_of<uint32_t>(device, op);
}

}  // namespace tonic::gpu
