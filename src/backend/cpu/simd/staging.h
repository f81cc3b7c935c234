#pragma once

// Copies blocks of row-major matrices into scratch in the form that tiles.h reads: a matrix of 32-bit words,
// each one float or two bf16 that are neighbours in the product's depth.
//
// The scratch is written in whole vectors, or whole squares if transposed, with zeros past the block's edge.

#include "backend/cpu/packing.h"
#include "backend/cpu/simd/vectors.h"

namespace tonic::cpu::TONIC_ISA {

// Rows that are a large power of two apart compete for the same few sets of a cache. This is one line more.
template <class T>
constexpr int64_t staggered(int64_t cols) {
  return cols + kCacheLine / sizeof(T);
}

// Which way the product's depth runs in a matrix.
enum class Depth : uint8_t { along_rows, down_columns };

// A block of a matrix of T, seen as words of E.
template <class E, Depth depth, class T>
struct Block {
  View<T> source;
  int64_t rows;
  int64_t cols;

  static constexpr int64_t kWordHeight = depth == Depth::down_columns ? kGroupDepth<E> : 1;
  static constexpr int64_t kWordWidth = depth == Depth::along_rows ? kGroupDepth<E> : 1;

  int64_t word_rows() const { return ceil_div(rows, kWordHeight); }
  int64_t word_cols() const { return ceil_div(cols, kWordWidth); }

  // A block's rows are too short and too far apart for the processor to see the next one coming.
  TONIC_INLINE void prefetch_row(int64_t word_row) const {
    for (int64_t row = word_row * kWordHeight; row < std::min(rows, (word_row + 1) * kWordHeight); ++row) {
      prefetch(source[row], cols);
    }
  }

  TONIC_INLINE Words words(int64_t word_row, int64_t word_col) const {
    const int64_t row = word_row * kWordHeight;
    if (row >= rows) [[unlikely]]
      return Words{};
    const T* first = source[row] + word_col * kWordWidth;
    const int64_t count = cols - word_col * kWordWidth;

    if constexpr (std::is_same_v<E, float>) {
      return Words(load(first, count));
    } else if constexpr (depth == Depth::along_rows) {
      return read_some<Words>(first, count);
    } else {
      const Words below = row + 1 < rows ? Words(load(first + source.stride, count)) : Words{};
      return Words(load(first, count)) >> 16 | below;
    }
  }
};

template <Depth depth = Depth::along_rows, class T, class E>
TONIC_OUT_OF_LINE void stage(View<T> source, int64_t rows, int64_t cols, View<E> target) {
  const Block<E, depth, T> block{source, rows, cols};
  for (int64_t row = 0; row < block.word_rows(); ++row) {
    block.prefetch_row(row + kLanes);
    for (int64_t col = 0; col < block.word_cols(); col += kLanes) {
      write(target[row] + col * kGroupDepth<E>, block.words(row, col));
    }
  }
}

template <Depth depth = Depth::along_rows, class T, class E>
TONIC_OUT_OF_LINE void stage_transposed(View<T> source, int64_t rows, int64_t cols, View<E> target) {
  const Block<E, depth, T> block{source, rows, cols};
  for (int64_t row = 0; row < block.word_rows(); row += kLanes) {
    for (int i = 0; i < kLanes; ++i) block.prefetch_row(row + kLanes + i);
    for (int64_t col = 0; col < block.word_cols(); col += kLanes) {
      Words square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = block.words(row + i, col);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) write(target[col + i] + row * kGroupDepth<E>, square[i]);
    }
  }
}

}  // namespace tonic::cpu::TONIC_ISA
