#pragma once

// Sampling and the likeliest tokens. Nothing is sorted: every question is a maximum or a sum over the row,
// and top-k and top-p find their thresholds two bits at a time.
//
// RowBlocks stands for the RowBlocks::kBlocks consecutive blocks that take a row, and RowBlocks::reduce() is
// a fixed tree over their threads.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/ranking.cuh"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"
#include "ops/gumbel.h"

namespace tonic::gpu {

template <class T, int N, class RowBlocks>
class LogitRow {
 public:
  __device__ static int index() { return blockIdx.x / RowBlocks::kBlocks; }
  __device__ static int member() {
    return blockIdx.x % RowBlocks::kBlocks * RowBlocks::kThreads + threadIdx.x;
  }

  __device__ explicit LogitRow(Matrix<T> logits) : logits_(logits[index()]), count_(logits.cols) {}

  __device__ float operator[](int token) const { return static_cast<float>(logits_[token]); }

  // Combines term(logit, token) over the row.
  template <class Combine, class Term>
  __device__ auto reduce(Combine combine, Term term) {
    decltype(term(0.0F, 0)) result{};
#pragma unroll 4
    for (int first = member() * N; first < count_; first += RowBlocks::kBlocks * RowBlocks::kThreads * N) {
      const Floats<N> x = load<N>(logits_ + first);
      for (int i = 0; i < N; ++i) result = combine(result, term(x[i], first + i));
    }
    return blocks_.reduce(result, combine);
  }

  // For each ordinal, the sum of weight(logit) over the logits that reach it.
  template <int kCount, class Weight>
  __device__ Floats<kCount> totals(const uint32_t (&thresholds)[kCount], Weight weight) {
    return reduce(Sum{}, [&](float logit, int) {
      const float term = weight(logit);
      return each<kCount>([&](int i) { return ordinal(logit) >= thresholds[i] ? term : 0.0F; });
    });
  }

  // The highest ordinal whose total is at least `wanted`. Bits that T lacks cannot tell two logits apart.
  template <class Weight>
  __device__ uint32_t threshold_for(float wanted, Weight weight) {
    uint32_t threshold = 0;
#pragma unroll 1
    for (int bit = 30; bit >= 32 - 8 * static_cast<int>(sizeof(T)); bit -= 2) {
      const Floats<3> sums =
          totals({threshold | 1U << bit, threshold | 2U << bit, threshold | 3U << bit}, weight);
      for (const float sum : sums.values) threshold += sum >= wanted ? 1U << bit : 0;
    }
    return threshold;
  }

 private:
  const T* logits_;
  int count_;
  RowBlocks blocks_;
};

template <class Row>
__device__ int draw(Row& row, const SamplingControls& controls) {
  const int likeliest =
      index_of(row.reduce(Max{}, [](float logit, int token) { return rank_of(logit, token); }));
  if (controls.temperature == 0) return likeliest;

  const float largest = row[likeliest];
  const float coldness = 1 / controls.temperature;
  const auto probability = [&](float logit) { return __expf((logit - largest) * coldness); };
  uint32_t threshold = 0;
  if (controls.top_k > 0) threshold = row.threshold_for(controls.top_k, [](float) { return 1.0F; });
  if (controls.top_p < 1) {
    const float wanted = controls.top_p * row.totals({threshold}, probability)[0];
    threshold = max(threshold, row.threshold_for(wanted, probability));
  }
  threshold = min(threshold, ordinal(largest));

  const GumbelNoise noise(controls);
  return index_of(row.reduce(Max{}, [&](float logit, int token) {
    if (ordinal(logit) < threshold) return uint64_t{0};
    return rank_of((logit - largest) / controls.temperature + noise(token), token);
  }));
}

template <class T, int N, class RowBlocks>
__device__ __forceinline__ void sample_row(Matrix<T> logits, const SamplingControls* all_controls,
                                           int32_t* tokens) {
  begin_kernel();
  LogitRow<T, N, RowBlocks> row(logits);
  const SamplingControls controls = all_controls[row.index()];
  const int token = controls.forced_token >= 0 ? controls.forced_token : draw(row, controls);
  if (row.member() == 0) tokens[row.index()] = token;
}

template <class T, int N, class RowBlocks>
__device__ __forceinline__ void list_top_tokens(Matrix<T> logits, const float* log_sums,
                                                const SamplingControls* controls, Matrix<int32_t> tokens,
                                                Matrix<float> logprobs) {
  begin_kernel();
  LogitRow<T, N, RowBlocks> row(logits);
  const int wanted = min(controls[row.index()].top_tokens, static_cast<int>(logits.cols));
  uint64_t previous = 0;
  for (int place = 0; place < wanted; ++place) {
    previous = row.reduce(
        Max{}, [&](float logit, int token) { return rank_after(previous, rank_of(logit, token)); });
    if (row.member() == 0) {
      tokens[row.index()][place] = index_of(previous);
      logprobs[row.index()][place] = row[index_of(previous)] - log_sums[row.index()];
    }
  }
}

}  // namespace tonic::gpu
