#pragma once

// What attention's forward and backward kernels share: one description of both ops' operands, and the cutting
// of their sequences into shares of work.

#include "backend/cpu/simd/factors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// Of queries and of keys. Blocks of keys start at its multiples in the sequence.
constexpr int64_t kBlock = Tile::kRows;
static_assert(kBlock % kPageTokens == 0);

// `begin` up to `end`, which may be before it.
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool holds(int64_t index) const { return begin <= index && index < end; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range block_at(int64_t first) const { return {first, std::min(first + kBlock, end)}; }
  Range aligned(int64_t multiple) const { return {begin / multiple * multiple, end}; }

  // The part that lies in a block, counted from the block's start.
  Range in_block(Range block) const {
    return {std::max<int64_t>(begin - block.begin, 0), std::min(end, block.end) - block.begin};
  }
};

struct Sequence {
  int64_t query_row;  // Of its first query, even if that is not in this batch.
  int64_t queries;
  int64_t key_row;
  int64_t keys;
  int64_t first_page = 0;
};

// Which keys and queries meet. The last query is level with the last key.
class Sight {
 public:
  Sight(const Sequence& sequence, bool causal, int64_t window)
      : all_queries_{0, sequence.queries}, all_keys_{0, sequence.keys} {
    const int64_t reach = window > 0 ? window - 1 : sequence.queries + sequence.keys;
    const int64_t level = sequence.keys - sequence.queries;
    earliest_ = level - reach;
    latest_ = causal ? level : level + reach;
  }

  Range keys_of(Range queries) const {
    return all_keys_.within({queries.begin + earliest_, queries.end + latest_});
  }
  Range queries_of(Range keys) const {
    return all_queries_.within({keys.begin - latest_, keys.end - earliest_});
  }

 private:
  Range all_queries_;
  Range all_keys_;
  int64_t earliest_;  // Query i sees keys i + earliest_ to i + latest_.
  int64_t latest_;
};

// A sequence's queries and keys from `first` on, for as many as the span that they were cut by.
struct Share {
  Sequence sequence;
  int64_t first;
};

// The model's ops bring their tiles, of which a share takes as many as its span holds.
template <class TiledOp>
struct Shares {
  const TiledOp& op;

  int64_t most() const { return op.tiles.rows; }

  int64_t list(int64_t span, Share* shares) const {
    int64_t count = 0;
    for (int32_t i = 0; i < *op.tile_count.template data<int32_t>(); ++i) {
      const Tile& tile = op.tiles.template data<Tile>()[i];
      if (tile.first_position % span >= Tile::kRows) continue;
      const int64_t row = tile.first_row - tile.first_position;
      shares[count++] = {{row, tile.end_position, row, tile.end_position, tile.first_page},
                         tile.first_position};
    }
    return count;
  }
};

template <>
struct Shares<Attend> {
  const Attend& op;

  int64_t most() const { return std::max(op.q.rows, op.k.rows) / kBlock + op.sequences; }

  int64_t list(int64_t span, Share* shares) const {
    const auto start = [&](int64_t index, const Tensor& rows) -> int64_t {
      return op.starts ? op.starts.data<int32_t>()[index] : rows.rows / op.sequences * index;
    };
    int64_t count = 0;
    for (int64_t i = 0; i < op.sequences; ++i) {
      const Sequence sequence{start(i, op.q), start(i + 1, op.q) - start(i, op.q), start(i, op.k),
                              start(i + 1, op.k) - start(i, op.k)};
      for (int64_t part = ceil_div(std::max(sequence.queries, sequence.keys), span); part-- > 0;) {
        shares[count++] = {sequence, part * span};
      }
    }
    return count;
  }
};

// Queries, keys and values, or their gradients.
template <class T>
struct Qkv {
  View<T> q;
  View<T> k;
  View<T> v;

  static Qkv fused(const Tensor& qkv, const Heads& heads) {
    const View<T> all = view_of<T>(qkv);
    return {all, all.from(0, heads.q_width()), all.from(0, heads.q_width() + heads.kv_width())};
  }

  static Qkv apart(const Tensor& q, const Tensor& k, const Tensor& v) {
    return {view_of<T>(q), view_of<T>(k), view_of<T>(v)};
  }
};

