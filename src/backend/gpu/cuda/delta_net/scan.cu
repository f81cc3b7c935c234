// The passes of chunks.cuh that go along a sequence: forwards for the updates and the outputs, and backwards
// for d_v.
//
// A state's columns never meet, so a warp keeps 16 of them in its registers for the whole sequence, as the
// rows of a WarpTile. A block has two such warps, and two more that fetch the chunks to come. Every product
// walks its inner dimension in order. A slot holds each warp's tile as its lanes do.

#include "backend/gpu/cuda/delta_net/chunks.cuh"
#include "backend/gpu/cuda/kernels.h"

namespace tonic::gpu {
namespace {

constexpr int kSlab = 16;
constexpr int kSlabs = 2;  // In a block.
constexpr int kFetchers = 64;
constexpr int kThreads = kSlabs * kWave + kFetchers;
constexpr int kStages = 4;
constexpr int kTriangleWarps = 4;

using Square = WarpTile<kChunk, kChunk>;
using State = WarpTile<kSlab, kMaxKeyDim>;

__device__ __forceinline__ float from_lane(float value, int lane) { return __shfl_sync(~0U, value, lane); }

// A warp takes one head of one chunk. Both sides of a dot product may have their elements in any one order,
// so a lane's operands come straight from 16 bytes of memory.
__global__ void __launch_bounds__(kTriangleWarps* kWave)
    invert_triangles(const ChunkOperands op, TokenTerms* all_terms) {
  __shared__ float couplings[kTriangleWarps][kChunk][kChunk + 4];
  begin_kernel();
  const DeltaHeads& heads = op.heads;
  const int head = blockIdx.x * kTriangleWarps + uniform_wave_index();
  const int mine = lane_index() % kChunk;
  if (head >= heads.value) return;
  op.for_my_chunks([&](const SequenceSpan& span, int first) {
    const int staged = span.staged_row_of(first);
    const int count = span.end() - first;
    const auto terms = [&](int t) { return all_terms + op.index_of(staged + t, head); };
    auto [log_decay, strength] = mine < count ? op.gates[op.index_of(staged + mine, head)] : HeadGates{};

    Square keys{};
    Square scores{};
#pragma unroll
    for (int done = 0; done < kMaxKeyDim; done += 32) {
      const int column = done + lane_index() % 4 * 8;
      const auto fetch = [&](int channel, int half) {
        const bool exists = Square::row(half) < count && column < heads.key_dim;
        return exists ? *reinterpret_cast<const uint4*>(op.qkv[staged + Square::row(half)] + channel + column)
                      : uint4{};
      };
      const int key_head = head / heads.group();
      const uint4 q[] = {fetch(heads.queries_of(key_head), 0), fetch(heads.queries_of(key_head), 1)};
      const uint4 k[] = {fetch(heads.keys_of(key_head), 0), fetch(heads.keys_of(key_head), 1)};
      const auto add_dots = [&](Square& sums, const uint4(&x)[2]) {
        add_block(sums, 0, 0, {x[0].x, x[1].x, x[0].y, x[1].y}, {k[0].x, k[0].y, k[1].x, k[1].y});
        add_block(sums, 0, 0, {x[0].z, x[1].z, x[0].w, x[1].w}, {k[0].z, k[0].w, k[1].z, k[1].w});
      };
      add_dots(keys, k);
      add_dots(scores, q);
    }

#pragma unroll
    for (int distance = 1; distance < kChunk; distance *= 2) {  // Makes it ln d(t).
      const float earlier = from_lane(log_decay, max(mine - distance, 0));
      if (mine >= distance) log_decay += earlier;
    }
    auto& coupling = couplings[wave_index()];
    __syncwarp();
    scores.for_each([&](float& score, int i, int j) {
      const float decay =
          exp_for<Bf16>(from_lane(log_decay, Square::row(i)) - from_lane(log_decay, Square::col(j)));
      coupling[Square::row(i)][Square::col(j)] = keys.values[i][j] * decay;
      score = Square::col(j) <= Square::row(i) ? score * decay : 0;
      if (j % 2 == 1 && Square::row(i) < count)
        store(terms(Square::row(i))->scores + Square::col(j - 1), Floats<2>{scores.values[i][j - 1], score});
    });
    __syncwarp();

    // Forward substitution, with a lane for each column of the inverse.
    float inverse[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      float rest = t == mine ? 1 : 0;
#pragma unroll
      for (int j = 0; j < t; ++j) rest = fmaf(-coupling[t][j], inverse[j], rest);
      inverse[t] = from_lane(strength, t) * rest;
      if (lane_index() < kChunk && t < count) store(terms(t)->inverse + mine, Floats<1>{inverse[t]});
    }
    const float whole = from_lane(log_decay, kChunk - 1);
    if (lane_index() < min(count, kChunk))
      store(&terms(mine)->from_start, Floats<2>{exp_for<Bf16>(log_decay), exp_for<Bf16>(whole - log_decay)});
  });
}

struct Stage {
  SharedRow<kMaxKeyDim> q[kChunk];
  SharedRow<kMaxKeyDim> k[kChunk];
  SharedRow<kSlabs * kSlab> values[kChunk];  // v, or the gradient of `mixed`.
  TokenTerms terms[kChunk];

