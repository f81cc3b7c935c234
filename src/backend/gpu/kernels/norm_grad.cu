// The gradient of the RMS and layer norms. With y = x * r * gain, where x has lost its mean if it is centered
// and r = 1 / sqrt(mean(x^2) + eps):
//   d_gain = d_y * x * r        d_x = r * g - r^3 * mean(g * x) * x,  where g = d_y * gain
// and a centered norm also takes d_x's mean, r * mean(g), from it.
//
// Blocks stay resident and take every gridDim.x-th row. Each leaves one row of partials: its sums for d_gain,
// and if centered then those for d_bias. A row's means run along each thread's columns and up block_sums's
// tree.

#include "backend/gpu/kernels/column_sums.cuh"
#include "backend/gpu/kernels/held_row.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kGradRuns = 4;
constexpr int kMostStrips = 8;  // Each strip reads the whole row.

struct RowTerms {
  float centre;
  float r;
  float along_x;     // r^2 * mean(g * x)
  float along_ones;  // mean(g), if centered.
};

// block_reduce's result in fewer shuffles: each quarter of a wave takes over one of the four sums.
__device__ __forceinline__ Floats<4> block_sums(const Floats<4>& x) {
  constexpr int kQuarter = kWave / 4;
  __shared__ float of_wave[4][kSummingThreads / kWave];
  const auto trade = [](float low, float high, int distance) {
    const bool keeps_high = (lane_index() & distance) != 0;
    const uint32_t received = shuffle_xor(std::bit_cast<uint32_t>(keeps_high ? low : high), distance);
    return (keeps_high ? high : low) + std::bit_cast<float>(received);
  };
  const float even = trade(x[0], x[2], 2 * kQuarter);
  const float odd = trade(x[1], x[3], 2 * kQuarter);
  float sum = wave_reduce<kQuarter>(trade(even, odd, kQuarter), Sum{});
  if (blockDim.x > kWave) {
    __syncthreads();  // The last call's readers are done.
    if (lane_index() % kQuarter == 0) of_wave[lane_index() / kQuarter][wave_index()] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (int first = 0; first < kSummingThreads / kWave; first += kQuarter) {
      const int wave = first + lane_index() % kQuarter;
      if (wave < blockDim.x / kWave) sum += of_wave[lane_index() / kQuarter][wave];
    }
    sum = wave_reduce<kQuarter>(sum, Sum{});
  }
  return each<4>(
      [&](int i) { return std::bit_cast<float>(shuffle(std::bit_cast<uint32_t>(sum), i * kQuarter)); });
}

// One pass gives a row's terms. Its sums are taken about a pivot near the mean, so that little cancels.
template <bool kCentered>
class RowTotals {
 public:
  __device__ explicit RowTotals(float pivot) : pivot_(pivot) {}

  template <int N>
  __device__ __forceinline__ void add(const Floats<N>& x, const Floats<N>& g) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = x[i] - pivot_;
      sums_[0] = fmaf(value, value, sums_[0]);
      sums_[1] = fmaf(value, g[i], sums_[1]);
      if constexpr (kCentered) {
        sums_[2] += value;
        sums_[3] += g[i];
      }
    }
  }

  __device__ __forceinline__ RowTerms finish(float one_over_width, float eps) const {
    auto means = block_sums(sums_) * one_over_width;
    RowTerms terms{};
    if constexpr (kCentered) {
      terms.centre = pivot_ + means[2];
      terms.along_ones = means[3];
      means[0] = fmaf(-means[2], means[2], means[0]);
      means[1] = fmaf(-means[2], means[3], means[1]);
    }
    terms.r = rsqrtf(means[0] + eps);
    terms.along_x = terms.r * terms.r * means[1];
    return terms;
  }

 private:
  float pivot_;
  Floats<4> sums_{};  // Of x^2, g * x, and if centered x and g.
};

template <int N, class T>
__device__ __forceinline__ Floats<N> gains_at(const T* gain, float offset, int column) {
  Stored<T, N> gains(Floats<N>{} + 1);
  if (gain != nullptr) gains = *reinterpret_cast<const Stored<T, N>*>(gain + column);
  return gains.widened() + offset;
}

