#pragma once

// Attention with a running softmax, in float.
//
// A task takes a tile's queries for some heads that share a key head, and leads them through the keys a block
// at a time. Blocks start at multiples of kKeyBlock in the sequence, both products add in order as tiles.h
// does, and a key that a query cannot see adds exactly zero. So a query goes through the same arithmetic
// alone, when decoding from pages, as in any tile of a batch.

#include <cmath>

#include "backend/cpu/simd/factors.h"
#include "backend/cpu/simd/pages.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

constexpr int64_t kKeyBlock = 128;
static_assert(kKeyBlock % kPageTokens == 0);

// sums = rows x block, or sums += rows x block, on staged floats.
TONIC_INLINE void multiply(View<float> rows, View<float> block, Extent extent, View<float> sums,
                           Start start) {
  multiply(Left<float>{rows.data, rows.stride}, Right<float>{block.data, block.stride}, extent, sums, start);
}

// The earliest key that a query sees.
TONIC_INLINE int64_t first_seen(int64_t position, int64_t window) {
  return window > 0 ? std::max<int64_t>(position + 1 - window, 0) : 0;
}

// Keys `begin` up to `end`, counted from the start of a block.
struct KeyRange {
  int64_t begin;
  int64_t end;
};

// One query's softmax over the keys so far.
struct RunningSoftmax {
  // Below any score, yet finite: a query may see none of its first block.
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();

  Floats sums{};  // Of e^(score - peak). Key k goes to lane k % kLanes.
  float peak = kNoPeak;

  static RunningSoftmax with_sink(float logit) { return {Floats{1}, std::max(logit, kNoPeak)}; }

  // Turns the dot products in `all`, which starts on a vector, into weights, which are zero outside
  // `visible`. Returns the factor by which earlier weights have shrunk.
  TONIC_INLINE float absorb(float* scores, KeyRange all, KeyRange visible, float scale) {
    Floats peaks = splat(peak);
    for (int64_t key = all.begin; key < all.end; key += kLanes) {
      const Floats score =
          lanes_between(load(scores + key) * scale, visible.begin - key, visible.end - key, -kInfinity);
      store(scores + key, score);
      peaks = max(score, peaks);
    }
    const float old_peak = std::exchange(peak, max_of(peaks));
    const float shrink = peak == old_peak ? 1 : exp(splat(old_peak - peak))[0];

    const Floats shift = splat(peak);
    Floats total = sums * shrink;
    for (int64_t key = all.begin; key < all.end; key += kLanes) {
      const Floats weight = exp(load(scores + key) - shift);
      store(scores + key, weight);
      total += weight;
    }
    sums = total;
    return shrink;
  }
};

// A task's queries are numbered by token and then by head, so that neighbours see much the same keys.
template <class T>
struct AttentionTask {
  const Attention& op;
  Tile tile;
  int kv_head;
  int first_head;
  int heads;

  View<float> queries;  // [query][dim]
  View<float> mixed;    // [query][dim]: the weighted sum of the values.
  RunningSoftmax* softmaxes;
  View<float> keys;    // [dim][key]
  View<float> values;  // [key][dim]
  View<float> scores;  // [query of a band][key]

  void run() const {
    const int64_t dim = op.heads.dim;
    for (int token = 0; token < tile.rows; ++token) {
      const View<T> source{row_of<T>(op.qkv, tile.first_row + token) + first_head * dim, dim};
      stage(source, heads, dim, queries.from(token * heads, 0));
    }
    const int count = tile.rows * heads;
    for (int query = 0; query < count; ++query) start(query);

    const int64_t begin = first_seen(tile.first_position, op.window);
    const int64_t end = tile.first_position + tile.rows;
    for (int64_t block = begin / kKeyBlock * kKeyBlock; block < end; block += kKeyBlock) {
      if (!streams())
        stage_block(block, {std::max<int64_t>(begin - block, 0), std::min(kKeyBlock, end - block)});
      int query = std::max<int64_t>(block - tile.first_position, 0) * heads;
      for (; query < count && visible_to(query, block).begin < kKeyBlock; query += kTileRows) {
        attend(query, std::min(kTileRows, count - query), block);
      }
    }
    for (int query = 0; query < count; ++query) finish(query);
  }

  KeyRange visible_to(int query, int64_t block) const {
    const int64_t position = tile.first_position + query / heads;
    return {std::max<int64_t>(first_seen(position, op.window) - block, 0),
            std::min(kKeyBlock, position + 1 - block)};
  }

  void start(int query) const {
    const int head = first_head + query % heads;
    softmaxes[query] =
        op.sinks ? RunningSoftmax::with_sink(static_cast<float>(op.sinks.data<T>()[head])) : RunningSoftmax{};
    for (int64_t i = 0; i < op.heads.dim; i += kLanes) store(mixed[query] + i, Floats{});
  }

  // Starts with the page that holds the range's first key.
  void stage_block(int64_t block, KeyRange range) const {
    const int64_t dim = op.heads.dim;

    const int64_t begin = range.begin / kPageTokens * kPageTokens;
    if (!op.cache) {
      const View<T> source = view_of<T>(op.qkv).from(tile.first_row - tile.first_position + block + begin,
                                                     op.heads.q_width() + kv_head * dim);
      stage_transposed(source, range.end - begin, dim, keys.from(0, begin));
      stage(source.from(0, op.heads.kv_width()), range.end - begin, dim, values.from(begin, 0));
      return;
    }
    for (int64_t key = begin; key < range.end; key += kPageTokens) {
      const PageOfHead<T> page = page_with(block + key);
      PackedFactor<T>{{page.keys.data, page.keys.stride}}.stage_right({0, kPageTokens, 0, dim},
                                                                      keys.from(0, key));
      stage(page.values, std::min<int64_t>(kPageTokens, range.end - key), dim, values.from(key, 0));
    }
  }

