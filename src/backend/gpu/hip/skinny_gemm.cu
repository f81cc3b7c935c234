// A Linear with few tokens for each matrix, which is bound by reading the weights. A block is one wave, and
// takes 16 outputs of 16 tokens. The instructions' layout suits row-major operands, so both go straight to
// registers, with 16 KB of weights on their way at any time.
//
// Each output walks the depth in order in one accumulator, through the very instructions that
// tiled_gemm.cu would give it. So the two agree whatever order the matrix core adds in.

#include "backend/gpu/hip/gemm_epilogue.cuh"
#include "backend/gpu/hip/gemm_operands.cuh"

namespace tonic::gpu {
namespace {

constexpr int kStepsAhead = 8;

template <class In, class Lines>
struct Step {
  typename Lines::Held weights[kStepHalves];
  Chunk inputs[kStepHalves];

  template <bool kWhole>
  __device__ __forceinline__ void fetch(const Lines& weight, const RowLines& x, int step) {
#pragma unroll
    for (int half = 0; half < kStepHalves; ++half) {
      weights[half] = weight.template fetch<kWhole>(my_line(), step, half * kQuarters + my_quarter());
      inputs[half] = x.fetch<kWhole>(my_line(), step, half * kQuarters + my_quarter());
    }
  }

  __device__ __forceinline__ void add_to(Sums& sums) const {
#pragma unroll
    for (int half = 0; half < kStepHalves; ++half)
      sums = multiply_add<In>(Lines::widened(weights[half]), inputs[half], sums);
  }
};

template <class In, class Lines>
__device__ __forceinline__ Sums multiply(const Lines& weight, const RowLines& x) {
  Sums sums = {};
  const int whole = x.whole_steps();
  if (whole > 0) {
    // Fetches past the end repeat the last step, which keeps branches out of the loop.
    Step<In, Lines> ring[kStepsAhead];
    const auto fetch = [&](int first, int i) {
      ring[i].template fetch<true>(weight, x, min(first + i, whole - 1));
      keep_order();
    };
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i) fetch(0, i);
    int first = 0;
    for (; first + kStepsAhead < whole; first += kStepsAhead) {
#pragma unroll
      for (int i = 0; i < kStepsAhead; ++i) {
        ring[i].add_to(sums);
        fetch(first + kStepsAhead, i);
      }
    }
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i) {
      if (first + i < whole) ring[i].add_to(sums);
    }
  }
  if (whole < x.steps()) {
    Step<In, Lines> last;
    last.template fetch<false>(weight, x, whole);
    last.add_to(sums);
  }
  return sums;
}

template <class Left, class Right>
__global__ void __launch_bounds__(kWave)
    mfma_skinny_gemm(Left x, Right weight, RowRuns runs, GemmEpilogue output) {
  const TilePlace tile = my_tile(runs.slots());
  const RowRun run = uniform(runs[tile.row]);
  if (run.count == 0) return;
  const int first_col = tile.col * kMfmaLines;
  const Sums sums[] = {multiply<typename Left::Element>(
      weight.lines(run.expert, first_col, min(kMfmaLines, output.cols() - first_col)),
      x.lines(0, run.first, run.count))};
  output.write<Bf16>(sums, run.expert, {run.first + my_line(), 0, run.first + run.count},
                     first_col + 4 * my_quarter());
}

}  // namespace

Kernel prepare_skinny_gemm(const Device& device, const GemmProblem& product) {
  const RowRunsOf runs{product.row_offsets, product.out.rows, kMfmaLines};
  const Grid grid{blocks(runs.slots() * ceil_div(product.out.cols, kMfmaLines)), kWave};
  const auto bind_to = [&]<class Left, class Right>() {
    return bind_kernel("mfma_skinny_gemm", device, mfma_skinny_gemm<Left, Right>, grid, left_of(product),
                       right_of(product), runs, product);
  };
  if (product.right.values.dtype != DType::bf16) return for_encoded_rows(product, bind_to);
  return bind_to.operator()<RowsOf<Bf16>, RowsOf<Bf16>>();
}

}  // namespace tonic::gpu
