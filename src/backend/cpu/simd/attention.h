#pragma once

// Attention with a running softmax.
//
// A task takes a block of queries for some heads that share a key head, and leads them through the keys a
// block at a time. Both products add in order as tiles.h does, and a key that a query cannot see adds exactly
// zero. So a query goes through the same arithmetic when decoded alone from pages as in any tile of a batch.

#include <cmath>

#include "backend/cpu/simd/attention_layout.h"
#include "backend/cpu/simd/pages.h"

namespace tonic::cpu::TONIC_ISA {

// One query's softmax over the keys so far.
struct RunningSoftmax {
  Floats sums{};  // Of e^(score - peak). Key k goes to lane k % kLanes.
  float peak = kNoPeak;

  static RunningSoftmax with_sink(float logit) { return {Floats{1}, std::max(logit, kNoPeak)}; }

  // Turns the dot products in `all`, which starts on a vector, into weights, which are zero outside
  // `visible`. Returns the factor by which earlier weights have shrunk.
  template <class E>
  TONIC_INLINE float absorb(float* scores, Range all, Range visible, BlockMask mask, float scale,
                            E* weights) {
    Floats peaks = splat(peak);
    for (int64_t key = all.begin; key < all.end; key += kLanes) {
      const Floats score = mask.apply(
          lanes_between(load(scores + key) * scale, visible.begin - key, visible.end - key, -kInfinity), key,
          -kInfinity);
      store(scores + key, score);
      peaks = max(score, peaks);
    }
    const float old_peak = std::exchange(peak, max_of(peaks));
    const float shrink = peak == old_peak ? 1 : exp(splat(old_peak - peak))[0];

    const Floats shift = splat(peak);
    Floats total = sums * shrink;
    for (int64_t key = all.begin; key < all.end; key += kLanes) {
      const Floats weight = exp(load(scores + key) - shift);
      store(weights + key, weight);
      total += weight;
    }
    sums = total;
    return shrink;
  }
};

// A block of one head's keys and values, as right factors.
template <class E>
struct StagedKeys {
  View<E> keys;    // [dim][key]
  View<E> values;  // [key][dim]
};

// One head's keys and values in the rows of a batch.
template <class T>
struct KeyRows {
  static constexpr float kKeyShare = 1;

  View<T> keys;
  View<T> values;

  // `range` starts on a page, and counts from `block`.
  template <class E>
  void stage_block(int64_t block, Range range, int64_t dim, StagedKeys<E> staged) const {
    stage_transposed(keys.from(block + range.begin, 0), range.size(), dim,
                     right_from(staged.keys, 0, range.begin));
    stage<Depth::down_columns>(values.from(block + range.begin, 0), range.size(), dim,
                               right_from(staged.values, range.begin, 0));
  }
};

// The same in a cache of C.
template <class C>
struct KeyPages {
  static constexpr float kKeyShare = std::is_same_v<C, Fp8> ? kFp8Share : 1;

  const Attention& op;
  const int32_t* pages;
  int64_t kv_head;

  PageOfHead<C> page_with(int64_t key) const {
    return page_of<C>(op.cache, op.heads, pages[key / kPageTokens], kv_head);
  }
  Right<C> keys_of(const PageOfHead<C>& page) const { return {page.keys.data, page.keys.stride}; }

  template <class E>
  void stage_block(int64_t block, Range range, int64_t dim, StagedKeys<E> staged) const {
    for (int64_t key = range.begin; key < range.end; key += kPageTokens) {
      const PageOfHead<C> page = page_with(block + key);
      PackedFactor<C>{keys_of(page)}.stage_right({0, kPageTokens, 0, dim}, right_from(staged.keys, 0, key));
      stage<Depth::down_columns>(page.values, std::min<int64_t>(kPageTokens, range.end - key), dim,
                                 right_from(staged.values, key, 0));
    }
  }
};

// A task's queries are numbered by token and then by head, so that neighbours see much the same keys.
template <class T, class Keys>
struct AttentionTask {
  using E = Multiplied<T>;
  static constexpr bool kIsPaged = requires(Keys keys) { keys.pages; };

  const AttentionOperands<T>& op;
  Sequence sequence;
  Range tokens;
  int first_head;
  int heads;
  Keys source;

  View<E> queries;    // [query][dim]
  View<float> mixed;  // [query][dim]: the weighted sum of the values.
  RunningSoftmax* softmaxes;
  StagedKeys<E> staged;
  View<float> scores;       // [query of a band][key]
  View<E> weights;          // Likewise.
  View<float> block_mixed;  // [query of a band][dim]: summed apart, so that a long context loses little.

