#pragma once

// Attention's gradient, in float.
//
// A task owns one tile's rows of d_qkv, for one key head and its query heads. The tile's queries meet every
// earlier block of keys, and its keys meet every later block of queries. A pair of different tiles is so
// recomputed twice, and in return no two tasks add to the same sum and all tasks of a sequence cost about the
// same.

#include "backend/cpu/simd/attention.h"
#include "backend/cpu/simd/column_sums.h"

namespace tonic::cpu::TONIC_ISA {

template <class T>
struct AttentionGradTask {
  // Consecutive positions of the tile's sequence, at most Tile::kRows of them.
  struct Span {
    int64_t first;
    int64_t count;
  };

  const AttentionGrad& op;
  Tile tile;
  int64_t kv_head;

  // Staged.
  View<float> queries;            // [query][dim]
  View<float> d_mixed;            // [query][dim]
  View<float> keys;               // [key][dim]
  View<float> keys_transposed;    // [dim][key]
  View<float> values_transposed;  // [dim][key]

  // [query][key], for the staged pair of spans.
  View<float> weights;
  View<float> d_scores;

  // [token of the tile][dim]
  View<float> d_queries;
  View<float> d_keys;
  View<float> d_values;

  void run() const {
    const Span own{tile.first_position, tile.rows};
    const auto span_from = [](int64_t first, int64_t end) {
      return Span{first, std::min<int64_t>(Tile::kRows, end - first)};
    };
    const int64_t own_end = own.first + own.count;
    const int64_t end =
        op.window > 0 ? std::min<int64_t>(own_end - 1 + op.window, tile.end_position) : tile.end_position;
    const int64_t first_head = kv_head * op.heads.group();
    for (int64_t head = first_head; head < first_head + op.heads.group(); ++head) {
      stage_queries(head, own);
      for (int64_t first = earliest_key(); first < own.first; first += Tile::kRows) {
        const Span earlier = span_from(first, own.first);
        stage_keys(earlier);
        differentiate(head, own, earlier);
        add_to_queries(own, earlier);
      }

      stage_keys(own);
      differentiate(head, own, own);
      add_to_queries(own, own);
      add_to_keys(own, own, head == first_head ? Start::from_zero : Start::from_sums);
      write_out(d_queries, head * op.heads.dim);

      for (int64_t first = own_end; first < end; first += Tile::kRows) {
        const Span later = span_from(first, end);
        stage_queries(head, later);
        differentiate(head, later, own);
        add_to_keys(later, own, Start::from_sums);
      }
    }
    write_out(d_keys, key_column());
    write_out(d_values, key_column() + op.heads.kv_width());
  }

  int64_t earliest_key() const { return first_seen(tile.first_position, op.window); }
  int64_t row_at(int64_t position) const { return tile.first_row - tile.first_position + position; }
  int64_t key_column() const { return op.heads.q_width() + kv_head * op.heads.dim; }

  // How many of the keys are no later than a query.
  static int64_t visible(int64_t position, Span keys) {
    return std::min(keys.count, position + 1 - keys.first);
  }

  void stage_queries(int64_t head, Span span) const {
    const int64_t dim = op.heads.dim;
    stage(view_of<T>(op.qkv).from(row_at(span.first), head * dim), span.count, dim, queries);
    stage(view_of<T>(op.d_out).from(row_at(span.first), head * dim), span.count, dim, d_mixed);
  }

  void stage_keys(Span span) const {
    const View<T> source = view_of<T>(op.qkv).from(row_at(span.first), key_column());
    stage(source, span.count, op.heads.dim, keys);
    stage_transposed(source, span.count, op.heads.dim, keys_transposed);
    stage_transposed(source.from(0, op.heads.kv_width()), span.count, op.heads.dim, values_transposed);
  }

