// Choosing experts, and moving rows to and from them. Work on a router's logits takes a wave for each token.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/kernels/ranking.cuh"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kWaves = 4;

Grid wave_per_token(int64_t tokens) { return {blocks(ceil_div(tokens, kWaves)), kWaves * kWave}; }
__device__ __forceinline__ int64_t my_token() { return int64_t{blockIdx.x} * kWaves + wave_index(); }

// Combines term(i) over i < count, across the wave.
template <class Combine, class Term>
__device__ __forceinline__ auto across_wave(int count, Combine combine, Term term) {
  decltype(term(0)) result{};
  for (int i = lane_index(); i < count; i += kWave) result = combine(result, term(i));
  return wave_reduce(result, combine);
}

// One token's softmax over all the experts.
template <class T>
class Softmax {
 public:
  __device__ Softmax(const T* logits, int experts) : logits_(logits), experts_(experts) {
    largest_ = logit(index_of(best_after(0)));
    sum_ = across_wave(experts, Sum{}, [&](int expert) { return unnormalised(expert); });
  }

  __device__ float unnormalised(int expert) const { return expf(logit(expert) - largest_); }
  __device__ float sum() const { return sum_; }
  __device__ float operator[](int expert) const { return unnormalised(expert) / sum_; }

  __device__ uint64_t best_after(uint64_t previous) const {
    return across_wave(experts_, Max{},
                       [&](int expert) { return rank_after(previous, rank_of(logit(expert), expert)); });
  }

 private:
  __device__ float logit(int expert) const { return static_cast<float>(logits_[expert]); }

  const T* logits_;
  int experts_;
  float largest_;
  float sum_;
};

// For one token, by a wave. Each lane reads back only what it wrote.
template <class T>
__device__ __forceinline__ void choose_experts(const Softmax<T>& softmax, int active, bool renormalise,
                                               int32_t* experts, float* weights) {
  float chosen_sum = 0;
  uint64_t rank = 0;
  for (int j = 0; j < active; ++j) {
    rank = softmax.best_after(rank);
    chosen_sum += softmax.unnormalised(index_of(rank));
    if (j % kWave == lane_index()) experts[j] = index_of(rank);
  }
  for (int j = lane_index(); j < active; j += kWave)
    weights[j] = softmax.unnormalised(experts[j]) / (renormalise ? chosen_sum : softmax.sum());
}

template <class T>
__global__ void route(Matrix<T> logits, Matrix<int32_t> experts, Matrix<float> weights, bool renormalise) {
  begin_kernel();
  const int64_t token = my_token();
  if (token >= logits.rows) return;
  choose_experts(Softmax<T>(logits[token], logits.cols), experts.cols, renormalise, experts[token],
                 weights[token]);
}

// A few tokens in one launch. A block dispatches one token, for which it has to route them all, a wave each.
constexpr int kFewTokens = 16;
constexpr int kFewRoutes = 256;

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    route_and_dispatch(Matrix<T> logits, Matrix<int32_t> experts, Matrix<float> weights, bool renormalise,
                       Matrix<T> x, Matrix<int32_t> places, int32_t* offsets, Matrix<T> dispatched) {
  __shared__ int32_t chosen[kFewRoutes];
  __shared__ float chosen_weights[kFewRoutes];
  __shared__ int32_t my_places[kFewRoutes];
  wait_for_earlier_kernels();
  admit_next_kernel();  // Any sooner, and the experts' blocks would crowd round those of earlier products.
  const int token = blockIdx.x;
  const int active = experts.cols;
  const int routes = experts.rows * active;
  if (wave_index() < logits.rows) {
    choose_experts(Softmax<T>(logits[wave_index()], logits.cols), active, renormalise,
                   chosen + wave_index() * active, chosen_weights + wave_index() * active);
  }
  __syncthreads();

  const auto sorted_before = [&](int expert, int route) {
    int count = 0;
    for (int other = 0; other < routes; ++other) count += chosen[other] < expert + (other < route);
    return count;
  };
  for_my_columns<1>(active, [&](int j) {
    const int route = token * active + j;
    experts[token][j] = chosen[route];
    weights[token][j] = chosen_weights[route];
    places[token][j] = my_places[j] = sorted_before(chosen[route], route);
  });
  if (token == 0)
    for_my_columns<1>(logits.cols + 1, [&](int expert) { offsets[expert] = sorted_before(expert, 0); });
  __syncthreads();
  for_my_columns<N>(x.cols, [&](int column) {
    const Floats<N> values = load<N>(x[token] + column);
    for (int j = 0; j < active; ++j) store(dispatched[my_places[j]] + column, values);
  });
}

