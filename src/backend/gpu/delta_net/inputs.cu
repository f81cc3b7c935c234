// A DeltaNet's convolution, the norms on its queries and keys, and its gates, with their gradients.
//
// A wave takes one chunk of one head's channels, and slides the filter down the rows. Taps are added in
// order. A norm's squares are added along a lane's four channels, and then up wave_reduce's tree.

#include "backend/gpu/delta_net/operands.cuh"
#include "backend/gpu/kernels/column_sums.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

// The waves across a grid take each key head's queries, then its keys, then the value heads, in parts if need
// be.
TONIC_PORTABLE int parts_of_value(const DeltaHeads& heads) {
  return (heads.value_dim + kWaveElements - 1) / kWaveElements;
}
TONIC_PORTABLE int channel_waves(const DeltaHeads& heads) {
  return 2 * heads.key + heads.value * parts_of_value(heads);
}

__device__ __forceinline__ int my_wave() { return blockIdx.x * kStageWaves + uniform_wave_index(); }

template <class T, bool kAligned>
class LaneChannels {
 public:
  __device__ __forceinline__ LaneChannels(const DeltaOperands<T>& op, Matrix<T> filter) : op_(op) {
    const DeltaHeads& heads = op.heads;
    const int wave = my_wave();
    const int value_wave = wave - 2 * heads.key;
    has_norm = value_wave < 0;
    is_query = wave < heads.key;
    head = has_norm ? wave % heads.key : value_wave / parts_of_value(heads);
    within = lane_index() * kQuad + (has_norm ? 0 : value_wave % parts_of_value(heads) * kWaveElements);
    count = (has_norm ? heads.key_dim : heads.value_dim) - within;
    if (count <= 0) within = 0;
    channel = (has_norm ? wave * heads.key_dim : heads.values_of(head)) + within;
    column = heads.column_of(channel);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const T* own = filter[channel + (i < count ? i : 0)];
      const int missing = kTaps - static_cast<int>(filter.cols);
      const Floats<kTaps> row = missing == 0 ? load<kTaps>(own) : each<kTaps>([&](int tap) {
        return tap < missing ? 0 : static_cast<float>(own[tap - missing]);
      });
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) taps[tap][i] = row[tap];
    }
  }

  // Zero outside the sequence.
  __device__ __forceinline__ Quad input(const SequenceSpan& span, int position) const {
    const int inside = min(max(position, 0), span.end() - 1);
    return load_quad<kAligned>(op_.input(span, inside, channel, op_.projected, column),
                               position == inside ? count : 0);
  }

  __device__ __forceinline__ Quad convolved(const Quad* window) const {
    return each<kQuad>([&](int i) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) sum = fmaf(window[tap][i], taps[tap][i], sum);
      return sum;
    });
  }

  // Of a query's or a key's activated channels, with the norm's epsilon.
  __device__ __forceinline__ static float squares(const Quad& x) {
    return wave_reduce(add_dot(0, x, x), Sum{}) + DeltaNet::kEps;
  }

  __device__ __forceinline__ float norm_factor(float sum) const {
    return rsqrtf(is_query ? sum * op_.heads.key_dim : sum);
  }

  bool has_norm;
  bool is_query;
  int head;  // A key head if it has a norm.
  int within;
  int count;
  int channel;
  int column;
  Quad taps[kTaps];

 private:
  const DeltaOperands<T>& op_;
};

template <class T>
struct GateParameters {
  const T* log_rates;
  const T* step_biases;
  float max_strength;

  explicit GateParameters(const DeltaNet& op)
      : log_rates(op.log_rates.data<T>()),
        step_biases(op.step_biases.data<T>()),
        max_strength(op.max_strength) {}

  __device__ float rate(int head) const { return expf(static_cast<float>(log_rates[head])); }
  __device__ float step(int head, T raw) const {
    return static_cast<float>(raw) + static_cast<float>(step_biases[head]);
  }
};

