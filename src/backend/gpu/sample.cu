// Sampling and the likeliest tokens, with a block for each row. Nothing is sorted: every question is a
// maximum or a sum over the row, and top-k and top-p find their thresholds a bit at a time.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/ranks.cuh"
#include "backend/gpu/reduce.cuh"
#include "ops/gumbel.h"

namespace tonic::gpu {
namespace {

template <class T, int N>
class LogitRow {
 public:
  __device__ explicit LogitRow(Matrix<T> logits) : logits_(logits[blockIdx.x]), count_(logits.cols) {}

  __device__ float operator[](int token) const { return static_cast<float>(logits_[token]); }

  // Combines term(logit, token) over the row.
  template <class Combine, class Term>
  __device__ auto reduce(Combine combine, Term term) const {
    decltype(term(0.0F, 0)) result{};
#pragma unroll 4
    for (int first = threadIdx.x * N; first < count_; first += kMaxThreads * N) {
      const Floats<N> x = load<N>(logits_ + first);
      for (int i = 0; i < N; ++i) result = combine(result, term(x[i], first + i));
    }
    return block_reduce(result, combine);
  }

  // The sum of weight(logit) over the logits that reach an ordinal.
  template <class Weight>
  __device__ float total(uint32_t threshold, Weight weight) const {
    return reduce(Sum{},
                  [&](float logit, int) { return ordinal(logit) >= threshold ? weight(logit) : 0.0F; });
  }

  // The highest ordinal whose total() is at least `wanted`. Bits that T lacks cannot tell two logits apart.
  template <class Weight>
  __device__ uint32_t threshold_for(float wanted, Weight weight) const {
    uint32_t threshold = 0;
    for (int bit = 31; bit >= 32 - 8 * static_cast<int>(sizeof(T)); --bit) {
      if (total(threshold | 1U << bit, weight) >= wanted) threshold |= 1U << bit;
    }
    return threshold;
  }

 private:
  const T* logits_;
  int count_;
};

template <class T, int N>
__device__ int draw(const LogitRow<T, N>& row, const SamplingControls& controls) {
  const int likeliest =
      index_of(row.reduce(Max{}, [](float logit, int token) { return rank_of(logit, token); }));
  if (controls.temperature == 0) return likeliest;

  const float largest = row[likeliest];
  const auto tempered = [&](float logit) { return (logit - largest) / controls.temperature; };
  const auto probability = [&](float logit) { return __expf(tempered(logit)); };
  uint32_t threshold = 0;
  if (controls.top_k > 0) threshold = row.threshold_for(controls.top_k, [](float) { return 1.0F; });
  if (controls.top_p < 1) {
    const float wanted = controls.top_p * row.total(threshold, probability);
    threshold = max(threshold, row.threshold_for(wanted, probability));
  }
  threshold = min(threshold, ordinal(largest));

  const GumbelNoise noise(controls);
  return index_of(row.reduce(Max{}, [&](float logit, int token) {
    return ordinal(logit) >= threshold ? rank_of(tempered(logit) + noise(token), token) : 0;
  }));
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    sample(Matrix<T> logits, const SamplingControls* all_controls, int32_t* tokens) {
  begin_kernel();
  const SamplingControls controls = all_controls[blockIdx.x];
  const int token =
      controls.forced_token >= 0 ? controls.forced_token : draw(LogitRow<T, N>(logits), controls);
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    top_tokens(Matrix<T> logits, const float* log_sums, const SamplingControls* controls,
               Matrix<int32_t> tokens, Matrix<float> logprobs) {
  begin_kernel();
  const LogitRow<T, N> row(logits);
  const int wanted = min(controls[blockIdx.x].top_tokens, static_cast<int>(logits.cols));
  uint64_t previous = 0;
  for (int place = 0; place < wanted; ++place) {
    previous = row.reduce(
        Max{}, [&](float logit, int token) { return rank_after(previous, rank_of(logit, token)); });
    if (threadIdx.x == 0) {
      tokens[blockIdx.x][place] = index_of(previous);
      logprobs[blockIdx.x][place] = row[index_of(previous)] - log_sums[blockIdx.x];
    }
  }
}

}  // namespace

Kernel prepare(const Device& device, const Sample& op) {
  return for_packing(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("gumbel_max", device, sample<T, N>, {blocks(op.logits.rows), kMaxThreads}, op.logits,
                       op.controls, op.tokens);
  });
}

Kernel prepare(const Device& device, const TopTokens& op) {
  return for_packing(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("top_tokens", device, top_tokens<T, N>, {blocks(op.logits.rows), kMaxThreads},
                       op.logits, op.log_sums, op.controls, op.tokens, op.logprobs);
  });
}

}  // namespace tonic::gpu