template <class T>
struct AttentionOperands : Qkv<T> {
  View<T> out;
  View<float> log_sums;  // May be null, as may the next two.
  const uint8_t* key_mask = nullptr;
  const T* sinks = nullptr;
  Heads heads;
  float scale;
  bool causal = true;
  int64_t window;

  template <class AnyOp>
  explicit AttentionOperands(const AnyOp& op)
      : out(view_of<T>(op.out)),
        log_sums(view_of<float>(op.log_sums)),
        heads(op.heads),
        scale(op.scale),
        window(op.window) {
    if constexpr (requires { op.sinks; }) sinks = op.sinks.template data<T>();
    if constexpr (std::is_same_v<AnyOp, Attend>) {
      Qkv<T>::operator=(Qkv<T>::apart(op.q, op.k, op.v));
      key_mask = op.key_mask.template data<uint8_t>();
      causal = op.causal;
    } else {
      Qkv<T>::operator=(Qkv<T>::fused(op.qkv, heads));
    }
  }
};

// A block's key mask, if there is one. What a hidden key holds must reach no sum, so it is replaced and never
// merely weighted by zero.
struct BlockMask {
  const uint8_t* kept;
  int64_t keys;

  BlockMask(const uint8_t* key_mask, const Sequence& sequence, Range block)
      : kept(key_mask != nullptr ? key_mask + sequence.key_row + block.begin : nullptr), keys(block.size()) {}

  TONIC_INLINE Floats apply(Floats x, int64_t first_key, float filler) const {
    if (kept == nullptr) [[likely]]
      return x;
    return load_some_bytes(kept + first_key, keys - first_key) != 0 ? x : splat(filler);
  }

  // Zeroes the hidden keys of a right factor whose depth they are.
  template <class E>
  void clear(View<E> staged, int64_t dim) const {
    constexpr int64_t kStep = kGroupDepth<E>;
    for (int64_t key = 0; kept != nullptr && key < keys; ++key) {
      for (int64_t i = 0; kept[key] == 0 && i < dim; ++i) staged[key / kStep][i * kStep + key % kStep] = E{};
    }
  }
};

// Scratch for staged factors of E.
template <class E>
PerWorker<E> left_scratch(Job& job, int64_t lines, int64_t depth) {
  return job.per_worker<E>(lines, staggered<E>(depth));
}

template <class E>
PerWorker<E> right_scratch(Job& job, int64_t depth, int64_t lines) {
  return job.per_worker<E>(round_up(ceil_div(depth, kGroupDepth<E>), kLanes),
                           staggered<E>(lines * kGroupDepth<E>));
}

// The part of a staged right factor from some depth, a whole step, and some line on.
template <class E>
TONIC_INLINE View<E> right_from(View<E> staged, int64_t depth, int64_t line) {
  return staged.from(depth / kGroupDepth<E>, line * kGroupDepth<E>);
}

template <class E>
TONIC_INLINE Right<E> as_right(View<E> staged) {
  return {staged.data, staged.stride};
}

// sums = left x right, or sums += left x right, on staged factors.
template <class E>
TONIC_INLINE void multiply(View<E> left, View<E> right, Extent extent, View<float> sums, Start start) {
  multiply(Left<E>{left.data, left.stride}, as_right(right), extent, sums, start);
}

// dots = left x right, with a head's dimensions for depth. Activations T of f32 are fine enough to show what
// one long sum loses, so theirs is taken in stretches.
template <class T, class E, class W>
TONIC_INLINE void multiply_heads(View<E> left, Right<W> right, Extent extent, View<float> dots) {
  const int64_t stretch = std::is_same_v<T, float> ? 32 : extent.depth;
  for (int64_t first = 0; first < extent.depth; first += stretch) {
    multiply(Left<E>{left.data + first, left.stride}, right.from(0, first / kGroupDepth<W>),
             {extent.rows, extent.cols, std::min(stretch, extent.depth - first)}, dots,
             first == 0 ? Start::from_zero : Start::apart);
  }
}

}  // namespace tonic::cpu::TONIC_ISA