  PageOfHead<T> page_with(int64_t position) const {
    const int32_t page = op.page_table.data<int32_t>()[tile.first_page + position / kPageTokens];
    return page_of<T>(op.cache, op.heads, page, kv_head);
  }

  // Few queries do not repay the staging of a block, and take a page at a time instead.
  bool streams() const { return op.cache && tile.rows * heads <= 2 * kTileRows; }

  // Takes a band of queries through a block.
  void attend(int first_query, int count, int64_t block) const {
    const int64_t dim = op.heads.dim;
    const KeyRange seen{visible_to(first_query, block).begin, visible_to(first_query + count - 1, block).end};
    const KeyRange panels{seen.begin / kPanelWidth * kPanelWidth, seen.end};

    score(queries.from(first_query, 0), count, block, panels);
    for (int query = first_query; query < first_query + count; ++query) {
      const float shrink =
          softmaxes[query].absorb(scores[query - first_query], panels, visible_to(query, block), op.scale);
      if (shrink == 1) continue;
      float* sums = mixed[query];
      for (int64_t i = 0; i < dim; i += kLanes) store(sums + i, load(sums + i) * shrink);
    }
    mix(count, block, seen, mixed.from(first_query, 0));
  }

  void score(View<float> band, int count, int64_t block, KeyRange range) const {
    const int64_t dim = op.heads.dim;
    if (!streams()) {
      return multiply(band, keys.from(0, range.begin), {count, range.end - range.begin, dim},
                      scores.from(0, range.begin), Start::from_zero);
    }
    for (int64_t key = range.begin; key < range.end; key += kPageTokens) {
      const PageOfHead<T> page = page_with(block + key);
      prefetch(page.values.data, kPageTokens * dim);
      multiply(Left<float>{band.data, band.stride}, Right<T>{page.keys.data, page.keys.stride},
               {count, kPageTokens, dim}, scores.from(0, key), Start::from_zero);
    }
  }

  void mix(int count, int64_t block, KeyRange range, View<float> sums) const {
    const int64_t dim = op.heads.dim;
    if (!streams()) {
      return multiply(scores.from(0, range.begin), values.from(range.begin, 0),
                      {count, dim, range.end - range.begin}, sums, Start::from_sums);
    }
    for (int64_t key = range.begin, end = 0; key < range.end; key = end) {
      end = std::min(round_up(key + 1, kPageTokens), range.end);
      stage(page_with(block + key).values.from(key % kPageTokens, 0), end - key, dim, values);
      if (const int64_t ahead = block + key + kKeyBlock; ahead < tile.first_position) {
        prefetch(page_with(ahead).keys.data, kPageTokens * dim);
      }
      multiply(scores.from(0, key), values, {count, dim, end - key}, sums, Start::from_sums);
    }
  }

  void finish(int query) const {
    const int64_t dim = op.heads.dim;
    const int64_t row = tile.first_row + query / heads;
    const int64_t head = first_head + query % heads;
    const float sum = sum_of(softmaxes[query].sums);
    const Floats inverse = splat(1 / sum);
    T* out = row_of<T>(op.out, row) + head * dim;
    for (int64_t i = 0; i < dim; i += kLanes) {
      // Adding zero hides the one trace that unseen keys can leave, the sign of a zero.
      store(out + i, load(mixed[query] + i) * inverse + 0.0F, dim - i);
    }
    if (op.log_sums) row_of<float>(op.log_sums, row)[head] = softmaxes[query].peak + logf(sum);
  }
};

template <class T>
void run(const Attention& op, Job& job) {
  constexpr int kMaxTaskHeads = 8;
  const int group = op.heads.group();
  const int64_t dim = op.heads.dim;
  const int64_t most_queries = std::min<int64_t>(Tile::kRows, op.out.rows) * std::min(group, kMaxTaskHeads);
  const auto queries = job.per_worker<float>(most_queries, dim);
  const auto mixed = job.per_worker<float>(most_queries, dim);
  const auto softmaxes = job.per_worker<RunningSoftmax>(1, most_queries);
  const auto keys = job.per_worker<float>(round_up(dim, kLanes), staggered<float>(kKeyBlock));
  const auto values = job.per_worker<float>(kKeyBlock, staggered<float>(dim));
  const auto scores = job.per_worker<float>(kTileRows, kKeyBlock);
  if (job.is_rehearsal()) return;

  // Heads share a task, and so the staging, as far as that leaves work for every thread.
  const int64_t tiles = *op.tile_count.data<int32_t>();
  int heads = std::min(group, kMaxTaskHeads);
  while (heads > 1 && (group % heads != 0 || tiles * op.heads.query < heads * job.threads())) --heads;

  const int64_t tasks_in_tile = op.heads.query / heads;
  job.for_each(tiles * tasks_in_tile, [&](int64_t task, int worker) {
    const int first_head = static_cast<int>(task % tasks_in_tile) * heads;
    AttentionTask<T>{.op = op,
                     .tile = op.tiles.data<Tile>()[task / tasks_in_tile],
                     .kv_head = first_head / group,
                     .first_head = first_head,
                     .heads = heads,
                     .queries = queries[worker],
                     .mixed = mixed[worker],
                     .softmaxes = softmaxes[worker].data,
                     .keys = keys[worker],
                     .values = values[worker],
                     .scores = scores[worker]}
        .run();
  });
}

}  // namespace tonic::cpu::TONIC_ISA
