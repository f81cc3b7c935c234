// The library's rotation. A thread takes the same N pairs of kHeadsEach heads of one token, so that it reads
// their angles once. Those pairs are two runs of N elements, half a head apart, so a wave's loads are dense
// in either pairing. Only runs of one element are neighbours instead, if interleaved.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {
namespace {

constexpr int kRopeThreads = 128;
constexpr int kHeadsEach = 2;

template <int N, bool kInterleaved>
__device__ __forceinline__ void rotate_pairs(Floats<N> (&runs)[2], const Floats<N>& cos,
                                             const Floats<N>& sin) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float& low = kInterleaved ? runs[2 * i / N][2 * i % N] : runs[0][i];
    float& high = kInterleaved ? runs[(2 * i + 1) / N][(2 * i + 1) % N] : runs[1][i];
    const float turned_low = fmaf(low, cos[i], -(high * sin[i]));
    high = fmaf(high, cos[i], low * sin[i]);
    low = turned_low;
  }
}

template <class T, int N, bool kInterleaved>
__global__ void __launch_bounds__(kRopeThreads)
    rope(const T* x, HeadLayout layout, Matrix<float> cosines, Matrix<float> sines, const int32_t* positions,
         Matrix<T> out, float direction, int heads, int threads_in_row) {
  begin_kernel();
  const int64_t thread = int64_t{blockIdx.x} * kRopeThreads + threadIdx.x;
  const int64_t row = thread / threads_in_row;
  if (row >= out.rows) return;
  const int half = cosines.cols;
  const int in_row = thread - row * threads_in_row;
  const int first_head = in_row / (half / N) * kHeadsEach;
  const int place = in_row % (half / N) * N;
  constexpr bool kNeighbours = kInterleaved && N == 1;
  const int columns[2] = {kNeighbours ? 2 * place : place, kNeighbours ? 2 * place + 1 : place + half};
  const auto my_angles = [&](const float* table) {
    if constexpr (kInterleaved && N > 1) {
      const Floats<N / 2> of_run[2] = {load<N / 2>(table + columns[0] / 2),
                                       load<N / 2>(table + columns[1] / 2)};
      return each<N>([&](int i) { return of_run[2 * i / N][i % (N / 2)]; });
    } else {
      return load<N>(table + place);
    }
  };

  Stored<T, N> stored[kHeadsEach][2];
#pragma unroll
  for (int i = 0; i < kHeadsEach; ++i) {
    const T* head = x + layout.offset(row, min(first_head + i, heads - 1));
    for (int run = 0; run < 2; ++run)
      stored[i][run] = *reinterpret_cast<const Stored<T, N>*>(head + columns[run]);
  }

  const int64_t position = positions != nullptr ? positions[row] : row % cosines.rows;
  const bool is_in_tables = position >= 0 && position < cosines.rows;
  const Floats<N> cos = my_angles(cosines[is_in_tables ? position : 0]);
  const Floats<N> sin = my_angles(sines[is_in_tables ? position : 0]) * (is_in_tables ? direction : NAN);

#pragma unroll
  for (int i = 0; i < kHeadsEach; ++i) {
    if (first_head + i >= heads) return;
    Floats<N> runs[2] = {stored[i][0].widened(), stored[i][1].widened()};
    rotate_pairs<N, kInterleaved>(runs, cos, sin);
    for (int run = 0; run < 2; ++run) store(out[row] + (first_head + i) * 2 * half + columns[run], runs[run]);
  }
}

}  // namespace

Kernel prepare(const Device& device, const Rope& op) {
  const int64_t dim = 2 * op.cos.cols;
  const int64_t heads = op.out.cols / dim;
  const HeadLayout layout = op.x_layout ? op.x_layout : HeadLayout{op.out.rows, 0, op.out.cols, dim};
  return for_packing<Dtypes::library>(op.out.dtype, op.cos.cols, [&]<class T, int N>(Packing<T, N>) {
    const int64_t threads_in_row = ceil_div(heads, kHeadsEach) * op.cos.cols / N;
    return bind_kernel("rope", device, op.interleaved ? rope<T, N, true> : rope<T, N, false>,
                       {blocks(ceil_div(op.out.rows * threads_in_row, kRopeThreads)), kRopeThreads}, op.x,
                       layout, op.cos, op.sin, op.positions, op.out, op.inverse ? -1.0F : 1.0F, heads,
                       threads_in_row);
  });
}

}  // namespace tonic::gpu
