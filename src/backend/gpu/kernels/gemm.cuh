#pragma once

// What the GEMM kernels share.

#include <bit>

#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"
#include "core/integer_codes.h"
#include "core/mxfp4.h"

namespace tonic::gpu {

struct RowRun {
  int expert;
  int first;
  int count;  // Zero for an empty slot.
};

struct RowRunsOf {
  Tensor offsets;  // Absent for a dense product.
  int64_t rows;
  int64_t longest;

  int64_t experts() const { return offsets ? offsets.rows - 1 : 1; }
  int64_t slots() const {
    return offsets ? std::min(rows, experts() + rows / longest) : ceil_div(rows, longest);
  }
};

// Cuts a product's rows into runs that each belong to one expert. The experts' sizes are known only on the
// device, so a grid has a slot for every run that there could be, and the blocks of empty slots leave.
class RowRuns {
 public:
  explicit RowRuns(const RowRunsOf& of)
      : offsets_(of.offsets.data<int32_t>()),
        experts_(of.experts()),
        rows_(of.rows),
        longest_(of.longest),
        slots_(of.slots()) {}

  __device__ bool routed() const { return offsets_ != nullptr; }
  __device__ int slots() const { return slots_; }

  // Empty slots come last. Every lane of the wave must call this together, and the next too.
  __device__ int used_slots() const {
    if (!routed()) return slots_;
    int runs = 0;
    for (int expert = lane_index(); expert < experts_; expert += kWave)
      runs += (offsets_[expert + 1] - offsets_[expert] + longest_ - 1) / longest_;
    return wave_reduce(runs, Sum{});
  }

  __device__ RowRun operator[](int slot) const {
    if (!routed()) return {0, slot * longest_, min(longest_, rows_ - slot * longest_)};
    for (int base = 0; base < experts_; base += kWave) {
      const int expert = base + lane_index();
      const int begin = offsets_[min(expert, experts_)];
      const int end = offsets_[min(expert + 1, experts_)];
      const int runs = (end - begin + longest_ - 1) / longest_;
      const int through_mine = wave_prefix_sum(runs);
      const int owner = __popcll(ballot(through_mine <= slot));
      if (owner < kWave) {
        const int first = shuffle(begin + (slot - (through_mine - runs)) * longest_, owner);
        return {base + owner, first, min(longest_, static_cast<int>(shuffle(end, owner)) - first)};
      }
      slot -= shuffle(through_mine, kWave - 1);
    }
    return {};
  }

 private:
  const int32_t* offsets_;
  int experts_;
  int rows_;
  int longest_;
  int slots_;
};

// The rows of one expert, or all of them in a dense product.
__device__ __forceinline__ RowRun rows_of_expert(const int32_t* offsets, int expert, int rows) {
  return offsets == nullptr ? RowRun{0, 0, rows}
                            : RowRun{expert, offsets[expert], offsets[expert + 1] - offsets[expert]};
}

// An encoded weight as a kernel sees it. It is counted in units of Code and Scale, whatever its dtypes.
template <class Code, class Scale>
struct EncodedMatrix {
  Matrix<Code> codes;
  Matrix<Scale> scales;
  int group_shift;  // A column's scale is at its index shifted by this. Groups are powers of two.

  explicit EncodedMatrix(const EncodedTensor& weight)
      : codes(weight),
        scales(weight.scales),
        group_shift(weight.encoding.is_grouped() ? std::countr_zero<uint64_t>(weight.encoding.record_cols())
                                                 : 31) {
    codes.cols = weight.row_bytes() / sizeof(Code);
    scales.cols = weight.scales.row_bytes() / sizeof(Scale);
  }
};

// A weight in any integer encoding, for the kernels that are compiled once for them all.
struct IntegerMatrix : EncodedMatrix<uint32_t, uint16_t> {
  OctetReader read;

  explicit IntegerMatrix(const EncodedTensor& weight) : EncodedMatrix(weight), read(weight.encoding) {}

  __device__ Octet octet(int64_t row, int index) const { return read(codes[row], scales[row], index); }
  __device__ float operator()(int64_t row, int col) const { return octet(row, col / 8)[col % 8]; }
};

// The same for MXFP4.
struct Mxfp4Matrix : EncodedMatrix<uint32_t, uint8_t> {
  using EncodedMatrix::EncodedMatrix;

  struct Octet {
    uint32_t codes;
    float scale;

    __device__ float operator[](int value) const { return fp4_value(codes >> 4 * value) * scale; }
  };

  __device__ Octet octet(int64_t row, int index) const {
    return {codes[row][index], mx_scale(scales[row][index / (kMxBlock / 8)])};
  }
  __device__ float operator()(int64_t row, int col) const { return octet(row, col / 8)[col % 8]; }
};

// What a Linear does to its sums, with outputs counted through all the experts.
template <class T>
struct LinearEpilogue {
  const float* x_scales;
  const float* weight_scales;
  const T* bias;

  explicit LinearEpilogue(const Linear& op)
      : x_scales(op.x.scales.data<float>()),
        weight_scales(op.weight.row_scales().data<float>()),
        bias(op.bias.data<T>()) {}

  __device__ float operator()(float sum, int64_t token, int64_t output) const {
    if (weight_scales != nullptr) sum *= weight_scales[output];
    if (x_scales != nullptr) sum *= x_scales[token];
    return bias == nullptr ? sum : sum + static_cast<float>(bias[output]);
  }
};

}  // namespace tonic::gpu
