#pragma once

// Attention's gradient.
//
// A task owns the gradients of one share's queries, keys and values, for one key head and its query heads, so
// no two tasks add to the same sum. It visits each pair of blocks that meet and of which it owns either side.
// A pair that straddles two shares is recomputed by both, so shares are as long as leaves work for every
// thread. Each sum takes its blocks in the same order however long they are.

#include <cmath>

#include "backend/cpu/simd/attention_layout.h"
#include "backend/cpu/simd/column_sums.h"

namespace tonic::cpu::TONIC_ISA {

// Some rows of one head, staged for both kinds of product that they enter.
template <class E>
struct StagedTwice {
  View<E> by_dim;  // With dim for depth: a left factor for queries, a right one for keys.
  View<E> by_row;  // A right factor with the rows for depth.
};

template <class T>
struct AttentionGradTask {
  using E = Multiplied<T>;
  static constexpr int64_t kStep = kGroupDepth<E>;

  const AttentionOperands<T>& op;
  View<T> d_out;
  Qkv<T> d;
  Sequence sequence;
  Range own;
  int64_t kv_head;

  StagedTwice<E> queries;
  StagedTwice<E> d_mixed;
  StagedTwice<E> keys;
  View<E> values;
  float* mean_d_weights;  // [query]

  View<float> dots;  // [query of a band][key], for the scores and then again for the weights' gradients.
  View<E> weights;   // [query][key]
  View<E> d_scores;  // Likewise.
  View<E> paired;    // Either of those, with queries side by side.

  View<float> d_queries;  // [query][dim]
  View<float> d_keys;     // [own key][dim]
  View<float> d_values;

  Sight sight{sequence, op.causal, op.window};

  void run() const {
    const Range all_queries{0, sequence.queries};
    const Range own_keys = own.within({0, sequence.keys});
    clear(d_keys, own_keys.size());
    clear(d_values, own_keys.size());
    for (int64_t head = kv_head * op.heads.group(); head < (kv_head + 1) * op.heads.group(); ++head) {
      for (int64_t first = 0; first < sequence.queries; first += kBlock)
        visit(head, all_queries.block_at(first));
    }
    write_out(d_keys, own_keys.size(), d.k.from(sequence.key_row + own.begin, kv_head * op.heads.dim));
    write_out(d_values, own_keys.size(), d.v.from(sequence.key_row + own.begin, kv_head * op.heads.dim));
  }

  void visit(int64_t head, Range query_block) const {
    const bool owns_queries = own.holds(query_block.begin);
    const Range seen = sight.keys_of(query_block);
    const Range met = owns_queries ? seen : seen.within(own);
    if (!owns_queries && met.size() <= 0) return;

    stage_queries(head, query_block);
    clear(d_queries, query_block.size());
    for (int64_t first = met.aligned(kBlock).begin; first < met.end; first += kBlock) {
      const Range key_block = seen.block_at(first);
      const BlockMask mask(op.key_mask, sequence, key_block);
      stage_keys(key_block, mask);
      for (int64_t band = 0; band < query_block.size(); band += kTileRows) {
        differentiate(head, query_block, {band, std::min(band + kTileRows, query_block.size())}, key_block,
                      mask);
      }
      if (!own.holds(first)) continue;
      add_to_keys(d_scores, queries.by_row, query_block, key_block, d_keys);
      add_to_keys(weights, d_mixed.by_row, query_block, key_block, d_values);
    }
    if (owns_queries) {
      write_out(d_queries, query_block.size(),
                d.q.from(sequence.query_row + query_block.begin, head * op.heads.dim));
    }
  }

  void stage_queries(int64_t head, Range block) const {
    const int64_t dim = op.heads.dim;
    const auto rows_of = [&](View<T> all) { return all.from(sequence.query_row + block.begin, head * dim); };
    const auto stage_twice = [&](View<T> rows, StagedTwice<E> staged) {
      stage(rows, block.size(), dim, staged.by_dim);
      stage<Depth::down_columns>(rows, block.size(), dim, staged.by_row);
    };
    stage_twice(rows_of(op.q), queries);
    stage_twice(rows_of(d_out), d_mixed);
    for (int64_t i = 0; i < block.size(); ++i)
      mean_d_weights[i] = dot(rows_of(d_out)[i], rows_of(op.out)[i], dim);
  }

