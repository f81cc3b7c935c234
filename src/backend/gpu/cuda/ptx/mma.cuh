#pragma once

// One warp's products on mma.sync, from rows that cp.async brings into shared memory. They walk their
// inner dimension in order, 16 at a time, and so give the same bits as those of wgmma.cuh.

#include "backend/gpu/cuda/ptx/small_copy.cuh"
#include "backend/gpu/cuda/ptx/warp_tile.cuh"

namespace tonic::gpu {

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

// Four 8 x 8 matrices. Lane l gives the shared address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_fragments(uint32_t (&out)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row));
}

__device__ __forceinline__ void load_transposed_fragments(uint32_t (&out)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row));
}

// From here on, `rows` are like a SharedTile::Part. An operand's lines, whose dot products are wanted, are
// those rows, or their columns if it is transposed.
//
// These load 16 lines from 16 m or 16 n on, at 16 elements from 16 k on.
template <bool kTransposed, class Rows>
__device__ __forceinline__ void load_left(uint32_t (&out)[4], Rows rows, unsigned m, unsigned k) {
  const unsigned lane = lane_index();
  if (!kTransposed) return load_fragments(out, rows.address({lane % 16, lane / 16 * 8}, {16 * m, 16 * k}));
  load_transposed_fragments(out, rows.address({lane / 16 * 8 + lane % 8, lane & 8}, {16 * k, 16 * m}));
}

template <bool kTransposed, class Rows>
__device__ __forceinline__ void load_right(uint32_t (&out)[4], Rows rows, unsigned n, unsigned k) {
  const unsigned lane = lane_index();
  if (!kTransposed)
    return load_fragments(out, rows.address({lane / 16 * 8 + lane % 8, lane & 8}, {16 * n, 16 * k}));
  load_transposed_fragments(out, rows.address({lane % 16, lane / 16 * 8}, {16 * k, 16 * n}));
}

// sums[i][j] += left's line i . right's line j, over kDepth elements. left(words, m, k) is like load_left().
template <class T, int kDepth, bool kRightIsTransposed, int kRows, int kCols, class Left, class Right>
__device__ __forceinline__ void add_products(WarpTile<kRows, kCols>& sums, Left left, Right right) {
#pragma unroll
  for (int k = 0; k < kDepth / 16; ++k) {
    uint32_t a[kRows / 16][4];
#pragma unroll
    for (int m = 0; m < kRows / 16; ++m) left(a[m], m, k);
#pragma unroll
    for (int n = 0; n < kCols / 16; ++n) {
      uint32_t b[4];
      load_right<kRightIsTransposed>(b, right, n, k);
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) add_block<T>(sums, m, n, a[m], b);
    }
  }
}

template <bool kTransposed = false, class Rows>
__device__ __forceinline__ auto left_in_shared(Rows rows) {
  return [rows](uint32_t(&words)[4], int m, int k) { load_left<kTransposed>(words, rows, m, k); };
}

template <int kRows, int kCols, class T>
__device__ __forceinline__ auto left_in_registers(const Fragments<kRows, kCols, T>& held) {
  return [&held](uint32_t(&words)[4], int m, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = held.words[m][k][i];
  };
}

// result[i][j] = left[i] . rows[j]
template <int kCols, int kDim, class T, class Rows>
__device__ __forceinline__ WarpTile<16, kCols> dot_rows(const Fragments<16, kDim, T>& left, Rows rows) {
  WarpTile<16, kCols> result{};
  add_products<T, kDim, false>(result, left_in_registers(left), rows);
  return result;
}

template <class T, int kRows, int kCols, int kDim, class Left, class Rows>
__device__ __forceinline__ WarpTile<kRows, kCols> dot_rows(Left left, Rows rows) {
  WarpTile<kRows, kCols> result{};
  add_products<T, kDim, false>(result, left_in_shared(left), rows);
  return result;
}

// sums[i] += the sum over j of T(weights[i][j]) * rows[j]
template <class T = Bf16, int kRows, int kWidth, int kCols, class Rows>
__device__ __forceinline__ void mix_rows(WarpTile<kRows, kWidth>& sums, const WarpTile<kRows, kCols>& weights,
                                         Rows rows) {
  add_products<T, kCols, true>(sums, left_in_registers(Fragments<kRows, kCols, T>(weights)), rows);
}

}  // namespace tonic::gpu
