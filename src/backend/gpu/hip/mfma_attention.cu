// Flash attention, over the batch or over pages. A block of four waves takes a run of one KV head's packed
// queries: 32 for each wave, or 16 when decoding. Its keys and values take 32 KB of LDS at most, so two
// blocks share a compute unit and one's softmax overlaps the other's products.
//
// A query folds in its keys in blocks of 64, counted from the start of its sequence, in order. A block that
// it cannot see leaves its state exactly as it was, so it does not matter which queries it runs with:
// training, prefill and decode give the same bits.

#include "backend/gpu/hip/attention_tiles.cuh"
#include "backend/gpu/hip/mfma_kernels.h"
#include "backend/gpu/kernels/packed_queries.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kWaves = 4;

// Over the four lanes that share a line.
template <class Combine>
__device__ __forceinline__ float line_reduce(float value, Combine combine) {
  value = combine(value, __uint_as_float(shuffle_xor(__float_as_uint(value), kMfmaLines)));
  return combine(value, __uint_as_float(shuffle_xor(__float_as_uint(value), 2 * kMfmaLines)));
}

// One query's softmax so far. `exponent_scale` turns a score into a power of two.
class RunningSoftmax {
 public:
  // Turns scores into weights relative to the largest so far, and returns what the earlier weights shrink by.
  __device__ __forceinline__ float weigh(BlockScores& scores, float exponent_scale) {
    float largest = largest_;
    scores.update([&](float score, int) { return largest = fmaxf(largest, score), score; });
    largest = line_reduce(largest, Max{});
    const float decay = fast_exp2((largest_ - largest) * exponent_scale);
    const float shift = -largest * exponent_scale;
    largest_ = largest;
    sum_ *= decay;
    scores.update([&](float score, int) {
      const float weight = fast_exp2(fmaf(score, exponent_scale, shift));
      sum_ += weight;
      return weight;
    });
    return decay;
  }

  struct Result {
    float factor;  // For the mixture.
    float log_sum;
  };

  __device__ __forceinline__ Result finish(float exponent_scale, float sink) const {
    const float own = largest_ * exponent_scale;
    const float top = fmaxf(own, sink * kLog2E);
    const float decay = exp2f(own - top);
    const float sum = fmaf(line_reduce(sum_, Sum{}), decay, exp2f(sink * kLog2E - top));
    return {sum == 0 ? 0 : decay / sum, (top + log2f(sum)) * (1 / kLog2E)};
  }

 private:
  float largest_ = -1e30F;  // Finite, for a query that sees nothing in its first block.
  float sum_ = 0;           // Of this lane's weights only.
};

// The next two are where keys and values come from. They are asked for the blocks in order, and
// fetch only the strip of the values that this thread block mixes.
template <class T, int kDim>
class FromBatch {
 public:
  BlockPair<T, Strips<kDim>::kWidth> pair;

  __device__ FromBatch(const AttentionOperands<T>& op, Matrix<T> /*cache*/, const PackedQueries<T>& queries,
                       Span keys)
      : pair(keys, op.heads.dim),
        rows_{op.k.from(op.key_origin(queries.tile), queries.kv_head),
              op.v.from(op.key_origin(queries.tile), queries.kv_head)} {}

  __device__ __forceinline__ void fetch(int block, int strip) {
    pair.fetch(
        block, strip, [&](int which, int position) { return rows_[which][position]; },
        strip == Strips<kDim>::mine());
  }

 private:
  HeadRows<T> rows_[2];
};

// A page's number is fetched a block ahead of its rows.
template <class Cached, int kDim>
class FromPages {
 public:
  BlockPair<Cached, Strips<kDim>::kWidth> pair;

  __device__ FromPages(const AttentionOperands<Bf16>& op, Matrix<Cached> cache,
                       const PackedQueries<Bf16>& queries, Span keys)
      : pair(keys, op.heads.dim),
        cache_(cache),
        heads_(op.heads),
        kv_head_(queries.kv_head),
        pages_(op.page_table + queries.tile.first_page),
        page_(page_of(blocks_holding(keys).first)) {}

  __device__ __forceinline__ void fetch(int block, int strip) {
    const auto row = [&](int which, unsigned position) {
      return cached_head(cache_, heads_.dim, page_, which * heads_.kv + kv_head_, position % kPageTokens);
    };
    pair.fetch(block, strip, row, strip == Strips<kDim>::mine());
    if (Strips<kDim>::is_last(strip)) page_ = page_of(block + 1);
  }

