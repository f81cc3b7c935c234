#pragma once

// A float matrix in one warp's registers, in the layout that mma.sync and wgmma share.

#include "backend/gpu/floats.cuh"

namespace tonic::gpu {

// A thread holds kMyRows of the rows and kMyCols of the columns.
template <int kRows, int kCols>
struct WarpTile {
  static constexpr int kMyRows = kRows / 8;
  static constexpr int kMyCols = kCols / 4;
  static constexpr int kLanesInRow = 4;

  float values[kMyRows][kMyCols];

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
};

// A WarpTile rounded to 16 bits, as the left operand of a product: four words for each 16 x 16 block.
template <int kRows, int kCols, class T = Bf16>
struct Fragments {
  uint32_t words[kRows / 16][kCols / 16][4];

  Fragments() = default;

  __device__ __forceinline__ explicit Fragments(const WarpTile<kRows, kCols>& tile) : Fragments(tile, 0) {}

  template <int kWidth>
  __device__ __forceinline__ Fragments(const WarpTile<kRows, kWidth>& tile, int first_column) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const float* mine = tile.values[i] + first_column / tile.kLanesInRow;
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j)
        words[i / 2][j / 2][j % 2 * 2 + i % 2] = pack_pair<T>(mine[2 * j], mine[2 * j + 1]);
    }
  }
};

// A row in shared memory. The 16 bytes of padding put eight consecutive rows in different banks.
template <int kCols, class T = Bf16>
struct alignas(16) SharedRow {
  T values[kCols + 8];
};

// Writes the first `count` rows and `width` columns to address(row), by way of shared rows that are this
// warp's own, so that each store is 16 bytes.
template <int kRows, int kCols, int kStaged, class T, class Address>
__device__ __forceinline__ void store_rows(const WarpTile<kRows, kCols>& tile, SharedRow<kStaged, T>* staging,
                                           int count, int width, Address address) {
  constexpr int kLanesInRow = kStaged / 8;
  const unsigned lane = opaque(lane_index());
  const int column = lane % kLanesInRow * 8;
#pragma unroll
  for (int done = 0; done < kCols; done += kStaged) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kStaged / 4; j += 2) {
        const float* pair = &tile.values[i][done / 4 + j];
        store(staging[tile.row(i)].values + tile.col(j), Floats<2>{pair[0], pair[1]});
      }
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kRows; first += kWave / kLanesInRow) {
      const int row = first + lane / kLanesInRow;
      if (row < count && done + column < width) {
        *reinterpret_cast<uint4*>(address(row) + done + column) =
            *reinterpret_cast<uint4*>(staging[row].values + column);
      }
    }
  }
}

}  // namespace tonic::gpu