  void stage_keys(Range block, BlockMask mask) const {
    const int64_t dim = op.heads.dim;
    const auto rows_of = [&](View<T> all) { return all.from(sequence.key_row + block.begin, kv_head * dim); };
    stage_transposed(rows_of(op.k), block.size(), dim, keys.by_dim);
    stage_transposed(rows_of(op.v), block.size(), dim, values);
    stage<Depth::down_columns>(rows_of(op.k), block.size(), dim, keys.by_row);
    mask.clear(keys.by_row, dim);
  }

  // Fills a band's rows of `weights` and `d_scores`, with zero where a query cannot see a key, and adds to
  // its queries' gradients if they are the task's own.
  void differentiate(int64_t head, Range query_block, Range band, Range key_block, BlockMask mask) const {
    const int64_t dim = op.heads.dim;
    const auto keys_of = [&](int64_t begin, int64_t end) {
      return sight.keys_of({query_block.begin + begin, query_block.begin + end}).in_block(key_block);
    };
    const Range seen = keys_of(band.begin, band.end).aligned(kPanelWidth);
    const auto dot_with = [&](View<E> left, View<E> right, int64_t first_row) {
      multiply_heads<T>(left.from(band.begin, 0), as_right(right_from(right, 0, seen.begin)),
                        {band.size(), seen.size(), dim}, dots.from(first_row, seen.begin));
    };
    if (seen.size() > 0) {
      dot_with(queries.by_dim, keys.by_dim, 0);
      dot_with(d_mixed.by_dim, values, kTileRows);
    }

    const Floats scale = splat(op.scale);
    for (int64_t query = band.begin; query < band.end; ++query) {
      const Range visible = keys_of(query, query + 1);
      const Floats log_sum = splat(op.log_sums[sequence.query_row + query_block.begin + query][head]);
      const Floats mean_d_weight = splat(mean_d_weights[query]);
      const float* scores = dots[query - band.begin];
      const float* d_weights = dots[kTileRows + query - band.begin];
      E* weight_row = weights[query];
      E* d_score_row = d_scores[query];
      for (int64_t key = 0; key < key_block.size(); key += kLanes) {
        const auto if_visible = [&](Floats x) {
          return mask.apply(lanes_between(x, visible.begin - key, visible.end - key), key, 0);
        };
        const Floats weight = seen.holds(key) ? exp(load(scores + key) * scale - log_sum) : Floats{};
        store(weight_row + key, if_visible(weight));
        store(d_score_row + key, if_visible((load(d_weights + key) - mean_d_weight) * weight * scale));
      }
    }

    if (seen.size() <= 0 || !own.holds(query_block.begin)) return;
    multiply(d_scores.from(band.begin, seen.begin), right_from(keys.by_row, seen.begin, 0),
             {band.size(), dim, seen.size()}, d_queries.from(band.begin, 0), Start::apart);
  }

  // sums += transpose(by_query) x factor
  void add_to_keys(View<E> by_query, View<E> factor, Range query_block, Range key_block,
                   View<float> sums) const {
    if constexpr (kStep > 1) {
      stage<Depth::down_columns>(by_query, query_block.size(), key_block.size(), paired);
      by_query = paired;
    }
    for (int64_t key = 0; key < key_block.size(); key += kTileRows) {
      const Range band{key_block.begin + key, std::min(key_block.begin + key + kTileRows, key_block.end)};
      const Range watchers = sight.queries_of(band).in_block(query_block).aligned(kStep);
      if (watchers.size() <= 0) continue;
      multiply(Left<E>{right_from(by_query, watchers.begin, key).data, kStep, by_query.stride},
               as_right(right_from(factor, watchers.begin, 0)), {band.size(), op.heads.dim, watchers.size()},
               sums.from(band.begin - own.begin, 0), Start::apart);
    }
  }

  static void clear(View<float> sums, int64_t rows) {
    if (rows > 0) std::memset(sums.data, 0, rows * sums.stride * sizeof(float));
  }