 private:
  __device__ int page_of(int block) const { return pages_[pair.position(block, 0) / kPageTokens]; }

  Matrix<Cached> cache_;
  Heads heads_;
  int kv_head_;
  const int32_t* pages_;
  int page_;
};

template <class T, int kDim>
struct KeysThenValues {
  DottedRows<T, Strips<kDim>::kWidth> keys;
  MixedRows<T, Strips<kDim>::kWidth> values;
};

// A wave has kCount lines in each lane.
template <class T, int kDim, int kCount, template <class, int> class Source, class Cached>
__global__ void __launch_bounds__(kWaves* kWave, 2)
    mfma_attention(const AttentionOperands<T> op, Matrix<Cached> cache) {
  using Head = Strips<kDim>;
  constexpr int kWaveRows = kCount * kMfmaLines;
  auto& shared = shared_memory<KeysThenValues<T, kDim>>();
  const float exponent_scale = op.scale * kLog2E;
  const int wave = uniform(wave_index());

  for_my_queries<kWaves * kWaveRows>(op, [&](const PackedQueries<T>& queries) {
    const auto mine = [&](int i) { return queries.from(wave * kWaveRows + i * kMfmaLines); };
    const bool has_work = mine(0).count() > 0;
    const Span keys = queries.keys_seen(kWaves * kWaveRows);
    const Span my_blocks = has_work ? blocks_holding(mine(0).keys_seen(kWaveRows)) : Span{};
    Source<Cached, kDim> source(op, cache, queries, keys);

    KeptLine<Head::kWidth> kept[kCount];
    BlockScores scores[kCount];
    RunningSoftmax softmax[kCount];
    Mixture<Head::kWidth> mixtures[kCount];
    Head::stream(
        blocks_holding(keys),
        [&](int strip) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) kept[i].load(mine(i).query(my_line()), op.heads.dim, strip);
        },
        [&](int block, int strip) {
          if (source.pair.is_mine()) source.fetch(block, strip);
        },
        [&](int strip) {
          if (!source.pair.is_mine()) return;
          shared.keys.put(source.pair[0]);
          if (strip == Head::mine()) shared.values.put(source.pair[1]);
        },
        [&](int block, int strip) {
          if (block < my_blocks.first || block >= my_blocks.end) return;
          shared.keys.template dot<kCount>(kept, scores, strip);
          if (!Head::is_last(strip)) return;
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            mask_keys(scores[i], op, queries.tile, block, [&](int line) { return mine(i).place(line); });
            mixtures[i].scale(softmax[i].weigh(scores[i], exponent_scale));
          }
          shared.values.template mix<kCount>(scores, mixtures);
        });

    if (!has_work) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [factor, log_sum] = softmax[i].finish(exponent_scale, op.sink(mine(i).head(my_line())));
      mixtures[i].scale(factor);
      if (my_line() < mine(i).count())
        mixtures[i].store(mine(i).output(my_line()), op.heads.dim, Head::mine());
      if (my_quarter() == 0 && Head::mine() == 0) mine(i).report(my_line(), log_sum);
    }
  });
}

template <class T, int kDim, int kCount, template <class, int> class Source, class Cached>
Kernel bind_attention(const Device& device, const AttentionProblem& problem) {
  constexpr bool kDecoding = kCount == 1;
  const dim3 all = packed_blocks(problem, kDecoding ? 1 : Tile::kRows, kWaves * kCount * kMfmaLines);
  return bind_kernel(kDecoding ? "mfma_decode_attention" : "mfma_attention", device,
                     mfma_attention<T, kDim, kCount, Source, Cached>,
                     {Strips<kDim>::spread(all, problem), kWaves * kWave, sizeof(KeysThenValues<T, kDim>)},
                     problem, problem.cache);
}

template <int kDim, class Cached>
Kernel bind_paged_attention(const Device& device, const AttentionProblem& problem) {
  return problem.is_decoding ? bind_attention<Bf16, kDim, 1, FromPages, Cached>(device, problem)
                             : bind_attention<Bf16, kDim, 2, FromPages, Cached>(device, problem);
}

}  // namespace

void add_mfma_attention(Steps& steps, const Device& device, const AttentionProblem& problem) {
  for_mfma_head(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    if (!problem.cache) return steps.add(bind_attention<T, kDim, 2, FromBatch, T>(device, problem));
    steps.add(problem.cache.dtype == DType::fp8 ? bind_paged_attention<kDim, Fp8>(device, problem)
                                                : bind_paged_attention<kDim, Bf16>(device, problem));
  });
}

}  // namespace tonic::gpu
