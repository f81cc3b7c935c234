#pragma once

// The factors of a product, as its kernels see them: lines that are walked in steps along the depth. Past the
// end of the depth they read as zeros, and past the last line they repeat it.

#include "backend/gpu/hip/mfma_kernels.h"
#include "backend/gpu/hip/panel.cuh"
#include "backend/gpu/products.cuh"
#include "core/mxfp4.h"

namespace tonic::gpu {

// Some rows of a matrix, as lines. Offsets within them fit 32 bits, which saves a register for each address.
class RowLines {
 public:
  using Held = Chunk;

  template <class T>
  __device__ RowLines(Matrix<T> matrix, int64_t first, int count)
      : first_(reinterpret_cast<const std::byte*>(matrix[first])),
        bytes_(matrix.cols * sizeof(T)),
        count_(count) {}

  __device__ int count() const { return count_; }
  __device__ int steps() const { return (bytes_ + kStepBytes - 1) / kStepBytes; }
  __device__ int whole_steps() const { return bytes_ / kStepBytes; }

  template <bool kWhole>
  __device__ Held fetch(int line, int step, int chunk) const {
    const uint32_t offset = min(line, count_ - 1) * bytes_ + chunk * kChunkBytes;
    const std::byte* source = first_ + step * kStepBytes + offset;
    return kWhole ? load_chunk(source) : load_chunk(source, bytes_ - step * kStepBytes - chunk * kChunkBytes);
  }

  __device__ static Chunk widened(Held held) { return held; }

 private:
  const std::byte* first_;
  int bytes_;
  int count_;
};

// The same for MXFP4 weights, which become bf16 exactly.
class Mxfp4Lines {
 public:
  struct Held {
    uint32_t codes;
    uint32_t exponent;
  };

  __device__ Mxfp4Lines(Matrix<uint8_t> codes, Matrix<uint8_t> exponents, int64_t first, int count)
      : codes_(reinterpret_cast<const uint32_t*>(codes[first])),
        exponents_(exponents[first]),
        chunks_(codes.cols / sizeof(uint32_t)),
        count_(count) {}

  __device__ int count() const { return count_; }
  __device__ int whole_steps() const { return chunks_ / kStepChunks; }

  template <bool kWhole>
  __device__ Held fetch(int line, int step, int chunk) const {
    chunk += step * kStepChunks;
    if (!kWhole && chunk >= chunks_) return {};
    const uint32_t index = min(line, count_ - 1) * chunks_ + chunk;
    return {codes_[index], exponents_[index / (kMxBlock / 8)]};
  }

  // With its magnitude in a float's bits 22 to 24, a code is its value x 2^-126, even if it is subnormal.
  __device__ static Chunk widened(Held held) {
    const auto element = [&](int i) {
      const uint32_t bits = static_cast<int32_t>(held.codes << (28 - 4 * i)) >> 6 & 0x81c00000U;
      return __float_as_uint(__uint_as_float(bits) * 0x1p126F * mx_scale(held.exponent));
    };
    const auto pair = [&](int i) { return halves_of(element(2 * i), element(2 * i + 1), 1); };
    return Chunk{pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  const uint32_t* codes_;
  const uint8_t* exponents_;
  int chunks_;
  int count_;
};

struct Stack {
  MfmaProduct::Factor factor;
  int64_t height;  // Zero if every matrix shares the rows.
};

inline Stack left_of(const MfmaProduct& product) {
  return {product.left,
          product.row_offsets || product.depth_offsets ? 0 : product.left.values.rows / product.matrices};
}

inline Stack right_of(const MfmaProduct& product) {
  return {product.right, product.depth_offsets ? 0 : product.right.values.rows / product.matrices};
}

// A factor whose lines are its rows, stored as T, or as uint8_t for MXFP4. Each matrix is `height` rows on.
template <class T>
struct RowsOf {
  using Element = std::conditional_t<std::is_same_v<T, uint8_t>, Bf16, T>;

  Matrix<T> values;
  Matrix<uint8_t> exponents;
  int64_t height;

  explicit RowsOf(const Stack& stack)
      : values(stack.factor.values), exponents(stack.factor.exponents), height(stack.height) {}

  __device__ auto lines(int matrix, int first, int count) const {
    if constexpr (std::is_same_v<T, uint8_t>) {
      return Mxfp4Lines(values, exponents, matrix * height + first, count);
    } else {
      return RowLines(values, matrix * height + first, count);
    }
  }
};

struct TilePlace {
  int row;
  int col;
};

// This block's tile, in a grid of `rows` by gridDim.x / rows. Tiles are taken in bands of eight rows, a
// column at a time, so a die's 32 blocks read twelve tiles' worth of operands between them.
__device__ __forceinline__ TilePlace my_tile(int rows) {
  constexpr int kBand = 8;
  const int cols = gridDim.x / rows;
  const int block = block_by_die();
  const int first_row = block / (kBand * cols) * kBand;
  const int height = min(kBand, rows - first_row);
  const int in_band = block - first_row * cols;
  return {first_row + in_band % height, in_band / height};
}

}  // namespace tonic::gpu