  __device__ PaddedRows inverse() const { return {terms, terms->inverse}; }
  __device__ PaddedRows scores() const { return {terms, terms->scores}; }

  // This warp's values, with a column for each token.
  __device__ __forceinline__ Square my_values() const {
    uint32_t words[4];
    load_left<true>(words, PaddedRows(values), wave_index(), 0);
    Square tile;
    tile.for_each(
        [&](float& value, int i, int j) { value = half_of_pair<Bf16>(words[i + j / 2 * 2], j % 2); });
    return tile;
  }

  // Multiplies each token's column by one of its terms, and by `sign`.
  __device__ __forceinline__ Square weighted(Square tile, float TokenTerms::*term, float sign = 1) const {
    tile.for_each([&](float& value, int, int j) { value *= sign * (terms[Square::col(j)].*term); });
    return tile;
  }

  __device__ __forceinline__ void decay(State& state) const {
    const float factor = terms[kChunk - 1].from_start;
    state.for_each([&](float& value, int, int) { value *= factor; });
  }
};

// A block's part of a head.
class Slabs {
 public:
  __device__ __forceinline__ Slabs(const ChunkOperands& op, const TokenTerms* terms)
      : op_(op), terms_(terms) {
    const int blocks_in_head = ceil_div(op.heads.value_dim, kSlabs * kSlab);
    head_ = blockIdx.x / blocks_in_head;
    first_ = blockIdx.x % blocks_in_head * kSlabs * kSlab;
  }

  __device__ bool is_mine() const { return warp_ < kSlabs && first_ + warp_ * kSlab < op_.heads.value_dim; }

  // This warp's first, in a row of all the heads' values.
  __device__ int column() const { return head_ * op_.heads.value_dim + first_ + warp_ * kSlab; }

  // Calls consume(first position, stage) on the warps with a slab, for each of a span's chunks. `values`
  // starts at the first staged row's first value.
  template <bool kBackwards, class Consume>
  __device__ __forceinline__ void walk(const SequenceSpan& span, const Bf16* values, int64_t stride,
                                       Consume consume) const {
    const DeltaHeads& heads = op_.heads;
    Stage* stages = &shared_memory<Stage>();
    const int chunks = ceil_div(span.end() - span.begin(), kChunk);
    const auto first_of = [&](int step) {
      return span.begin() + (kBackwards ? chunks - 1 - step : step) * kChunk;
    };
    const Bf16* queries = op_.qkv.data + heads.queries_of(head_ / heads.group());
    const auto fetch = [&](int step, int index) {
      if (warp_ < kSlabs) return;
      Stage& stage = stages[index];
      const int row = span.staged_row_of(first_of(step));
      const int count = span.end() - first_of(step);
      const unsigned thread = threadIdx.x % kFetchers;
      const Bf16* q = queries + row * op_.qkv.cols;
      start_rows_copy<kChunk, 2 * kMaxKeyDim, kFetchers>(stage.q, q, op_.qkv.cols, count, 2 * heads.key_dim,
                                                         thread);
      start_rows_copy<kChunk, 2 * kMaxKeyDim, kFetchers>(stage.k, q + heads.key_width(), op_.qkv.cols, count,
                                                         2 * heads.key_dim, thread);
      start_rows_copy<kChunk, 2 * kSlabs * kSlab, kFetchers>(
          stage.values, values + row * stride + head_ * heads.value_dim + first_, stride, count,
          2 * (heads.value_dim - first_), thread);
      start_rows_copy<kChunk, sizeof(TokenTerms), kFetchers>(stage.terms, terms_ + op_.index_of(row, head_),
                                                             heads.value, count, sizeof(TokenTerms), thread);
    };
    pipeline<kStages>(0, chunks, fetch, [&](int step, int index) {
      if (is_mine()) consume(first_of(step), stages[index]);
    });
    __syncthreads();  // Before the next span's chunks land.
  }