  void write_out(View<float> sums, int64_t rows, View<T> target) const {
    for (int64_t row = 0; row < rows; ++row) copy(sums[row], op.heads.dim, target[row]);
  }
};

// `tokens` counts the queries or the keys, whichever are more. gradients() gives d_q, d_k and d_v.
template <class T, class AnyOp, class Gradients>
void run_attention_grad(const AnyOp& op, const Tensor& d_out, int64_t tokens, Job& job,
                        const Gradients& gradients) {
  using E = Multiplied<T>;
  constexpr int64_t kMaxSpan = 16 * kBlock;
  constexpr int kTasksPerThread = 4;
  int64_t span = kMaxSpan;
  while (span > kBlock && tokens * op.heads.kv < span * kTasksPerThread * (job.threads() - 1)) span /= 2;

  const int64_t dim = op.heads.dim;
  const auto queries_by_dim = left_scratch<E>(job, kBlock, dim);
  const auto queries_by_row = right_scratch<E>(job, kBlock, dim);
  const auto d_mixed_by_dim = left_scratch<E>(job, kBlock, dim);
  const auto d_mixed_by_row = right_scratch<E>(job, kBlock, dim);
  const auto keys_by_dim = right_scratch<E>(job, dim, kBlock);
  const auto keys_by_row = right_scratch<E>(job, kBlock, dim);
  const auto values = right_scratch<E>(job, dim, kBlock);
  const auto mean_d_weights = job.per_worker<float>(1, kBlock);
  const auto dots = job.per_worker<float>(2 * kTileRows, kBlock);
  const auto weights = left_scratch<E>(job, kBlock, kBlock);
  const auto d_scores = left_scratch<E>(job, kBlock, kBlock);
  const auto paired = right_scratch<E>(job, kBlock, kBlock);
  const auto d_queries = job.per_worker<float>(kBlock, dim);
  const auto d_keys = job.per_worker<float>(std::min(span, tokens), dim);
  const auto d_values = job.per_worker<float>(std::min(span, tokens), dim);
  Share* shares = job.shared<Share>(1, Shares<AnyOp>{op}.most()).data;
  if (job.is_rehearsal()) return;

  const AttentionOperands<T> operands(op);
  job.for_each(Shares<AnyOp>{op}.list(span, shares) * op.heads.kv, [&](int64_t task, int worker) {
    const Share& share = shares[task / op.heads.kv];
    AttentionGradTask<T>{.op = operands,
                         .d_out = view_of<T>(d_out),
                         .d = gradients(),
                         .sequence = share.sequence,
                         .own = {share.first, share.first + span},
                         .kv_head = task % op.heads.kv,
                         .queries = {queries_by_dim[worker], queries_by_row[worker]},
                         .d_mixed = {d_mixed_by_dim[worker], d_mixed_by_row[worker]},
                         .keys = {keys_by_dim[worker], keys_by_row[worker]},
                         .values = values[worker],
                         .mean_d_weights = mean_d_weights[worker].data,
                         .dots = dots[worker],
                         .weights = weights[worker],
                         .d_scores = d_scores[worker],
                         .paired = paired[worker],
                         .d_queries = d_queries[worker],
                         .d_keys = d_keys[worker],
                         .d_values = d_values[worker]}
        .run();
  });
}

template <class T>
void run(const AttentionGrad& op, Job& job) {
  run_attention_grad<T>(op, op.d_out, op.qkv.rows, job, [&] { return Qkv<T>::fused(op.d_qkv, op.heads); });
}

template <class T>
void run(const AttendGrad& op, Job& job) {
  run_attention_grad<T>(op.forward, op.d_out, std::max(op.d_q.rows, op.d_k.rows), job,
                        [&] { return Qkv<T>::apart(op.d_q, op.d_k, op.d_v); });
}

template <class T>
void run(const SinkGrad& op, Job& job) {
  const int64_t dim = op.out.cols / op.sinks.cols;
  const ColumnSums d_sinks(job, op.out.rows, op.sinks.cols);
  d_sinks.for_each_row([&](int64_t t, float* sums, int) {
    for (int64_t head = 0; head < op.sinks.cols; ++head) {
      const float weight =
          expf(static_cast<float>(op.sinks.data<T>()[head]) - row_of<float>(op.log_sums, t)[head]);
      sums[head] -= weight * dot(row_of<T>(op.d_out, t) + head * dim, row_of<T>(op.out, t) + head * dim, dim);
    }
  });
  d_sinks.add_into(op.d_sinks);
}

}  // namespace tonic::cpu::TONIC_ISA