// A thread holds kGradRuns runs of a row and their column sums in registers. At 16 bits this is nearly bound
// by instructions, so a wave's runs are consecutive, which puts their offsets in the instructions themselves.
//
// Where a row is too wide for one block, block (x, y) keeps to strip y and reads the others only for the
// means. The strips' blocks run side by side, so the L2 cache serves those reads.
template <class T, int N, bool kCentered>
__global__ void __launch_bounds__(kSummingThreads)
    held_norm_grad(Matrix<T> d_out, Matrix<T> x, const T* gain, float gain_offset, Matrix<T> addend,
                   Matrix<T> d_x, float* partials, float eps, float one_over_width, int strip_width) {
  begin_kernel();
  const int width = x.cols;
  const int first = blockIdx.y * strip_width;
  const int strip = min(strip_width, width - first);
  const int mine = first + (wave_index() * kGradRuns * kWave + lane_index()) * N;
  const auto for_each_run = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kGradRuns; ++i) {
      if (mine + i * kWave * N < first + strip) visit(i, i * kWave * N);
    }
  };
  // A gain and no addend get their own code, since instructions that are predicated off still take turns.
  const auto for_each_run_apart = [&](auto visit) {
    if (gain != nullptr && !addend) return for_each_run([&](int i, int offset) { visit(i, offset, true); });
    for_each_run([&](int i, int offset) { visit(i, offset, false); });
  };
  const auto my_gains = [&](int offset, bool is_usual) {
    return is_usual ? load<N>(gain + mine + offset) + gain_offset
                    : gains_at<N>(gain, gain_offset, mine + offset);
  };
  const auto stored_at = [](const T* address) { return *reinterpret_cast<const Stored<T, N>*>(address); };

  Floats<N> d_gain[kGradRuns] = {};
  Floats<N> d_bias[kGradRuns] = {};
  for (int row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const int64_t start = int64_t{row} * width;
    const Floats<N> opening = load<N>(x.data + start);
    Stored<T, N> input[kGradRuns];
    Stored<T, N> d_y[kGradRuns];
    Stored<T, N> other[kGradRuns];  // If centered, d_bias has its registers and it is read late.
    for_each_run([&](int i, int offset) {
      input[i] = stored_at(x.data + start + mine + offset);
      d_y[i] = stored_at(d_out.data + start + mine + offset);
      if (!kCentered && addend) other[i] = stored_at(addend.data + start + mine + offset);
    });

    // The mean of a few elements can cost some of a float's bits, which a 16-bit result does not miss.
    float pivot = kCentered ? sum_of(opening) / N : 0;
    if constexpr (kCentered && std::is_same_v<T, float>) {
      float sum = 0;
      for_each_run([&](int i, int) { sum += sum_of(input[i].widened()); });
      pivot = block_reduce(sum, Sum{}) / strip;
    }
    RowTotals<kCentered> totals(pivot);
    for_each_run_apart([&](int i, int offset, bool is_usual) {
      totals.add(input[i].widened(), d_y[i].widened() * my_gains(offset, is_usual));
    });
#pragma unroll 1
    for (int elsewhere = threadIdx.x * N; elsewhere < width - strip; elsewhere += blockDim.x * N) {
      const int column = elsewhere < first ? elsewhere : elsewhere + strip;
      totals.add(load<N>(x.data + start + column),
                 load<N>(d_out.data + start + column) * gains_at<N>(gain, gain_offset, column));
    }
    const RowTerms terms = totals.finish(one_over_width, eps);
    // Any earlier, and the cache would evict some of the next row unread. So it would with more strips.
    if (gridDim.y <= 2) prefetch_rows<kGradRuns>(row + gridDim.x, strip, first, x, d_out, addend);
    const float slope = -terms.r * terms.along_x;
    const float shift = -terms.r * terms.along_ones;

    for_each_run_apart([&](int i, int offset, bool is_usual) {
      const Floats<N> gains = my_gains(offset, is_usual);
      const Floats<N> centred = input[i].widened() - terms.centre;
      const Floats<N> scaled = d_y[i].widened() * terms.r;
      d_gain[i] = each<N>([&](int j) { return fmaf(scaled[j], centred[j], d_gain[i][j]); });
      if constexpr (kCentered) d_bias[i] = d_bias[i] + d_y[i].widened();
      Floats<N> gradient =
          each<N>([&](int j) { return fmaf(scaled[j], gains[j], fmaf(centred[j], slope, shift)); });
      if (!is_usual && addend)
        gradient =
            gradient + (kCentered ? stored_at(addend.data + start + mine + offset) : other[i]).widened();
      store(d_x.data + start + mine + offset, gradient);
    });
  }

  float* sums = partials + int64_t{kCentered ? 2 : 1} * width * blockIdx.x + mine;
  for_each_run([&](int i, int offset) {
    store(sums + offset, d_gain[i]);
    if constexpr (kCentered) store(sums + width + offset, d_bias[i]);
  });
}

