// The forward product in plain float arithmetic. A block takes a 64 x 64 tile of the output and a thread 4 x
// 4 of it. Each output walks the inputs in order, in one accumulator.

#include "backend/gpu/kernels.h"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {
namespace {

constexpr int kSide = 16;  // Threads along each side of a tile.
constexpr int kEach = 4;
constexpr int kTile = kSide * kEach;
constexpr int kDepth = 32;

using Panel = float[kDepth][kTile + 1];

template <class T>
__device__ void load_panel(Panel& panel, Matrix<T> source, int64_t first_row, int64_t first_column) {
  for (int i = threadIdx.x; i < kTile * kDepth; i += kSide * kSide) {
    const int64_t row = first_row + i / kDepth;
    const int64_t column = first_column + i % kDepth;
    const bool inside = row < source.rows && column < source.cols;
    panel[i % kDepth][i / kDepth] = inside ? static_cast<float>(source[row][column]) : 0;
  }
}

template <class In, class Out>
__global__ void product(Matrix<In> x, const float* x_scales, Matrix<In> weight, const float* weight_scales,
                        Matrix<Out> out) {
  begin_kernel();
  __shared__ Panel x_panel;
  __shared__ Panel weight_panel;
  const int64_t tiles_in_row = ceil_div(out.cols, kTile);
  const int64_t first_token = blockIdx.x / tiles_in_row * kTile;
  const int64_t first_output = blockIdx.x % tiles_in_row * kTile;
  const int my_token = threadIdx.x / kSide;
  const int my_output = threadIdx.x % kSide;

  float sums[kEach][kEach] = {};
  for (int64_t first = 0; first < x.cols; first += kDepth) {
    __syncthreads();
    load_panel(x_panel, x, first_token, first);
    load_panel(weight_panel, weight, first_output, first);
    __syncthreads();
    for (int k = 0; k < kDepth; ++k) {
      for (int i = 0; i < kEach; ++i) {
        for (int j = 0; j < kEach; ++j) {
          sums[i][j] =
              fmaf(x_panel[k][my_token + i * kSide], weight_panel[k][my_output + j * kSide], sums[i][j]);
        }
      }
    }
  }

  for (int i = 0; i < kEach; ++i) {
    for (int j = 0; j < kEach; ++j) {
      const int64_t token = first_token + my_token + i * kSide;
      const int64_t output = first_output + my_output + j * kSide;
      if (token >= out.rows || output >= out.cols) continue;
      const float sum = sums[i][j];
      out[token][output] =
          static_cast<Out>(x_scales == nullptr ? sum : sum * weight_scales[output] * x_scales[token]);
    }
  }
}

}  // namespace

Kernel prepare(const Device& device, const Linear& op) {
  const Grid grid{blocks(ceil_div(op.out.rows, kTile) * ceil_div(op.out.cols, kTile)), kSide * kSide};
  const auto bind_to_op = [&](auto kernel) {
    return bind("general_product", device, kernel, grid, op.x, op.x_scales, op.weight, op.weight_scales,
                op.out);
  };
  return for_dtype(op.out.dtype, [&]<class T>(T) {
    return op.x_scales ? bind_to_op(product<Fp8, T>) : bind_to_op(product<T, T>);
  });
}

}  // namespace tonic::gpu