  // Writes a tile that has a column for each token to those tokens' rows, if they are in the batch.
  __device__ __forceinline__ void put(Matrix<Bf16> target, const SequenceSpan& span, int first,
                                      const Fragments<kSlab, kChunk>& tile) const {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      uint32_t pair;
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(pair)
                   : "r"(tile.words[0][0][block]));
      const int position = first + Square::row(block / 2);
      if (position >= span.first_position && position < span.end())
        *reinterpret_cast<uint32_t*>(target[span.row_of(position)] + column() + Square::col(block % 2 * 2)) =
            pair;
    }
  }

  // Calls visit(the four floats in the slot, first column of the tile) for each of this lane's.
  template <class Visit>
  __device__ __forceinline__ void for_slot(int slot, Visit visit) const {
    float* stored = op_.states[slot] + column() * op_.heads.key_dim + lane_index() * 4;
#pragma unroll
    for (int j = 0; j < State::kMyCols; j += 2) {
      if (4 * j < op_.heads.key_dim) visit(stored + j * 2 * kWave, j);
    }
  }

  __device__ __forceinline__ void put_anchor(Bf16* anchors, int row, const State& state) const {
    Bf16* corner = anchors + Anchors::offset(op_.heads, row, column());
#pragma unroll
    for (int i = 0; i < State::kMyRows; ++i) {
#pragma unroll
      for (int j = 0; j < State::kMyCols; j += 2)
        store(corner + State::row(i) * kMaxKeyDim + State::col(j),
              Floats<2>{state.values[i][j], state.values[i][j + 1]});
    }
  }

 private:
  const ChunkOperands& op_;
  const TokenTerms* terms_;
  int warp_ = uniform_wave_index();
  int head_;
  int first_;  // Among the head's values.
};

__global__ void __launch_bounds__(kThreads, 3)
    scan(const ChunkOperands op, const TokenTerms* terms, const Anchors anchors) {
  begin_kernel();
  const Slabs slabs(op, terms);
  op.for_my_spans([&](const SequenceSpan& span) {
    State state{};
    auto& top = state.values[0];
    auto& bottom = state.values[1];
    if (span.begin() > 0 && slabs.is_mine()) {
      slabs.for_slot(span.read_slot, [&](const float* stored, int j) {
        const Floats<4> four = load<4>(stored);
        top[j] = four[0], top[j + 1] = four[1], bottom[j] = four[2], bottom[j + 1] = four[3];
      });
    }
    const auto keep = [&](int slot) {
      slabs.for_slot(slot, [&](float* stored, int j) {
        store(stored, Floats<4>{top[j], top[j + 1], bottom[j], bottom[j + 1]});
      });
    };

    slabs.walk<false>(
        span, op.qkv.data + op.heads.values_of(0), op.qkv.cols, [&](int first, const Stage& stage) {
          span.for_slots_at(first, keep);
          if (op.updates && first > 0 && first % kAnchor == 0)
            slabs.put_anchor(anchors.states, span.row_of(first), state);

          const Fragments<kSlab, kMaxKeyDim> rounded_state(state);
          Square errors =
              stage.weighted(dot_rows<kChunk>(rounded_state, PaddedRows(stage.k)), &TokenTerms::from_start);
          Square mixed =
              stage.weighted(dot_rows<kChunk>(rounded_state, PaddedRows(stage.q)), &TokenTerms::from_start);
          const Square values = stage.my_values();
          errors.for_each([&](float& error, int i, int j) { error = values.values[i][j] - error; });
          const Square updates = dot_rows<kChunk>(Fragments<kSlab, kChunk>(errors), stage.inverse());
          stage.decay(state);
          mix_rows(state, stage.weighted(updates, &TokenTerms::to_end), PaddedRows(stage.k));

          const Fragments<kSlab, kChunk> rounded_updates(updates);
          add_products<Bf16, kChunk, false>(mixed, left_in_registers(rounded_updates), stage.scores());
          slabs.put(op.mixed, span, first, Fragments<kSlab, kChunk>(mixed));
          if (op.updates) slabs.put(op.updates, span, first, rounded_updates);
        });
    if (slabs.is_mine() && span.end() % kChunk == 0) span.for_slots_at(span.end(), keep);
    if (op.states) op.remember(span);
  });
}