  // Fills `weights` and `d_scores`, with zero where a query cannot see a key.
  void differentiate(int64_t head, Span query_span, Span key_span) const {
    const int64_t dim = op.heads.dim;
    const Floats scale = splat(op.scale);
    for (int64_t band = 0; band < query_span.count; band += kTileRows) {
      const int64_t end = std::min(band + kTileRows, query_span.count);
      const Extent extent{end - band, visible(query_span.first + end - 1, key_span), dim};
      multiply(queries.from(band, 0), keys_transposed, extent, weights.from(band, 0), Start::from_zero);
      multiply(d_mixed.from(band, 0), values_transposed, extent, d_scores.from(band, 0), Start::from_zero);

      for (int64_t query = band; query < end; ++query) {
        const int64_t row = row_at(query_span.first + query);
        const int64_t seen = visible(query_span.first + query, key_span);
        const int64_t too_old = first_seen(query_span.first + query, op.window) - key_span.first;
        const float log_sum = row_of<float>(op.log_sums, row)[head];
        const float mean_d_weight =
            dot(row_of<T>(op.d_out, row) + head * dim, row_of<T>(op.out, row) + head * dim, dim);
        // A band of keys reaches as far past the diagonal as a band of queries does.
        const int64_t width = std::min(seen + kTileRows, key_span.count);
        float* weight_row = weights[query];
        float* d_score_row = d_scores[query];
        for (int64_t key = 0; key < width; key += kLanes) {
          const Floats weight = exp(load(weight_row + key) * scale - log_sum);
          const Floats d_score = (load(d_score_row + key) - mean_d_weight) * weight * scale;
          store(weight_row + key, lanes_between(weight, too_old - key, seen - key));
          store(d_score_row + key, lanes_between(d_score, too_old - key, seen - key));
        }
      }
    }
  }

  void add_to_queries(Span query_span, Span key_span) const {
    for (int64_t band = 0; band < query_span.count; band += kTileRows) {
      const int64_t end = std::min(band + kTileRows, query_span.count);
      multiply(d_scores.from(band, 0), keys,
               {end - band, op.heads.dim, visible(query_span.first + end - 1, key_span)},
               d_queries.from(band, 0),
               key_span.first == earliest_key() ? Start::from_zero : Start::from_sums);
    }
  }

  void add_to_keys(Span query_span, Span key_span, Start start) const {
    for (int64_t band = 0; band < key_span.count; band += kTileRows) {
      const int64_t first_query = std::max<int64_t>(key_span.first + band - query_span.first, 0);
      const Extent extent{std::min<int64_t>(kTileRows, key_span.count - band), op.heads.dim,
                          query_span.count - first_query};
      const auto add = [&](View<float> by_query, View<float> factor, View<float> sums) {
        const Left<float> by_key{by_query[first_query] + band, 1, by_query.stride};
        multiply(by_key, Right<float>{factor[first_query], factor.stride}, extent, sums.from(band, 0), start);
      };
      add(d_scores, queries, d_keys);
      add(weights, d_mixed, d_values);
    }
  }

  void write_out(View<float> sums, int64_t column) const {
    const View<T> target = view_of<T>(op.d_qkv).from(tile.first_row, column);
    for (int64_t token = 0; token < tile.rows; ++token) copy(sums[token], op.heads.dim, target[token]);
  }
};

template <class T>
void run(const AttentionGrad& op, Job& job) {
  const auto by_token = [&] { return job.per_worker<float>(Tile::kRows, staggered<float>(op.heads.dim)); };
  const auto by_key = [&](int64_t rows) {
    return job.per_worker<float>(rows, staggered<float>(Tile::kRows));
  };
  const auto queries = by_token();
  const auto d_mixed = by_token();
  const auto keys = by_token();
  const auto keys_transposed = by_key(round_up(op.heads.dim, kLanes));
  const auto values_transposed = by_key(round_up(op.heads.dim, kLanes));
  const auto weights = by_key(Tile::kRows);
  const auto d_scores = by_key(Tile::kRows);
  const auto d_queries = by_token();
  const auto d_keys = by_token();
  const auto d_values = by_token();
  if (job.is_rehearsal()) return;

  job.for_each(int64_t{*op.tile_count.data<int32_t>()} * op.heads.kv, [&](int64_t task, int worker) {
    AttentionGradTask<T>{.op = op,
                         .tile = op.tiles.data<Tile>()[task / op.heads.kv],
                         .kv_head = task % op.heads.kv,
                         .queries = queries[worker],
                         .d_mixed = d_mixed[worker],
                         .keys = keys[worker],
                         .keys_transposed = keys_transposed[worker],
                         .values_transposed = values_transposed[worker],
                         .weights = weights[worker],
                         .d_scores = d_scores[worker],
                         .d_queries = d_queries[worker],
                         .d_keys = d_keys[worker],
                         .d_values = d_values[worker]}
        .run();
  });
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