// For any other width. It reads the row again on each pass, an element at a time, and sums in its partials.
template <class T, bool kCentered>
__global__ void __launch_bounds__(kSummingThreads)
    streamed_norm_grad(Matrix<T> d_out, Matrix<T> x, const T* gain, float gain_offset, Matrix<T> addend,
                       Matrix<T> d_x, float* partials, float eps, float one_over_width, int width) {
  begin_kernel();
  ColumnSums<1, 0> d_gain(partials, (kCentered ? 2 : 1) * width);
  ColumnSums<1, 0> d_bias(partials + width, 2 * width);
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto g = [&](int column) {
      return load<1>(d_out[row] + column) * gains_at<1>(gain, gain_offset, column);
    };
    float sum = 0;
    if (kCentered) for_my_columns<1>(width, [&](int column) { sum += static_cast<float>(x[row][column]); });
    RowTotals<kCentered> totals(kCentered ? block_reduce(sum, Sum{}) / width : 0);
    for_my_columns<1>(width, [&](int column) { totals.add(load<1>(x[row] + column), g(column)); });
    const RowTerms terms = totals.finish(one_over_width, eps);

    for_my_columns<1>(width, [&](int column) {
      const Floats<1> centred = load<1>(x[row] + column) - terms.centre;
      const Floats<1> d_y = load<1>(d_out[row] + column);
      const Floats<1> gradient = (g(column) - terms.along_ones - centred * terms.along_x) * terms.r;
      store(d_x[row] + column, addend ? gradient + load<1>(addend[row] + column) : gradient);
      d_gain.add(row, 0, column, d_y * (centred * terms.r));
      if (kCentered) d_bias.add(row, 0, column, d_y);
    });
  }
}

// Runs a kernel over `strips` whose threads each take runs of `run` columns, and adds up its partials.
Kernel in_strips(const Device& device, const NormGrad& op, auto kernel, int64_t strips, int run) {
  const int64_t width = op.x.cols;
  const int64_t strip_width = round_up(ceil_div(width, strips), run);
  const int threads = std::min(threads_for(ceil_div(strip_width, kGradRuns * run)), kSummingThreads);
  const int64_t count = std::max<int64_t>(persistent_blocks(device, op.x.rows * strips, threads) / strips, 1);
  const Partials partials{count, (op.centered ? 2 : 1) * width, 0, width};

  std::vector kernels = {bind_kernel(op.centered ? "layer_norm_grad" : "rms_norm_grad", device, kernel,
                                     {blocks(count, strips), threads}, op.d_out, op.x, op.gain,
                                     op.gain ? op.gain_offset : 0.0F, op.addend, op.d_x, Workspace{}, op.eps,
                                     1.0F / width, strip_width)};
  const Tensor summed_bias = op.centered ? op.d_bias : Tensor{};
  if (op.d_gain || summed_bias) kernels.push_back(add_partials(device, partials, op.d_gain, summed_bias));
  if (op.d_bias && !summed_bias) kernels.push_back(prepare(device, BiasGrad{op.d_out, op.d_bias}));
  return in_turn(std::max(partials.bytes(), kernels.back().workspace_bytes), kernels);
}

}  // namespace

Kernel prepare(const Device& device, const NormGrad& op) {
  return for_dtype<Dtypes::library>(op.x.dtype, [&]<class T>(T) {
    constexpr int N = 16 / sizeof(T);
    const int64_t strips = ceil_div(op.x.cols, kSummingThreads * kGradRuns * N);
    if (op.x.cols % N == 0 && strips <= kMostStrips)
      return in_strips(device, op, op.centered ? held_norm_grad<T, N, true> : held_norm_grad<T, N, false>,
                       strips, N);
    return in_strips(device, op, op.centered ? streamed_norm_grad<T, true> : streamed_norm_grad<T, false>, 1,
                     1);
  });
}

}  // namespace tonic::gpu
