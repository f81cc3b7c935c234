#pragma once

// A GEMM's prologue, the Norm and the Quantize, on one row of bf16, which a block holds in its registers.
//
// The norm's sums alone must follow norm.cu's order. So the row passes through shared memory to as many
// threads as that kernel has, in its runs, and any further threads add zeros.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {

constexpr int kRunLength = 8;
constexpr int kNormRuns = 4;

inline int norm_threads(int64_t width) { return threads_for(ceil_div(width, kNormRuns * kRunLength)); }

// For a kernel that has just those threads.
constexpr int kMostNormThreads = 512;

inline bool fits_input_row(const Tensor& x) {
  return x.dtype == DType::bf16 && x.cols % kRunLength == 0 && norm_threads(x.cols) <= kMostNormThreads;
}

struct InputRows {
  Matrix<Bf16> x;
  Matrix<Bf16> residual;  // Added before the norm if there is a `sum`, and otherwise after it.
  Matrix<Bf16> sum;
  Matrix<Bf16> normalised;  // Absent without a norm.
  const Bf16* gain;
  const Bf16* bias;
  float gain_offset;
  float eps;
  bool centered;
  int threads;  // Of the norm.

  explicit InputRows(const FusedLinear& op)
      : x(op.pre_norm.x() ? op.pre_norm.x()
          : op.quantize.x ? op.quantize.x
                          : op.linear.x),
        residual(op.pre_norm.residual()),
        sum(op.pre_norm.before.out),
        normalised(op.pre_norm.out()),
        gain(op.pre_norm.norm.gain.data<Bf16>()),
        bias(op.pre_norm.norm.bias.data<Bf16>()),
        gain_offset(op.pre_norm.norm.gain_offset),
        eps(op.pre_norm.norm.eps),
        centered(op.pre_norm.norm.centered),
        threads(norm_threads(x.cols)) {}
};

// Each thread holds up to kRuns runs, and no more than kNormRuns if there is a norm.
template <int kRuns>
class InputRow {
 public:
  using Run = Stored<Bf16, kRunLength>;
  static constexpr int kNormed = std::min(kRuns, kNormRuns);

  // Reads only weights, so it need not wait for earlier kernels.
  __device__ __forceinline__ explicit InputRow(const InputRows& rows) : rows_(rows), width_(rows.x.cols) {
    if (rows.gain != nullptr)
      for_runs<kNormed>([&](int i, int column) { gains_[i] = at(rows.gain, column); });
  }

  // Starts the row's loads.
  __device__ __forceinline__ void fetch(int row) {
    const auto fetch_run = [&](int i, int column) { runs_[i] = at(rows_.x[row], column); };
    if (!rows_.normalised) return for_runs<kRuns>(fetch_run);
    for_runs<kNormed>(fetch_run);
    if (rows_.residual)
      for_runs<kNormed>([&](int i, int column) { residual_[i] = at(rows_.residual[row], column); });
  }

  // Of a fetched row. `scratch` is shared memory for it. One of the row's blocks `stores` the outputs.
  __device__ __forceinline__ void normalise(int row, Bf16* scratch, bool stores) {
    using Values = Floats<kRunLength>;
    for_runs<kNormed>([&](int i, int column) {
      if (rows_.sum) runs_[i] = Run(runs_[i].widened() + residual_[i].widened());
      if (rows_.sum && stores) put(rows_.sum[row], column, runs_[i]);
      put(scratch, column, runs_[i]);
    });
    __syncthreads();

    const float centre =
        rows_.centered ? mean(scratch, [](float sum, const Values& x) { return sum + sum_of(x); }) : 0;
    const float variance =
        mean(scratch, [&](float sum, const Values& x) { return add_dot(sum, x - centre, x - centre); });
    const float factor = rsqrtf(variance + rows_.eps);

    for_runs<kNormed>([&](int i, int column) {
      Values result = (runs_[i].widened() - centre) * factor;
      if (rows_.gain != nullptr) result = result * (gains_[i].widened() + rows_.gain_offset);
      if (rows_.bias != nullptr) result = result + load<kRunLength>(rows_.bias + column);
      if (rows_.residual && !rows_.sum) result = rounded<Bf16>(result) + residual_[i].widened();
      runs_[i] = Run(result);
      if (stores) put(rows_.normalised[row], column, runs_[i]);
    });
  }

  // Both, or only the first if there is no norm.
  __device__ __forceinline__ void take(int row, Bf16* scratch, bool stores) {
    if (rows_.normalised) {
      fetch(row);
      normalise(row, scratch, stores);
      for (int i = kNormed; i < kRuns; ++i) runs_[i] = Run{};  // Frees their registers until here.
    } else {
      fetch(row);
    }
  }

  // Calls visit(column, run).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_runs<kRuns>([&](int i, int column) { visit(column, runs_[i]); });
  }

  // Calls visit(column, run in FP8), and returns the scale.
  template <class Visit>
  __device__ __forceinline__ float quantize(Visit visit) const {
    float abs_max = 0;
    for_each([&](int, const Run& run) {
      for (const float value : run.widened().values) abs_max = fmaxf(abs_max, fabsf(value));
    });
    const float scale = fp8_scale(block_reduce(abs_max, Max{}));

    // One step of refinement gives the rounded quotient, as it does within a division.
    const float inverse = 1 / scale;
    const auto quotient = [&](float x) { return fmaf(fmaf(x * inverse, -scale, x), inverse, x * inverse); };
    for_each([&](int column, const Run& run) {
      const Floats<kRunLength> x = run.widened();
      const Floats<kRunLength> q = each<kRunLength>([&](int i) { return quotient(x[i]); });
      visit(column, make_uint2(pack_fp8(q[0], q[1], q[2], q[3]), pack_fp8(q[4], q[5], q[6], q[7])));
    });
    return scale;
  }

 private:
  __device__ static Run at(const Bf16* row, int column) {
    return *reinterpret_cast<const Run*>(row + column);
  }
  __device__ static void put(Bf16* row, int column, Run run) { *reinterpret_cast<Run*>(row + column) = run; }

  template <int kCount, class Visit>
  __device__ __forceinline__ void for_runs(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = (i * blockDim.x + threadIdx.x) * kRunLength;
      if (column >= width_) break;
      visit(i, column);
    }
  }

  // add(sum, run) over the row.
  template <class Add>
  __device__ __forceinline__ float mean(const Bf16* row, Add add) const {
    float sum = 0;
    if (threadIdx.x < rows_.threads) {
#pragma unroll
      for (int i = 0; i < kNormRuns; ++i) {
        const int column = (i * rows_.threads + threadIdx.x) * kRunLength;
        if (column < width_) sum = add(sum, load<kRunLength>(row + column));
      }
    }
    return block_reduce(sum, Sum{}) / width_;
  }

  const InputRows& rows_;
  int width_;
  Run gains_[kNormed];
  Run residual_[kNormed];
  Run runs_[kRuns];
};

}  // namespace tonic::gpu
