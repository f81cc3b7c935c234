// The gradients of a DeltaNet's queries, keys and decays, once the scans have given the updates and d_v.
//
// With those known nothing is left to do in order, so a block takes one head's tokens from one anchor to the
// next. Let S be the state at its start, D the state's gradient at its end, and d() as in chunks.cuh:
//
//   d_q[t]    =  d(t) S d_mixed[t]    + the sum over j <= t of A[t, j] k[j]
//   recall[t] = -d(t) S d_v[t]        + the sum over j < t  of B[t, j] k[j]
//   write[j]  =  d(63, j) D update[j] + the sum over t of A[t, j] q[t] + B[t, j] k[t]
//   d_k       =  recall + write
//
// where A[t, j] = d(t, j) d_mixed[t] . update[j], and B[t, j] = -d(t, j) d_v[t] . update[j].
//
// Four warps take each of the first three lines, 16 tokens to a warp. They go through the values in slices,
// in order, and then take the queries and keys as one more step of the same pipeline.

#include "backend/gpu/cuda/delta_net/chunks.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

enum Line { kQueries, kRecall, kWrite, kLines };

constexpr int kWarpsInLine = kAnchor / 16;
constexpr int kThreads = kLines * kWarpsInLine * kWave;
constexpr int kSlice = 32;

using Sums = WarpTile<16, kMaxKeyDim>;
using Scores = WarpTile<16, kAnchor>;

union Stage {
  struct {
    SharedRow<kSlice> values[kLines][kAnchor];  // Of d_mixed, d_v and the updates.
    SharedRow<kMaxKeyDim> states[2][kSlice];    // The transposes of S and D.
  } slice;
  struct {
    SharedRow<kMaxKeyDim> q[kAnchor];
    SharedRow<kMaxKeyDim> k[kAnchor];
  } keys;
  float recall[Sums::kMyRows][Sums::kMyCols][kWarpsInLine * kWave];
};

struct Shared {
  Stage stages[2];
  SharedRow<kAnchor> triangles[2][kAnchor];  // A and B.
  float log_decays[kAnchor];                 // ln d(t)
  float products[kLines][kAnchor];           // Of each line's result with q or k.
};

