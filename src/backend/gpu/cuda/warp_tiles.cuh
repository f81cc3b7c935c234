#pragma once

// Tiles for mma.sync: bf16 tiles in shared memory, float tiles in one warp's registers, and the two products
// that attention is made of. Both walk their inner dimension in order, 16 at a time.

#include "backend/gpu/floats.cuh"

namespace tonic::gpu {

constexpr float kLog2E = 1.4426950408889634F;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Starts a copy of kBytes from global memory, or writes zeros without reading if not `present`.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* target, const void* source, bool present) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
                 "r"(present ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(source),
                 "n"(kBytes), "r"(present ? kBytes : 0));
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until the whole block's copies have landed, but for the last kPending committed groups.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncthreads();
}

// One head's row in shared memory. The 16 bytes of padding put eight consecutive rows in different banks.
template <int kDim>
struct alignas(16) SharedRow {
  Bf16 values[kDim + 8];
};

// Starts filling rows [0, kRows) from address(row). Rows from `count` on and columns from `dim` on become
// zero.
template <int kThreads, int kRows, int kDim, class Address>
__device__ __forceinline__ void copy_rows(SharedRow<kDim> (&rows)[kRows], int count, int dim,
                                          Address address) {
  constexpr int kThreadsInRow = kDim / 8;
  const int column = threadIdx.x % kThreadsInRow * 8;
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kThreadsInRow) {
    const int row = first + threadIdx.x / kThreadsInRow;
    copy_async<16>(rows[row].values + column, address(min(row, count - 1)) + column,
                   row < count && column < dim);
  }
}

// A kRows x kCols matrix across a warp. A thread holds kMyRows of its rows and kMyCols of its columns.
template <int kRows, int kCols>
struct WarpTile {
  static constexpr int kMyRows = kRows / 8;
  static constexpr int kMyCols = kCols / 4;
  static constexpr int kLanesInRow = 4;

  float values[kMyRows][kMyCols] = {};

  // Where this thread's values[i][j] lies in the matrix.
  __device__ static int row(int i) { return i * 8 + lane_index() / 4; }
  __device__ static int col(int j) { return j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }

  // Calls visit(value, i, j).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
#pragma unroll
      for (int j = 0; j < kMyCols; ++j) visit(values[i][j], i, j);
    }
  }

  // The 16 x 16 block at (16 m, 16 n) += a b, where b is two 16 x 8 fragments.
  __device__ __forceinline__ void add_block(int m, int n, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* top = &values[2 * m][4 * n + 2 * half];
      float* bottom = &values[2 * m + 1][4 * n + 2 * half];
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
          "{%0,%1,%2,%3};"
          : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
    }
  }
};

// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_fragments(uint32_t (&out)[4], const Bf16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row)));
}

__device__ __forceinline__ void load_transposed_fragments(uint32_t (&out)[4], const Bf16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row)));
}

// result[i][j] = a[i] . b[j]
template <int kRows, int kCols, int kDim>
__device__ __forceinline__ WarpTile<kRows, kCols> dot_rows(const SharedRow<kDim>* a,
                                                           const SharedRow<kDim>* b) {
  const int lane = lane_index();
  WarpTile<kRows, kCols> result;
#pragma unroll
  for (int k = 0; k < kDim; k += 16) {
    uint32_t left[kRows / 16][4];
#pragma unroll
    for (int m = 0; m < kRows / 16; ++m)
      load_fragments(left[m], a[16 * m + lane % 16].values + k + lane / 16 * 8);
#pragma unroll
    for (int n = 0; n < kCols / 16; ++n) {
      uint32_t right[4];
      load_fragments(right, b[16 * n + lane / 16 * 8 + lane % 8].values + k + lane / 8 % 2 * 8);
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) result.add_block(m, n, left[m], right);
    }
  }
  return result;
}

// sums[i] += the sum over j of bf16(weights[i][j]) * rows[j]
template <int kRows, int kCols, int kDim>
__device__ __forceinline__ void mix_rows(WarpTile<kRows, kDim>& sums, const WarpTile<kRows, kCols>& weights,
                                         const SharedRow<kDim>* rows) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < kCols / 16; ++k) {
    uint32_t left[kRows / 16][4];
#pragma unroll
    for (int part = 0; part < kRows / 4; ++part) {
      const float* pair = &weights.values[part / 4 * 2 + part % 2][4 * k + part % 4 / 2 * 2];
      left[part / 4][part % 4] = pack_bf16(pair[0], pair[1]);
    }
#pragma unroll
    for (int n = 0; n < kDim / 16; ++n) {
      uint32_t right[4];
      load_transposed_fragments(right, rows[16 * k + lane % 16].values + 16 * n + lane / 16 * 8);
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) sums.add_block(m, n, left[m], right);
    }
  }
}

// Writes the first `count` rows and `dim` columns to address(row), by way of shared rows that are this warp's
// own, so that each store is 16 bytes.
template <int kRows, int kDim, class Address>
__device__ __forceinline__ void store_rows(WarpTile<kRows, kDim>& tile, SharedRow<kDim>* staging, int count,
                                           int dim, Address address) {
  __syncwarp();
  tile.for_each([&](float value, int i, int j) {
    if (j % 2 == 0) store(staging[tile.row(i)].values + tile.col(j), Floats<2>{value, tile.values[i][j | 1]});
  });
  __syncwarp();
  constexpr int kLanesInRow = kDim / 8;
  const int column = lane_index() % kLanesInRow * 8;
#pragma unroll
  for (int first = 0; first < kRows; first += kWave / kLanesInRow) {
    const int row = first + lane_index() / kLanesInRow;
    if (row < count && column < dim) {
      *reinterpret_cast<uint4*>(address(row) + column) =
          *reinterpret_cast<uint4*>(staging[row].values + column);
    }
  }
}

}  // namespace tonic::gpu