template <class T>
__global__ void route_grad(Matrix<T> logits, Matrix<int32_t> experts, Matrix<float> weights,
                           Matrix<float> d_weights, Matrix<T> d_logits, bool renormalise) {
  begin_kernel();
  const int64_t token = my_token();
  if (token >= logits.rows) return;
  const Softmax<T> softmax(logits[token], logits.cols);
  const float mean =
      across_wave(experts.cols, Sum{}, [&](int j) { return weights[token][j] * d_weights[token][j]; });

  for (int expert = lane_index(); expert < logits.cols; expert += kWave) {
    float gradient = renormalise ? 0 : -softmax[expert] * mean;
    for (int j = 0; j < experts.cols; ++j) {
      if (experts[token][j] == expert) gradient = weights[token][j] * (d_weights[token][j] - mean);
    }
    d_logits[token][expert] = static_cast<T>(gradient);
  }
}

template <class T>
__global__ void balance_grad(Matrix<T> logits, const int32_t* counts, const int32_t* targets,
                             const float* scale, Matrix<T> d_logits, float weight) {
  begin_kernel();
  const int64_t token = my_token();
  if (token >= logits.rows) return;
  const Softmax<T> softmax(logits[token], logits.cols);
  const int total = across_wave(logits.cols, Sum{}, [&](int expert) { return counts[expert]; });
  const float mean =
      across_wave(logits.cols, Sum{}, [&](int expert) { return softmax[expert] * counts[expert]; });

  const float factor = targets[token] < 0 ? 0 : weight * *scale / total;
  for (int expert = lane_index(); expert < logits.cols; expert += kWave) {
    d_logits[token][expert] = static_cast<T>(factor * softmax[expert] * (counts[expert] - mean));
  }
}

// A block for each expert. Its waves take consecutive shares of the routes, and count before they place.
__global__ void __launch_bounds__(kMaxThreads)
    sort_routes(const int32_t* experts, int routes, int32_t* places, int32_t* offsets) {
  begin_kernel();
  const int expert = blockIdx.x;
  const int steps = ceil_div(routes, blockDim.x);
  const auto route_at = [&](int step) { return (wave_index() * steps + step) * kWave + lane_index(); };
  const auto expert_at = [&](int step) {
    return route_at(step) < routes ? experts[route_at(step)] : INT_MAX;
  };
  int lower = 0;
  int mine = 0;
#pragma unroll 8
  for (int step = 0; step < steps; ++step) {
    lower += expert_at(step) < expert;
    mine += expert_at(step) == expert;
  }
  const int offset = block_reduce(lower, Sum{});
  if (threadIdx.x == 0) offsets[expert] = offset;

  int next = shuffle(offset + block_prefix_sum(mine) - mine, 0);
  for (int step = 0; step < steps; ++step) {
    const bool is_mine = expert_at(step) == expert;
    const uint64_t lanes = ballot(is_mine);
    if (is_mine) places[route_at(step)] = next + __popcll(lanes & ((uint64_t{1} << lane_index()) - 1));
    next += __popcll(lanes);
  }
}

