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

// Word j of a row's lane i changes places with word i of its lane j.
__device__ __forceinline__ void transpose_in_row(uint32_t (&words)[4], unsigned lane) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const bool is_upper = (lane & bit) != 0;
      const uint32_t received = shuffle_xor(is_upper ? words[low] : words[low + bit], bit);
      words[low] = is_upper ? received : words[low];
      words[low + bit] = is_upper ? words[low + bit] : received;
    }
  }
}

// Writes the first `count` rows and `width` columns to address(row). A row's lanes first trade their pairs,
// so that each store is 16 bytes.
template <int kRows, int kCols, class Address>
__device__ __forceinline__ void store_rows(const WarpTile<kRows, kCols>& tile, int count, int width,
                                           Address address) {
  using T = std::remove_pointer_t<decltype(address(0))>;
  const unsigned lane = opaque(lane_index());
  const int column = lane % tile.kLanesInRow * 8;
#pragma unroll
  for (int i = 0; i < tile.kMyRows; ++i) {
    const int row = i * 8 + lane / tile.kLanesInRow;
    T* target = address(row) + column;
    const int left = row < count ? width - column : 0;
#pragma unroll
    for (int done = 0; done < kCols; done += 32) {
      const float* mine = tile.values[i] + done / tile.kLanesInRow;
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) words[j] = pack_pair<T>(mine[2 * j], mine[2 * j + 1]);
      transpose_in_row(words, lane);
      if (done < left) *reinterpret_cast<uint4*>(target + done) = {words[0], words[1], words[2], words[3]};
    }
  }
}

// A row in shared memory. The 16 bytes of padding put eight consecutive rows in different banks.
template <int kCols, class T = Bf16>
struct alignas(16) SharedRow {
  T values[kCols + 8];
};

// The same by way of shared rows that are this warp's own.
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