// Over a warp, for two neighbouring values in each lane.
__device__ __forceinline__ Floats<2> running_sums(float first, float second) {
  float sum = first + second;
#pragma unroll
  for (int distance = 1; distance < kWave; distance *= 2) {
    const float earlier = __shfl_up_sync(~0U, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  const float before = __shfl_up_sync(~0U, sum, 1);
  return {(lane_index() > 0 ? before : 0) + first, sum};
}

class KeysGrad {
 public:
  __device__ __forceinline__ KeysGrad(const ChunkOperands& op, const Anchors& anchors,
                                      const SequenceSpan& span, int first)
      : op_(op),
        anchors_(anchors),
        row_(span.row_of(first)),
        count_(span.end() - first),
        has_state_(first > 0) {}

  __device__ __forceinline__ void run() {
    const int slices = ceil_div(op_.heads.value_dim, kSlice);
    Scores scores{};
    pipeline<2>(
        0, slices + 1,
        [&](int step, int stage) {
          step < slices ? fetch_slice(step * kSlice, shared_.stages[stage])
                        : fetch_keys(shared_.stages[stage]);
        },
        [&](int step, int stage) {
          if (step < slices) add_slice(shared_.stages[stage], scores);
        },
        [&] { sum_decays(); });
    apply_decays(scores);
    __syncthreads();
    add_triangles(shared_.stages[slices % 2]);
    finish(shared_.stages[1 - slices % 2]);
  }

 private:
  __device__ int line() const { return warp_ / kWarpsInLine; }
  __device__ int first_token() const { return warp_ % kWarpsInLine * 16; }
  __device__ int token(int i) const { return first_token() + Sums::row(i); }
  __device__ static int head() { return blockIdx.x; }

  __device__ __forceinline__ void fetch_slice(int first, Stage& stage) const {
    const int column = head() * op_.heads.value_dim + first;
    const int width = op_.heads.value_dim - first;
    const unsigned thread = opaque(threadIdx.x);
    const Bf16* source = line() == kQueries  ? op_.d_mixed.data
                         : line() == kRecall ? op_.d_values.data
                                             : op_.updates.data;
    start_rows_copy<kAnchor, 2 * kSlice, kWarpsInLine * kWave>(
        stage.slice.values[line()], source + row_ * op_.updates.cols + column, op_.updates.cols, count_,
        2 * width, thread % (kWarpsInLine * kWave));
    const auto fetch_state = [&](int which, const Bf16* all, int row, bool exists) {
      start_rows_copy<kSlice, 2 * kMaxKeyDim, kThreads>(
          stage.slice.states[which], all + Anchors::offset(op_.heads, row, column), kMaxKeyDim,
          exists ? width : 0, 2 * kMaxKeyDim, thread);
    };
    fetch_state(0, anchors_.states, row_, has_state_);
    fetch_state(1, anchors_.gradients, row_ + kAnchor, count_ > kAnchor);
  }

  __device__ __forceinline__ void fetch_keys(Stage& stage) const {
    const DeltaHeads& heads = op_.heads;
    const Bf16* q = op_.qkv[row_] + heads.queries_of(head() / heads.group());
    start_rows_copy<kAnchor, 2 * kMaxKeyDim, kThreads>(stage.keys.q, q, op_.qkv.cols, count_,
                                                       2 * heads.key_dim, opaque(threadIdx.x));
    start_rows_copy<kAnchor, 2 * kMaxKeyDim, kThreads>(stage.keys.k, q + heads.key_width(), op_.qkv.cols,
                                                       count_, 2 * heads.key_dim, opaque(threadIdx.x));
  }

  __device__ __forceinline__ void sum_decays() const {
    if (warp_ > 0) return;
    const auto own = [&](int t) {
      return t < count_ ? op_.gates[op_.index_of(row_ + t, head())].log_decay : 0;
    };
    store(shared_.log_decays + 2 * lane_index(),
          running_sums(own(2 * lane_index()), own(2 * lane_index() + 1)));
  }

  __device__ __forceinline__ void add_slice(const Stage& stage, Scores& scores) {
    const auto& [values, states] = stage.slice;
    const auto mine = left_in_shared(PaddedRows(values[line()] + first_token()));
    add_products<Bf16, kSlice, true>(sums_, mine, PaddedRows(states[line() == kWrite]));
    if (line() != kWrite) return add_products<Bf16, kSlice, false>(scores, mine, PaddedRows(values[kWrite]));

    // These warps have no scores, and so have time and a register for the sum over the elements of S times D.
    const int thread = threadIdx.x % (kWarpsInLine * kWave);
#pragma unroll
    for (int column = 0; column < kMaxKeyDim; column += 32) {
      const auto at = [&](int which) {
        return load<8>(stage.slice.states[which][thread % kSlice].values + column + thread / kSlice * 8);
      };
      scores.values[0][0] = add_dot(scores.values[0][0], at(0), at(1));
    }
  }

  __device__ __forceinline__ void apply_decays(Scores& scores) {
    const float* logs = shared_.log_decays;
    const float sign = line() == kRecall ? -1 : 1;
    const auto factor = [&](int i) {
      return sign * exp_for<Bf16>(line() == kWrite ? logs[kAnchor - 1] - logs[token(i)] : logs[token(i)]);
    };
    const float factors[] = {factor(0), factor(1)};
    sums_.for_each([&](float& sum, int i, int) { sum *= factors[i]; });
    through_state_ = line() == kWrite ? scores.values[0][0] * exp_for<Bf16>(logs[kAnchor - 1]) : 0;
    if (line() == kWrite) return;

    scores.for_each([&](float& score, int i, int j) {
      const int t = token(i);
      const int other = Scores::col(j);
      if (line() == kRecall && other == t && t < count_)
        op_.d_gates[op_.index_of(row_ + t, head())].product = score;
      score = other < t + (line() == kQueries) ? sign * score * exp_for<Bf16>(logs[t] - logs[other]) : 0;
      if (j % 2 == 1)
        store(shared_.triangles[line()][t].values + other - 1, Floats<2>{scores.values[i][j - 1], score});
    });
  }

  // This lane's share of the dot product of one of its tokens' sums with that token's row.
  __device__ __forceinline__ float partial_dot(const SharedRow<kMaxKeyDim>* rows, int i) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < Sums::kMyCols; j += 2)
      sum = add_dot(sum, Floats<2>{sums_.values[i][j], sums_.values[i][j + 1]},
                    load<2>(rows[token(i)].values + Sums::col(j)));
    return sum;
  }

  __device__ __forceinline__ void add_triangles(const Stage& stage) {
    const auto& [q, k] = stage.keys;
    if (line() == kWrite) {
      through_state_ += partial_dot(k, 0) + partial_dot(k, 1);
#pragma unroll 1
      for (int which = 0; which < 2; ++which) {
        add_products<Bf16, kAnchor, true>(
            sums_, left_in_shared<true>(PaddedRows(shared_.triangles[which], first_token())),
            PaddedRows(which == 0 ? q : k));
      }
    } else {
      add_products<Bf16, kAnchor, true>(
          sums_, left_in_shared(PaddedRows(shared_.triangles[line()] + first_token())), PaddedRows(k));
    }
#pragma unroll
    for (int i = 0; i < Sums::kMyRows; ++i) {
      const float product = wave_reduce<Sums::kLanesInRow>(partial_dot(line() == kQueries ? q : k, i), Sum{});
      if (lane_index() % Sums::kLanesInRow == 0) shared_.products[line()][token(i)] = product;
    }
  }

  // By now through_state_ sums to the gradient of ln(decay) at the next anchor. `spare` is the stage not in
  // use.
  __device__ __forceinline__ void finish(Stage& spare) {
    const int thread = threadIdx.x % (kWarpsInLine * kWave);
    if (line() == kRecall) sums_.for_each([&](float sum, int i, int j) { spare.recall[i][j][thread] = sum; });
    const float at_end = block_reduce(through_state_, Sum{});
    if (line() == kWrite)
      sums_.for_each([&](float& sum, int i, int j) { sum += spare.recall[i][j][thread]; });
    if (line() != kRecall) {
      sums_.for_each([&](float sum, int i, int j) {
        if (j % 2 == 1 && token(i) < count_ && Sums::col(j) < op_.heads.key_dim)
          store(op_.d_key_of(row_ + token(i), head(), line() == kWrite) + Sums::col(j - 1),
                Floats<2>{sums_.values[i][j - 1], sum});
      });
    } else if (first_token() == 0) {
      const auto& products = shared_.products;
      const auto growth = [&](int t) {
        return products[kQueries][t] + products[kRecall][t] - products[kWrite][t];
      };
      const int later = kAnchor - 1 - 2 * lane_index();
      const Floats<2> gradients = running_sums(growth(later), growth(later - 1)) + at_end;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (later - i < count_)
          op_.d_gates[op_.index_of(row_ + later - i, head())].d_log_decay = gradients[i];
      }
    }
    __syncthreads();  // Before the next tokens land.
  }

  const ChunkOperands& op_;
  const Anchors& anchors_;
  Shared& shared_ = shared_memory<Shared>();
  int warp_ = uniform_wave_index();
  int row_;
  int count_;  // Of the sequence's tokens from there on.
  bool has_state_;
  Sums sums_{};
  float through_state_ = 0;
};

// Each block looks at four chunks in a row, of which about one starts at an anchor.
__global__ void __launch_bounds__(kThreads) chunk_keys_grad(const ChunkOperands op, const Anchors anchors) {
  constexpr int kChunks = kAnchor / kChunk;
  begin_kernel();
#pragma unroll 1
  for (int index = blockIdx.y * kChunks; index < op.counts[1];
       index += (index + 1) % kChunks != 0 ? 1 : 1 + (gridDim.y - 1) * kChunks) {
    const auto [span, first] = op.chunks[index];
    if (first % kAnchor == 0) KeysGrad(op, anchors, op.spans[span], first).run();
  }
}

}  // namespace

Kernel prepare_chunk_keys_grad(const Device& device, const DeltaProblem& problem,
                               const std::array<Tensor, 2>& anchors) {
  const Grid grid{blocks(problem.op.heads.value, ceil_div(problem.chunk_blocks(), kAnchor / kChunk)),
                  kThreads, sizeof(Shared)};
  return bind_kernel("chunk_keys_grad", device, chunk_keys_grad, grid, problem, anchors);
}

}  // namespace tonic::gpu