// The transpose of each step above. With D at the chunk's end:
//
//   d_v    = inverse^T (d(15, j) D^T k[j] + scores^T d_mixed)
//   next D = d(15) D + the sum over t of d(t) (q[t] d_mixed[t]^T - k[t] d_v[t]^T)
__global__ void __launch_bounds__(kThreads, 3)
    scan_values_grad(const ChunkOperands op, const TokenTerms* terms, const Anchors anchors) {
  begin_kernel();
  const Slabs slabs(op, terms);
  op.for_my_spans([&](const SequenceSpan& span) {
    State d_state{};
    slabs.walk<true>(span, op.d_mixed.data, op.d_mixed.cols, [&](int first, const Stage& stage) {
      const Square d_mixed = stage.my_values();
      Square d_updates = stage.weighted(
          dot_rows<kChunk>(Fragments<kSlab, kMaxKeyDim>(d_state), PaddedRows(stage.k)), &TokenTerms::to_end);
      mix_rows(d_updates, d_mixed, stage.scores());
      Square d_values{};
      mix_rows(d_values, d_updates, stage.inverse());
      stage.decay(d_state);
      mix_rows(d_state, stage.weighted(d_mixed, &TokenTerms::from_start), PaddedRows(stage.q));
      mix_rows(d_state, stage.weighted(d_values, &TokenTerms::from_start, -1), PaddedRows(stage.k));

      slabs.put(op.d_values, span, first, Fragments<kSlab, kChunk>(d_values));
      if (first > 0 && first % kAnchor == 0) slabs.put_anchor(anchors.gradients, span.row_of(first), d_state);
    });
  });
}

}  // namespace

bool suits_chunked_rule(const DeltaNet& op) {
  return op.projected.dtype == DType::bf16 && op.heads.key_dim % 8 == 0 && op.heads.value_dim % kSlab == 0;
}

void add_chunked_rule(Steps& steps, const Device& device, const DeltaProblem& problem,
                      const std::function<void()>& add_outputs) {
  const DeltaHeads& heads = problem.op.heads;
  const Tensor terms = steps.scratch(DType::u8, problem.qkv.rows * heads.value, sizeof(TokenTerms));
  std::array<Tensor, 2> anchors;
  for (Tensor& tensor : anchors)
    tensor =
        steps.scratch(DType::bf16, ceil_div(problem.updates.rows, kAnchor) * heads.value_width(), kMaxKeyDim);
  const Grid grid{blocks(heads.value * ceil_div(heads.value_dim, kSlabs * kSlab), problem.span_blocks()),
                  kThreads, kStages * sizeof(Stage)};

  steps.add(bind_kernel(
      "invert_triangles", device, invert_triangles,
      {blocks(ceil_div(heads.value, kTriangleWarps), problem.chunk_blocks()), kTriangleWarps * kWave},
      problem, terms));
  steps.add(bind_kernel("scan", device, scan, grid, problem, terms, anchors));
  add_outputs();
  if (!problem.updates) return;
  steps.add(bind_kernel("scan_values_grad", device, scan_values_grad, grid, problem, terms, anchors));
  steps.add(prepare_chunk_keys_grad(device, problem, anchors));
}

}  // namespace tonic::gpu