  Sight sight{sequence, op.causal, op.window};

  void run() const {
    const int64_t dim = op.heads.dim;
    const Range keys = sight.keys_of(tokens);
    if constexpr (kIsPaged) {
      // While a block is mixed the next one's keys are fetched, but nothing comes before the first.
      const Range first = keys.within(keys.block_at(keys.aligned(kBlock).begin));
      for (int64_t key = first.begin; streams() && key < first.end; key += kPageTokens)
        prefetch(source.page_with(key).keys.data, kPageTokens * dim);
    }
    for (int64_t token = 0; token < tokens.size(); ++token) {
      const View<T> row{op.q[sequence.query_row + tokens.begin + token] + first_head * dim, dim};
      stage(row, heads, dim, queries.from(token * heads, 0));
    }
    const int count = tokens.size() * heads;
    for (int query = 0; query < count; ++query) start(query);

    for (int64_t first = keys.aligned(kBlock).begin; first < keys.end; first += kBlock) {
      const Range block = keys.block_at(first);
      const BlockMask mask(op.key_mask, sequence, block);
      if (!streams()) source.stage_block(first, keys.in_block(block).aligned(kPageTokens), dim, staged);
      mask.clear(staged.values, dim);
      const Range watchers = sight.queries_of(block).in_block(tokens);
      for (int query = watchers.begin * heads; query < watchers.end * heads; query += kTileRows) {
        attend(query, std::min<int>(kTileRows, watchers.end * heads - query), block, mask);
      }
    }
    for (int query = 0; query < count; ++query) finish(query);
  }

  // Few queries do not repay the staging of a block, and take a page at a time instead.
  bool streams() const { return kIsPaged && tokens.size() * heads <= 2 * kTileRows; }

  Range visible_to(int query, Range block) const {
    const int64_t token = tokens.begin + query / heads;
    return sight.keys_of({token, token + 1}).in_block(block);
  }

  void start(int query) const {
    const int head = first_head + query % heads;
    softmaxes[query] = op.sinks != nullptr ? RunningSoftmax::with_sink(static_cast<float>(op.sinks[head]))
                                           : RunningSoftmax{};
    for (int64_t i = 0; i < op.heads.dim; i += kLanes) store(mixed[query] + i, Floats{});
  }

  // Takes a band of queries through a block.
  void attend(int first_query, int count, Range block, BlockMask mask) const {
    const int64_t dim = op.heads.dim;
    const float scale = op.scale / Keys::kKeyShare;
    const Range seen =
        Range{visible_to(first_query, block).begin, visible_to(first_query + count - 1, block).end}.aligned(
            kPanelWidth);

    score(queries.from(first_query, 0), count, block.begin, seen);
    float shrinks[kTileRows];
    for (int i = 0; i < count; ++i) {
      const int query = first_query + i;
      shrinks[i] =
          softmaxes[query].absorb(scores[i], seen, visible_to(query, block), mask, scale, weights[i]);
    }
    mix(count, block.begin, seen);
    for (int i = 0; i < count; ++i) {
      float* sums = mixed[first_query + i];
      const float* fresh = block_mixed[i];
      for (int64_t j = 0; j < dim; j += kLanes)
        store(sums + j, mul_add(load(sums + j), splat(shrinks[i]), load(fresh + j)));
    }
  }

  void score(View<E> band, int count, int64_t block, Range range) const {
    const int64_t dim = op.heads.dim;
    if (!streams()) {
      multiply_heads<T>(band, as_right(right_from(staged.keys, 0, range.begin)), {count, range.size(), dim},
                        scores.from(0, range.begin));
    } else if constexpr (kIsPaged) {
      for (int64_t key = range.begin; key < range.end; key += kPageTokens) {
        const auto page = source.page_with(block + key);
        prefetch(page.values.data, kPageTokens * dim);
        multiply_heads<T>(band, source.keys_of(page), {count, kPageTokens, dim}, scores.from(0, key));
      }
    }
  }

  void mix(int count, int64_t block, Range range) const {
    const int64_t dim = op.heads.dim;
    if (!streams()) {
      multiply(weights.from(0, range.begin), right_from(staged.values, range.begin, 0),
               {count, dim, range.size()}, block_mixed, Start::from_zero);
    } else if constexpr (kIsPaged) {
      for (int64_t key = range.begin; key < range.end; key += kPageTokens) {
        const int64_t depth = std::min<int64_t>(kPageTokens, range.end - key);
        stage<Depth::down_columns>(source.page_with(block + key).values, depth, dim, staged.values);
        if (const int64_t ahead = block + key + kBlock; ahead < tokens.begin) {
          prefetch(source.page_with(ahead).keys.data, kPageTokens * dim);
        }
        multiply(weights.from(0, key), staged.values, {count, dim, depth}, block_mixed,
                 key == range.begin ? Start::from_zero : Start::from_sums);
      }
    }
  }