template <class T>
__device__ __forceinline__ void stage_gates(const DeltaOperands<T>& op, const GateParameters<T>& parameters,
                                            const SequenceSpan& span, int position) {
  const T* raw = op.input(span, position, op.heads.convolved_width(), op.raw_gates, 0);
  for (int head = lane_index(); head < op.heads.value; head += kWave) {
    const float step = parameters.step(head, raw[op.heads.step_column(head)]);
    op.gates[op.index_of(span.staged_row_of(position), head)] = {
        -parameters.rate(head) * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))),
        parameters.max_strength * sigmoid(load<1>(raw + op.heads.strength_column(head)))[0]};
  }
}

// After the channels' waves come kChunk more, each for one row's gates.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kStageThreads)
    delta_inputs(const DeltaOperands<T> op, Matrix<T> filter, const GateParameters<T> parameters) {
  begin_kernel();
  if (const int row = my_wave() - channel_waves(op.heads); row >= 0) {
    return op.for_my_chunks([&](const SequenceSpan& span, int first) {
      if (row < kChunk && first + row < span.end()) stage_gates(op, parameters, span, first + row);
    });
  }
  const LaneChannels<T, kAligned> mine(op, filter);
  op.for_my_chunks([&](const SequenceSpan& span, int first) {
    Quad inputs[kTaps - 1 + kChunk];
#pragma unroll
    for (int i = 0; i < kTaps - 1 + kChunk; ++i) inputs[i] = mine.input(span, first + i + 1 - kTaps);
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      Quad x = silu(mine.convolved(inputs + t));
      if (mine.has_norm) x = x * mine.norm_factor(mine.squares(x));
      store_quad<kAligned>(op.qkv[span.staged_row_of(first + t)] + mine.channel, x,
                           first + t < span.end() ? mine.count : 0);
    }
  });
}

// The gradient of one position's convolution, given its window of inputs.
template <class T, bool kAligned>
__device__ __forceinline__ Quad d_convolved(const DeltaOperands<T>& op, const LaneChannels<T, kAligned>& mine,
                                            int row, const Quad* window) {
  const Quad convolved = mine.convolved(window);
  if (!mine.has_norm) {
    const T* d_value = op.d_values[row] + mine.head * op.heads.value_dim + mine.within;
    return load_quad<kAligned>(d_value, mine.count) * silu_slope(convolved);
  }
  Quad gradient{};
  for (int head = mine.head * op.heads.group(); head < (mine.head + 1) * op.heads.group(); ++head)
    gradient =
        gradient + load_quad<kAligned>(op.d_key_of(row, head, !mine.is_query) + mine.within, mine.count);
  const Quad x = silu(convolved);
  const float squares = mine.squares(x);
  const float along_x = wave_reduce(add_dot(0, gradient, x), Sum{}) / squares;
  return (gradient - x * along_x) * mine.norm_factor(squares) * silu_slope(convolved);
}

// An input's gradient needs those of the next few positions too, so a wave runs on past its chunk. It leaves
// the filter's gradient in the block's row of partials.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kStageThreads)
    delta_inputs_grad(const DeltaOperands<T> op, Matrix<T> filter, Matrix<T> d_projected, float* partials) {
  begin_kernel();
  if (my_wave() >= channel_waves(op.heads)) return;
  const LaneChannels<T, kAligned> mine(op, filter);
  Quad d_taps[kTaps] = {};
  op.for_my_chunks([&](const SequenceSpan& span, int first) {
    Quad window[kTaps];
    Quad gradients[kTaps] = {};
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) window[tap] = mine.input(span, first + tap - kTaps);
#pragma unroll 1
    for (int position = first; position < min(first + kChunk, span.end()) + kTaps - 1; ++position) {
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap)
        window[tap - 1] = window[tap], gradients[tap - 1] = gradients[tap];
      window[kTaps - 1] = mine.input(span, position);
      gradients[kTaps - 1] =
          position < span.end() ? d_convolved(op, mine, span.row_of(position), window) : Quad{};

      Quad d_input{};
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (position < first + kChunk) d_taps[tap] = d_taps[tap] + gradients[kTaps - 1] * window[tap];
        d_input = d_input + gradients[kTaps - 1 - tap] * mine.taps[tap];
      }
      const int finished = position + 1 - kTaps;
      store_quad<kAligned>(d_projected[span.row_of(finished)] + mine.column, d_input,
                           finished >= first ? mine.count : 0);
    }
  });
  float* sums = partials + (int64_t{blockIdx.y} * filter.rows + mine.channel) * filter.cols;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (i < mine.count && tap + filter.cols >= kTaps)
        sums[(i + 1) * filter.cols + tap - kTaps] = d_taps[tap][i];
    }
  }
}

