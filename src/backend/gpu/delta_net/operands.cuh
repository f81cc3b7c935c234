#pragma once

// How kernels see a DeltaProblem.

#include "backend/gpu/delta_net/problem.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/swiglu.cuh"

namespace tonic::gpu {

constexpr int kChunk = SequenceSpan::kChunk;
constexpr int kTaps = DeltaHeads::kMaxTaps;

// The compiler can see that all lanes have this, and so need not expect them to part at a branch on it.
__device__ __forceinline__ int uniform_wave_index() { return shuffle(wave_index(), 0); }

struct HeadGates {
  float log_decay;
  float strength;
};

struct HeadGatesGrad {
  float d_log_decay;
  float product;  // d_v . update
};

template <class T>
struct DeltaOperands {
  DeltaHeads heads;
  const SequenceSpan* spans;
  const Chunk* chunks;
  const int32_t* counts;
  Matrix<T> projected;
  Matrix<T> raw_gates;
  Matrix<float> states;
  Matrix<T> histories;
  Matrix<T> qkv;
  HeadGates* gates;
  Matrix<T> mixed;

  Matrix<T> updates;
  Matrix<T> d_mixed;
  Matrix<T> d_values;
  Matrix<T> d_keys;
  HeadGatesGrad* d_gates;

  explicit DeltaOperands(const DeltaProblem& problem)
      : heads(problem.op.heads),
        spans(problem.op.spans.data<SequenceSpan>()),
        chunks(problem.op.chunks.data<Chunk>()),
        counts(problem.op.counts.data<int32_t>()),
        projected(problem.op.projected),
        raw_gates(problem.op.gates),
        states(problem.op.states),
        histories(problem.op.histories),
        qkv(problem.qkv),
        gates(problem.gates.data<HeadGates>()),
        mixed(problem.mixed),
        updates(problem.updates),
        d_mixed(problem.d_mixed),
        d_values(problem.d_values),
        d_keys(problem.d_keys),
        d_gates(problem.d_gates.data<HeadGatesGrad>()) {}

  // Call visit(span), or visit(span, the chunk's first position), for this block's share along the grid's
  // height.
  template <class Visit>
  __device__ __forceinline__ void for_my_spans(Visit visit) const {
#pragma unroll 1
    for (int index = blockIdx.y; index < counts[0]; index += gridDim.y) visit(SequenceSpan(spans[index]));
  }

  template <class Visit>
  __device__ __forceinline__ void for_my_chunks(Visit visit) const {
#pragma unroll 1
    for (int index = blockIdx.y; index < counts[1]; index += gridDim.y)
      visit(SequenceSpan(spans[chunks[index].span]), chunks[index].first_position);
  }

  __device__ int64_t index_of(int row, int head) const { return int64_t{row} * heads.value + head; }

  // Of a key head's query (0) or key (1), from one of its value heads.
  __device__ T* d_key_of(int row, int head, int which) const {
    return d_keys[row] + (2 * head + which) * heads.key_dim;
  }

  __device__ T* history(int slot, int position) const {
    return histories[slot] + position % DeltaHeads::kHistoryRows * heads.history_width();
  }

  // An input by its place in a row of history, and its column in `batch`, which has it from the span's first
  // position on. If both sums ended alike, clang would put the two indices in memory to choose between them.
  __device__ const T* input(const SequenceSpan& span, int position, int place, Matrix<T> batch,
                            int column) const {
    return position >= span.first_position ? batch.data + column + span.row_of(position) * batch.cols
                                           : history(span.read_slot, position) + place;
  }

  // Gives the span's slots the inputs that they need to go on, once no kernel has any more to read there. The
  // blocks across the grid share the work. The snapshot comes first, since it may need rows that the span's
  // own slot is about to lose.
  __device__ __forceinline__ void remember(const SequenceSpan& span) const {
    const int channels = heads.convolved_width();
#pragma unroll 1
    for (int place = blockIdx.x * blockDim.x + threadIdx.x; place < channels + 2 * heads.value;
         place += gridDim.x * blockDim.x) {
      const Matrix<T> batch = place < channels ? projected : raw_gates;
      const int column = place < channels ? heads.column_of(place) : place - channels;
      const auto copy_rows = [&](int slot, int end) {
        const int first =
            max(end / kChunk * kChunk + 1 - kTaps, slot == span.read_slot ? span.first_position : 0);
#pragma unroll 1
        for (int start = first; slot >= 0 && start < end; start += kTaps) {
          T values[kTaps];
#pragma unroll
          for (int i = 0; i < kTaps; ++i)
            values[i] = *input(span, min(start + i, end - 1), place, batch, column);
#pragma unroll
          for (int i = 0; i < kTaps; ++i) history(slot, min(start + i, end - 1))[place] = values[i];
        }
      };
      copy_rows(span.snapshot_slot, span.snapshot_position);
      copy_rows(span.write_slot, span.end());
    }
  }
};

// In the stages around the rule, a lane takes four neighbouring elements of a head, or the `count` that there
// are. Those move at once if the heads' sizes are multiples of four.
constexpr int kQuad = 4;
constexpr int kWaveElements = kQuad * kWave;
constexpr int kStageThreads = 128;
constexpr int kStageWaves = kStageThreads / kWave;

using Quad = Floats<kQuad>;

// Where there are none, `source` must still be readable.
template <bool kAligned, class T>
__device__ __forceinline__ Quad load_quad(const T* source, int count) {
  const Quad all = kAligned
                       ? load<kQuad>(source)
                       : each<kQuad>([&](int i) { return static_cast<float>(source[i < count ? i : 0]); });
  return each<kQuad>([&](int i) { return (kAligned ? 0 : i) < count ? all[i] : 0; });
}

template <bool kAligned, class T>
__device__ __forceinline__ void store_quad(T* target, const Quad& x, int count) {
  if (kAligned && count > 0) store(target, x);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (!kAligned && i < count) store(target + i, Floats<1>{x[i]});
  }
}

__device__ __forceinline__ Quad silu(const Quad& x) { return x * sigmoid(x); }

__device__ __forceinline__ Quad silu_slope(const Quad& x) {
  const Quad open = sigmoid(x);
  return open + x * (open - open * open);
}

// Calls build(T, whether quads are aligned).
template <class Build>
Kernel for_quads(const DeltaNet& op, const Build& build) {
  return for_dtype(op.projected.dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<T, Bf16>) {
      if (op.heads.key_dim % kQuad == 0 && op.heads.value_dim % kQuad == 0)
        return build(T{}, std::true_type{});
    }
    return build(T{}, std::false_type{});
  });
}

}  // namespace tonic::gpu