  void finish(int query) const {
    const int64_t dim = op.heads.dim;
    const int64_t row = sequence.query_row + tokens.begin + query / heads;
    const int64_t head = first_head + query % heads;
    const float sum = sum_of(softmaxes[query].sums);
    const Floats inverse = splat(sum == 0 ? 0 : 1 / sum);
    T* out = op.out[row] + head * dim;
    for (int64_t i = 0; i < dim; i += kLanes) {
      // Adding zero hides the one trace that unseen keys can leave, the sign of a zero.
      store(out + i, load(mixed[query] + i) * inverse + 0.0F, dim - i);
    }
    if (op.log_sums.data != nullptr) op.log_sums[row][head] = softmaxes[query].peak + logf(sum);
  }
};

// keys_of(operands, sequence, kv_head) says where a task finds its keys.
template <class T, class AnyOp, class KeysOf>
void run_attention(const AnyOp& op, Job& job, const KeysOf& keys_of) {
  using E = Multiplied<T>;
  constexpr int kMaxTaskHeads = 8;
  const int group = op.heads.group();
  const int64_t dim = op.heads.dim;
  const int64_t most_queries = std::min(kBlock, op.out.rows) * std::min(group, kMaxTaskHeads);
  const auto queries = job.per_worker<E>(most_queries, dim);
  const auto mixed = job.per_worker<float>(most_queries, dim);
  const auto softmaxes = job.per_worker<RunningSoftmax>(1, most_queries);
  const auto keys = right_scratch<E>(job, dim, kBlock);
  const auto values = right_scratch<E>(job, kBlock, dim);
  const auto scores = job.per_worker<float>(kTileRows, kBlock);
  const auto weights = job.per_worker<E>(kTileRows, kBlock);
  const auto block_mixed = job.per_worker<float>(kTileRows, dim);
  Share* shares = job.shared<Share>(1, Shares<AnyOp>{op}.most()).data;
  if (job.is_rehearsal()) return;

  // Heads share a task, and so the staging, as far as that leaves work for every thread.
  const int64_t share_count = Shares<AnyOp>{op}.list(kBlock, shares);
  int heads = std::min(group, kMaxTaskHeads);
  while (heads > 1 && (group % heads != 0 || share_count * op.heads.query < heads * job.threads())) --heads;

  const AttentionOperands<T> operands(op);
  const int64_t tasks_in_share = op.heads.query / heads;
  job.for_each(share_count * tasks_in_share, [&](int64_t task, int worker) {
    const auto& [sequence, first] = shares[task / tasks_in_share];
    const int first_head = static_cast<int>(task % tasks_in_share) * heads;
    if (first >= sequence.queries) return;
    AttentionTask<T, decltype(keys_of(operands, sequence, 0))>{
        .op = operands,
        .sequence = sequence,
        .tokens = Range{0, sequence.queries}.block_at(first),
        .first_head = first_head,
        .heads = heads,
        .source = keys_of(operands, sequence, first_head / group),
        .queries = queries[worker],
        .mixed = mixed[worker],
        .softmaxes = softmaxes[worker].data,
        .staged = {keys[worker], values[worker]},
        .scores = scores[worker],
        .weights = weights[worker],
        .block_mixed = block_mixed[worker]}
        .run();
  });
}

template <class T>
KeyRows<T> key_rows(const AttentionOperands<T>& op, const Sequence& sequence, int64_t kv_head) {
  return {op.k.from(sequence.key_row, kv_head * op.heads.dim),
          op.v.from(sequence.key_row, kv_head * op.heads.dim)};
}

template <class T>
void run(const Attend& op, Job& job) {
  run_attention<T>(op, job, &key_rows<T>);
}

template <class T>
void run(const Attention& op, Job& job) {
  const auto from_pages = [&]<class C>(C) {
    run_attention<T>(op, job, [&](const AttentionOperands<T>&, const Sequence& sequence, int64_t kv_head) {
      return KeyPages<C>{op, op.page_table.data<int32_t>() + sequence.first_page, kv_head};
    });
  };
  if (!op.cache) return run_attention<T>(op, job, &key_rows<T>);
  op.cache.dtype == DType::fp8 ? from_pages(Fp8{}) : from_pages(T{});
}

}  // namespace tonic::cpu::TONIC_ISA