// A block takes every gridDim.x-th row. Its partials are for the rates, and then for the steps' biases.
template <class T>
__global__ void delta_gates_grad(const DeltaOperands<T> op, const GateParameters<T> parameters,
                                 Matrix<T> d_raw, float* partials) {
  begin_kernel();
  const DeltaHeads& heads = op.heads;
  for (int head = threadIdx.x; head < heads.value; head += blockDim.x) {
    float d_log_rate = 0;
    float d_step_bias = 0;
    for (int row = blockIdx.x; row < d_raw.rows; row += gridDim.x) {
      const auto [log_decay, strength] = op.gates[op.index_of(row, head)];
      const auto [d_log_decay, product] = op.d_gates[op.index_of(row, head)];
      const Floats<1> step{parameters.step(head, op.raw_gates[row][heads.step_column(head)])};
      const Floats<1> d_step = sigmoid(step) * (-d_log_decay * parameters.rate(head));

      // The product is the strength's gradient times its square.
      const float d_strength =
          strength > 0 ? product / strength * (1 - strength / parameters.max_strength) : 0;
      store(d_raw[row] + heads.strength_column(head), Floats<1>{d_strength});
      store(d_raw[row] + heads.step_column(head), d_step);
      d_log_rate += d_log_decay * log_decay;
      d_step_bias += d_step[0];
    }
    partials[2 * blockIdx.x * heads.value + head] = d_log_rate;
    partials[(2 * blockIdx.x + 1) * heads.value + head] = d_step_bias;
  }
}

}  // namespace

void add_delta_inputs(Steps& steps, const Device& device, const DeltaProblem& problem) {
  const DeltaNet& op = problem.op;
  const Grid grid{blocks(ceil_div(channel_waves(op.heads) + kChunk, kStageWaves), problem.chunk_blocks()),
                  kStageThreads};
  steps.add(for_quads(op, [&]<class T>(T, auto aligned) {
    return bind_kernel("delta_inputs", device, delta_inputs<T, aligned()>, grid, problem, op.filter, op);
  }));
}

void add_delta_inputs_grad(Steps& steps, const Device& device, const DeltaProblem& problem) {
  constexpr int64_t kMostPartials = 128;
  const DeltaNet& op = problem.op;
  const DeltaNetGrad& grad = problem.grad;
  const Partials of_filter{std::min(problem.chunk_blocks(), kMostPartials), op.filter.count()};
  const Grid grid{blocks(ceil_div(channel_waves(op.heads), kStageWaves), of_filter.rows), kStageThreads};
  steps.add(for_quads(op, [&]<class T>(T, auto aligned) {
    return in_turn(of_filter.bytes(),
                   {bind_kernel("delta_inputs_grad", device, delta_inputs_grad<T, aligned()>, grid, problem,
                                op.filter, grad.d_projected, Workspace{}),
                    add_partials(device, of_filter, grad.d_filter)});
  }));

  const Partials of_gates{std::min(op.gates.rows, 8 * kMostPartials), op.gates.cols, 0, op.heads.value};
  steps.add(for_dtype(op.gates.dtype, [&]<class T>(T) {
    return in_turn(of_gates.bytes(),
                   {bind_kernel("delta_gates_grad", device, delta_gates_grad<T>,
                                {blocks(of_gates.rows), kWave}, problem, op, grad.d_gates, Workspace{}),
                    add_partials(device, of_gates, grad.d_log_rates, grad.d_step_biases)});
  }));
}

}  // namespace tonic::gpu