// A block for each expert.
__global__ void __launch_bounds__(kMaxThreads)
    count_routes(Matrix<int32_t> experts, const int32_t* targets, const int32_t* earlier, int32_t* counts) {
  begin_kernel();
  int count = 0;
  for_my_columns<1>(experts.rows, [&](int token) {
    for (int j = 0; j < experts.cols; ++j) count += targets[token] >= 0 && experts[token][j] == blockIdx.x;
  });
  count = block_reduce(count, Sum{});
  if (threadIdx.x == 0) counts[blockIdx.x] = count + (earlier == nullptr ? 0 : earlier[blockIdx.x]);
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads) dispatch(Matrix<T> x, Matrix<int32_t> places, Matrix<T> out) {
  begin_kernel();
  const int token = blockIdx.x;
  for_my_columns<N>(x.cols, [&](int column) {
    const Floats<N> values = load<N>(x[token] + column);
    for (int j = 0; j < places.cols; ++j) store(out[places[token][j]] + column, values);
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    combine(Matrix<T> routes, Matrix<int32_t> places, Matrix<float> weights, Matrix<T> out) {
  begin_kernel();
  const int token = blockIdx.x;
  for_my_columns<N>(out.cols, [&](int column) {
    Floats<N> sum{};
#pragma unroll 4
    for (int j = 0; j < places.cols; ++j) {
      sum = sum + load<N>(routes[places[token][j]] + column) * (weights ? weights[token][j] : 1);
    }
    store(out[token] + column, sum);
  });
}

// A block for each route.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    combine_grad(Matrix<T> d_out, Matrix<T> routes, Matrix<int32_t> places, const float* weights,
                 Matrix<T> d_routes, float* d_weights) {
  begin_kernel();
  const int route = blockIdx.x;
  const int place = places.data[route];
  float d_weight = 0;
  for_my_columns<N>(d_out.cols, [&](int column) {
    const Floats<N> gradient = load<N>(d_out[route / places.cols] + column);
    d_weight = add_dot(d_weight, gradient, load<N>(routes[place] + column));
    store(d_routes[place] + column, gradient * weights[route]);
  });
  d_weight = block_reduce(d_weight, Sum{});
  if (threadIdx.x == 0) d_weights[route] = d_weight;
}

}  // namespace

Kernel prepare(const Device& device, const Route& op) {
  return for_dtype(op.logits.dtype, [&]<class T>(T) {
    return bind_kernel("top_k_router", device, route<T>, wave_per_token(op.logits.rows), op.logits,
                       op.experts, op.weights, op.renormalise);
  });
}

bool suits(const RouteAndDispatch& op) {
  return op.route.logits.rows <= kFewTokens && op.route.experts.count() <= kFewRoutes;
}

Kernel prepare(const Device& device, const RouteAndDispatch& op) {
  const Route& choice = op.route;
  const Tensor& x = op.dispatch.x;
  return for_packing(x.dtype, x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("route_and_dispatch", device, route_and_dispatch<T, N>,
                       {blocks(x.rows), threads_for(std::max(x.cols / N, x.rows * kWave))}, choice.logits,
                       choice.experts, choice.weights, choice.renormalise, x, op.sort.places, op.sort.offsets,
                       op.dispatch.out);
  });
}

Kernel prepare(const Device& device, const RouteGrad& op) {
  return for_dtype(op.logits.dtype, [&]<class T>(T) {
    return bind_kernel("router_grad", device, route_grad<T>, wave_per_token(op.logits.rows), op.logits,
                       op.experts, op.weights, op.d_weights, op.d_logits, op.renormalise);
  });
}

Kernel prepare(const Device& device, const BalanceGrad& op) {
  return for_dtype(op.logits.dtype, [&]<class T>(T) {
    return bind_kernel("balance_grad", device, balance_grad<T>, wave_per_token(op.logits.rows), op.logits,
                       op.counts, op.targets, op.scale, op.d_logits, op.weight);
  });
}

Kernel prepare(const Device& device, const SortRoutes& op) {
  return bind_kernel("counting_sort", device, sort_routes,
                     {blocks(op.offsets.rows), threads_for(op.experts.count())}, op.experts,
                     op.experts.count(), op.places, op.offsets);
}

Kernel prepare(const Device& device, const CountRoutes& op) {
  return bind_kernel("count_routes", device, count_routes,
                     {blocks(op.counts.cols), threads_for(op.experts.rows)}, op.experts, op.targets,
                     op.earlier, op.counts);
}

Kernel prepare(const Device& device, const Dispatch& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("dispatch", device, dispatch<T, N>, block_per_row<N>(op.x), op.x, op.places, op.out);
  });
}

Kernel prepare(const Device& device, const Combine& op) {
  return for_packing(op.out.dtype, op.out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("combine", device, combine<T, N>, block_per_row<N>(op.out), op.routes, op.places,
                       op.weights, op.out);
  });
}

Kernel prepare(const Device& device, const CombineGrad& op) {
  return for_packing(op.d_out.dtype, op.d_out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("combine_grad", device, combine_grad<T, N>,
                       {blocks(op.places.count()), threads_for(op.d_out.cols / N)}, op.d_out, op.routes,
                       op.places, op.weights, op.d_routes, op.d_weights);
  });
}

}  // namespace tonic::gpu
