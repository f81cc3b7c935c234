#pragma once

// The factors of a product, as its kernels see them: lines that are walked in steps along the depth. Past the
// end of the depth they read as zeros, and past the last line they repeat it.

#include "backend/gpu/hip/mfma_kernels.h"
#include "backend/gpu/hip/panel.cuh"
#include "backend/gpu/kernels/gemm.cuh"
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

// The same for encoded weights, which a loader widens to bf16, eight values at a time.
template <class Loader>
class WidenedLines {
 public:
  using Weight = EncodedMatrix<typename Loader::Codes, typename Loader::Scale>;

  struct Held {
    typename Loader::Codes codes;
    decltype(+typename Loader::Scale{}) scale;  // Promoted, since a register holds no less.
  };

  __device__ WidenedLines(const Weight& weight, int64_t first, int count)
      : codes_(weight.codes[first]),
        scales_(weight.scales[first]),
        chunks_(weight.codes.cols),
        groups_(weight.scales.cols),
        shift_(weight.group_shift - 3),
        count_(count) {}

  __device__ int count() const { return count_; }
  __device__ int whole_steps() const { return chunks_ / kStepChunks; }

  template <bool kWhole>
  __device__ Held fetch(int line, int step, int chunk) const {
    chunk += step * kStepChunks;
    if (!kWhole && chunk >= chunks_) return {};
    const uint32_t row = min(line, count_ - 1);
    return {codes_[row * chunks_ + chunk], scales_[row * groups_ + (chunk >> shift_)]};
  }

  __device__ static Chunk widened(Held held) {
    const auto pair = [&](int i) { return Loader::pair(held.codes, held.scale, i); };
    return Chunk{pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  const typename Loader::Codes* codes_;
  const typename Loader::Scale* scales_;
  int chunks_;
  int groups_;
  int shift_;
  int count_;
};

// The same for any integer encoding.
class IntegerLines {
 public:
  using Weight = IntegerMatrix;
  using Held = Octet;

  __device__ IntegerLines(const Weight& weight, int64_t first, int count)
      : codes_(weight.codes[first]),
        scales_(weight.scales[first]),
        words_(weight.codes.cols),
        halves_(weight.scales.cols),
        read_(weight.read),
        count_(count) {}

  __device__ int count() const { return count_; }
  __device__ int whole_steps() const { return read_.octets_in(words_) / kStepChunks; }

  template <bool kWhole>
  __device__ Held fetch(int line, int step, int chunk) const {
    chunk += step * kStepChunks;
    if (!kWhole && chunk >= read_.octets_in(words_)) return {};
    const uint32_t row = min(line, count_ - 1);
    return read_(codes_ + row * words_, scales_ + row * halves_, chunk);
  }

  __device__ static Chunk widened(Held held) {
    const auto pair = [&](int i) { return pack_bf16(held[2 * i], held[2 * i + 1]); };
    return Chunk{pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  const uint32_t* codes_;
  const uint16_t* scales_;
  int words_;
  int halves_;
  OctetReader read_;
  int count_;
};

// Both loaders put a code's sign on a float's, and the rest at the start of its exponent. That gives the
// value times a power of two, even if it is subnormal.
struct Mxfp4Loader {
  using Codes = uint32_t;
  using Scale = uint8_t;

  // Exact, so that the floats need no rounding.
  __device__ static uint32_t pair(Codes codes, uint32_t exponent, int index) {
    const auto element = [&](int i) {
      const uint32_t bits = static_cast<int32_t>(codes << (28 - 4 * i)) >> 6 & 0x81c00000U;
      return __float_as_uint(__uint_as_float(bits) * 0x1p126F * mx_scale(exponent));
    };
    return halves_of(element(2 * index), element(2 * index + 1), 1);
  }
};

struct Fp8Loader {
  using Codes = uint64_t;
  using Scale = float;

  __device__ static uint32_t pair(Codes codes, float scale, int index) {
    const auto element = [&](int i) {
      const uint32_t bits =
          static_cast<int32_t>(static_cast<uint32_t>(codes >> 8 * i) << 24) >> 4 & 0x87f00000U;
      return __uint_as_float(bits) * 0x1p120F * scale;
    };
    return pack_bf16(element(2 * index), element(2 * index + 1));
  }
};

struct Stack {
  GemmProblem::Factor factor;
  int64_t height;  // Zero if every matrix shares the rows.
};

inline Stack left_of(const GemmProblem& product) {
  return {product.left,
          product.row_offsets || product.depth_offsets ? 0 : product.left.values.rows / product.matrices};
}

inline Stack right_of(const GemmProblem& product) {
  return {product.right, product.depth_offsets ? 0 : product.right.values.rows / product.matrices};
}

// A factor whose lines are its rows. Each matrix is `height` rows on.
template <class T>
struct RowsOf {
  using Element = T;

  Matrix<T> values;
  int64_t height;

  explicit RowsOf(const Stack& stack) : values(stack.factor.values), height(stack.height) {}

  __device__ RowLines lines(int matrix, int first, int count) const {
    return {values, matrix * height + first, count};
  }
};

template <class Lines>
struct WidenedRowsOf {
  typename Lines::Weight weight;
  int64_t height;

  explicit WidenedRowsOf(const Stack& stack) : weight(stack.factor.values), height(stack.height) {}

  __device__ Lines lines(int matrix, int first, int count) const {
    return {weight, matrix * height + first, count};
  }
};

// Calls build<Left, Right>() for a GEMM whose right factor is encoded.
template <class Build>
Kernel for_encoded_rows(const GemmProblem& product, const Build& build) {
  if (product.left.values.dtype == DType::fp8) return build.template operator()<RowsOf<Fp8>, RowsOf<Fp8>>();
  if (product.right.values.encoding.is_integer())
    return build.template operator()<RowsOf<Bf16>, WidenedRowsOf<IntegerLines>>();
  if (product.right.values.encoding == kMxfp4)
    return build.template operator()<RowsOf<Bf16>, WidenedRowsOf<WidenedLines<Mxfp4Loader>>>();
  return build.template operator()<RowsOf<Bf16>, WidenedRowsOf<WidenedLines<Fp8Loader>>>();
}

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
