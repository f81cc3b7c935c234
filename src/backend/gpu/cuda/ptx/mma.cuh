#pragma once

// One warp's products on mma.sync, from padded rows that cp.async brings into shared memory. They walk their
// inner dimension in order, 16 at a time, and so give the same bits as those of wgmma.cuh.

#include "backend/gpu/cuda/ptx/warp_tile.cuh"

namespace tonic::gpu {

// Starts copying 16 bytes, of which those from `count` on become zero.
__device__ __forceinline__ void start_small_copy(void* target, const void* source, int count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(count));
}

__device__ __forceinline__ void commit_small_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last kPending commits.
template <int kPending>
__device__ __forceinline__ void await_small_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Starts filling rows from address(row). Rows from `count` on and columns from `width` on become zero.
template <int kThreads, int kRows, int kDim, class T, class Address>
__device__ __forceinline__ void copy_rows(SharedRow<kDim, T> (&rows)[kRows], int count, int width,
                                          Address address) {
  constexpr int kThreadsInRow = kDim / 8;
  const int column = threadIdx.x % kThreadsInRow * 8;
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / kThreadsInRow) {
    const int row = first + threadIdx.x / kThreadsInRow;
    const int bytes = row < count && column < width ? 16 : 0;
    start_small_copy(rows[row].values + column, address(min(row, count - 1)) + column, bytes);
  }
}

// Runs consume(step, stage) for each step from `first` up to `end`, after a barrier, while load(step, stage)
// fetches the following ones. Copies that were started before the call land with the first step.
template <int kStages, class Load, class Consume>
__device__ __forceinline__ void pipeline(int first, int end, Load load, Consume consume) {
  const auto start = [&](int step) {
    if (step < end) load(step, step % kStages);
    commit_small_copies();
  };
  for (int i = 0; i < kStages - 1; ++i) start(first + i);
  for (int step = first; step < end; ++step) {
    await_small_copies<kStages - 2>();
    __syncthreads();
    start(step + kStages - 1);
    consume(step, step % kStages);
  }
}

// How mma.sync spells the types of its two operands.
template <class T>
struct OperandTypes {
  static constexpr char kText[] = "bf16.bf16";
};

template <>
struct OperandTypes<F16> {
  static constexpr char kText[] = "f16.f16";
};

// The 16 x 8 block of `sums` at (16 m, 8 n) += a b
template <class T = Bf16, class Sums>
__device__ __forceinline__ void add_half_block(Sums& sums, int m, int n, const uint32_t (&a)[4], uint2 b) {
  float* top = &sums.values[2 * m][2 * n];
  float* bottom = &sums.values[2 * m + 1][2 * n];
  asm("mma.sync.aligned.m16n8k16.row.col.f32.%10.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y), "C"(OperandTypes<T>::kText));
}

// The 16 x 16 block of `sums` at (16 m, 16 n) += a b, where b is two 16 x 8 fragments.
template <class T = Bf16, class Sums>
__device__ __forceinline__ void add_block(Sums& sums, int m, int n, const uint32_t (&a)[4],
                                          const uint32_t (&b)[4]) {
  add_half_block<T>(sums, m, 2 * n, a, {b[0], b[1]});
  add_half_block<T>(sums, m, 2 * n + 1, a, {b[2], b[3]});
}

// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_fragments(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row)));
}

__device__ __forceinline__ void load_transposed_fragments(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row)));
}

// In the two products, rows(j, column) is the shared address of eight elements of row j.
template <int kDim, class T>
__device__ __forceinline__ auto rows_from(const SharedRow<kDim, T>* first) {
  return [first](int row, int column) { return first[row].values + column; };
}

template <int kDim, class T>
__device__ __forceinline__ Fragments<16, kDim, T> load_left(const SharedRow<kDim, T>* rows) {
  Fragments<16, kDim, T> left;
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k)
    load_fragments(left.words[0][k], rows[lane_index() % 16].values + 16 * k + lane_index() / 16 * 8);
  return left;
}

// result[i][j] = left[i] . rows[j]
template <int kCols, int kDim, class T, class Rows>
__device__ __forceinline__ WarpTile<16, kCols> dot_rows(const Fragments<16, kDim, T>& left, Rows rows) {
  const int lane = lane_index();
  WarpTile<16, kCols> result{};
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kCols / 16; ++n) {
      uint32_t right[4];
      load_fragments(right, rows(16 * n + lane / 16 * 8 + lane % 8, 16 * k + lane / 8 % 2 * 8));
      add_block<T>(result, 0, n, left.words[0][k], right);
    }
  }
  return result;
}

// sums[i] += the sum over j of T(weights[i][j]) * rows[j]
template <class T = Bf16, int kWidth, int kCols, class Rows>
__device__ __forceinline__ void mix_rows(WarpTile<16, kWidth>& sums, const WarpTile<16, kCols>& weights,
                                         Rows rows) {
  const int lane = lane_index();
  const Fragments<16, kCols, T> left(weights);
#pragma unroll
  for (int k = 0; k < kCols / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kWidth / 16; ++n) {
      uint32_t right[4];
      load_transposed_fragments(right, rows(16 * k + lane % 16, 16 * n + lane / 16 * 8));
      add_block<T>(sums, 0, n, left.words[0][k], right);
    }
  }
}

}  // namespace tonic::gpu
