#pragma once

// What the attention kernels are made of. A wave keeps rows of one side in registers, a line for each lane,
// and blocks of 64 rows of the other side stream past it through LDS. The streamed rows are always the
// instructions' a. Scores therefore come out with a kept line in each lane, which is the layout of b: they
// go on to weigh the streamed rows without leaving their registers.
//
// Heads are padded to 64 or 128 columns, and wider ones are cut into Strips of 128.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/hip/panel.cuh"
#include "backend/gpu/kernels/attention.cuh"

namespace tonic::gpu {

constexpr int kBlockRows = 64;
constexpr int kChunkElements = 8;

template <class Build>
void for_mfma_head(const AttentionProblem& problem, const Build& build) {
  for_head_type<64, 128, kWidestHead>(problem, build);
}

// Neither LDS nor the registers hold a wide head, so both sides pass through them a strip at a time, and the
// scores add up over the strips in order. Along the grid's z axis, a thread block sums one strip of the
// results. Each of these finds the scores anew.
template <int kDim>
struct Strips {
  static constexpr int kWidth = std::min(kDim, 128);
  static constexpr bool kAreSeveral = kDim > kWidth;

  static dim3 spread(dim3 blocks, const AttentionProblem& problem) {
    blocks.z = ceil_div(problem.heads.dim, kWidth);
    return blocks;
  }

  // A strip goes by its first column.
  __device__ static int mine() { return kAreSeveral ? blockIdx.z * kWidth : 0; }
  __device__ static bool is_last(int strip) { return strip == (count() - 1) * kWidth; }

  // A pipeline() through each strip of each step. keep(strip) loads the kept lines.
  template <class Keep, class Fetch, class Put, class Use>
  __device__ __forceinline__ static void stream(Span steps, Keep keep, Fetch fetch, Put put, Use use) {
    int fetched = 0;
    if (!kAreSeveral) keep(0);
    pipeline(
        steps.first * count(), steps.end * count(),
        [&](int i) { fetch(i / count(), fetched = i % count() * kWidth); },
        [&] {
          if (kAreSeveral) keep(fetched);
          put(fetched);
        },
        [&](int i) { use(i / count(), i % count() * kWidth); });
  }

 private:
  __device__ static int count() { return kAreSeveral ? gridDim.z : 1; }
};

// The blocks that hold some positions. Where queries outnumber keys, the first have negative positions.
__device__ __forceinline__ Span blocks_holding(Span positions) {
  if (positions.count() == 0) return {};
  const auto block_of = [](int position) { return (position & -kBlockRows) / kBlockRows; };
  return {block_of(positions.first), block_of(positions.end - 1) + 1};
}

// A quarter of this lane's line. Its padding is zeros.
template <int kDim>
struct KeptLine {
  Chunk parts[kDim / 32];

  __device__ __forceinline__ void load(const void* row, int dim, int strip) {
#pragma unroll
    for (int part = 0; part < kDim / 32; ++part) {
      const int chunk = strip / kChunkElements + part * kQuarters + my_quarter();
      parts[part] =
          chunk * kChunkElements < dim ? load_chunk(static_cast<const Chunk*>(row) + chunk) : Chunk{};
    }
  }
};

// This lane's line against a quarter of a block's rows.
struct BlockScores {
  static constexpr int kTiles = kBlockRows / kMfmaLines;
  Sums tiles[kTiles] = {};

  __device__ static int first_row() { return my_quarter() * kChunkElements; }

  // Calls visit(score, its row counted from first_row()), and stores what it returns.
  template <class Visit>
  __device__ __forceinline__ void update(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) tiles[i / 4][i % 4] = visit(tiles[i / 4][i % 4], i / 8 * 32 + i % 8);
  }

  __device__ __forceinline__ void multiply(const BlockScores& other) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i] *= other.tiles[i];
  }

  // Sets the scores outside `seen` to minus infinity.
  __device__ __forceinline__ void mask(int first_position, Span seen) {
    const int first = seen.first - first_position - first_row();
    const int end = seen.end - first_position - first_row();
    update([&](float score, int row) { return first <= row && row < end ? score : -INFINITY; });
  }

  template <class T>
  __device__ __forceinline__ Chunk rounded(int half) const {
    const Sums low = tiles[2 * half];
    const Sums high = tiles[2 * half + 1];
    return Chunk{pack_pair<T>(low[0], low[1]), pack_pair<T>(low[2], low[3]), pack_pair<T>(high[0], high[1]),
                 pack_pair<T>(high[2], high[3])};
  }
};

__device__ __forceinline__ bool covers(Span positions, int block) {
  return positions.first <= block * kBlockRows && (block + 1) * kBlockRows <= positions.end;
}

// A weighted sum of streamed rows, for this lane's line: four of every 16 dimensions.
template <int kDim>
struct Mixture {
  Sums tiles[kDim / kMfmaLines] = {};

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (Sums& tile : tiles) tile *= factor;
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, int dim, int strip) const {
#pragma unroll
    for (int i = 0; i < kDim / kMfmaLines; ++i) {
      const int first = strip + i * kMfmaLines + 4 * my_quarter();
      if (first < dim)
        store_unaligned(row + first, Stored<T, 4>(each<4>([&](int j) { return tiles[i][j]; })));
    }
  }
};

// Calls use(i, read(i)) for each i below kCount, with the reads two ahead.
template <int kCount, class Read, class Use>
__device__ __forceinline__ void for_fragments(Read read, Use use) {
  Chunk ahead[] = {read(0), read(1)};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Chunk fragment = ahead[i % 2];
    if (i + 2 < kCount) ahead[i % 2] = read(i + 2);
    keep_order();
    use(i, fragment);
  }
}

// A block in LDS, for taking dot products with its rows.
template <class T, int kDim>
class DottedRows {
 public:
  // A lane's sums are four lines of each tile, and its weights must be eight consecutive rows. So row
  // 32 h + 8 quarter + 4 u + i becomes line 32 h + 16 u + 4 quarter + i.
  __device__ __forceinline__ void put(const Patch<kDim / kChunkElements>& patch) {
    const int row = patch.first_row();
    const int line = row / 32 * 32 + row / 4 % 2 * 16 + row / 8 % 4 * 4;
#pragma unroll
    for (int i = 0; i < patch.kRows; ++i)
      panels_[patch.chunk() / kStepChunks].at(line + i, patch.chunk() % kStepChunks) = patch.rows[i];
  }

  // For kCount kept lines. Each sum runs along the head, in order, and goes on from the strips before.
  template <int kCount = 1>
  __device__ __forceinline__ void dot(const KeptLine<kDim>* kept, BlockScores* scores, int strip) {
    constexpr int kTiles = BlockScores::kTiles;
#pragma unroll
    for (int line = 0; line < kCount; ++line) {
      if (strip == 0) scores[line] = {};
    }
    for_fragments<kDim / 32 * kTiles>(
        [&](int i) {
          return panels_[i / kTiles / kStepHalves].fragment(0, i % kTiles, i / kTiles % kStepHalves);
        },
        [&](int i, Chunk rows) {
#pragma unroll
          for (int line = 0; line < kCount; ++line) {
            Sums& sums = scores[line].tiles[i % kTiles];
            sums = multiply_add<T>(rows, kept[line].parts[i / kTiles], sums);
          }
        });
  }

 private:
  Panel<kBlockRows> panels_[kDim / 64];
};

// A block in LDS, transposed, for taking weighted sums of its rows.
template <class T, int kDim>
class MixedRows {
 public:
  __device__ __forceinline__ void put(const Patch<kDim / kChunkElements>& patch) {
    put_columns(panel_, patch);
  }

  // The weights are rounded to T.
  template <int kCount = 1>
  __device__ __forceinline__ void mix(const BlockScores* weights, Mixture<kDim>* mixtures) {
    constexpr int kTiles = kDim / kMfmaLines;
    Chunk rounded[kCount];
    const auto read = [&](int i) { return panel_.fragment(0, i % kTiles, i / kTiles); };
    for_fragments<kStepHalves * kTiles>(read, [&](int i, Chunk columns) {
#pragma unroll
      for (int line = 0; line < kCount; ++line) {
        if (i % kTiles == 0) rounded[line] = weights[line].template rounded<T>(i / kTiles);
        Sums& sums = mixtures[line].tiles[i % kTiles];
        sums = multiply_add<T>(columns, rounded[line], sums);
      }
    });
  }

 private:
  Panel<kDim> panel_;
};

// One block of two tensors, on its way to LDS. What lies outside the positions that are wanted, or past the
// head's end, may be anything, so it is replaced by rows and columns that do exist. Those meet only zeros.
template <class Element, int kDim>
class BlockPair {
  using Widened = Patch<kDim / kChunkElements>;
  using Held = std::conditional_t<sizeof(Element) == 1, uint64_t, Chunk>;

 public:
  __device__ BlockPair(Span wanted, int dim) : wanted_(wanted), dim_(dim) {}

  // The block's other threads have no share.
  __device__ static bool is_mine() { return threadIdx.x < 2 * kDim; }

  // The position of this thread's i-th row. The four are in one page.
  __device__ int position(int block, int i) const {
    return max(min(block * kBlockRows + Widened::first_row() + i, wanted_.end - 1), wanted_.first);
  }

  // Of the first tensor, or of both. row(which, position) points into either.
  template <class Row>
  __device__ __forceinline__ void fetch(int block, int strip, Row row, bool both = true) {
    const int column = strip + Widened::chunk() * kChunkElements;
#pragma unroll
    for (int i = 0; i < 2 * Widened::kRows; ++i) {
      if (i < Widened::kRows || both)
        held_[i / 4][i % 4] =
            load_unaligned<Held>(row(i / 4, position(block, i % 4)) + (column < dim_ ? column : 0));
    }
  }

  __device__ __forceinline__ Widened operator[](int which) const {
    const auto& rows = held_[which];
    return {{widened(rows[0]), widened(rows[1]), widened(rows[2]), widened(rows[3])}};
  }

 private:
  __device__ static Chunk widened(Chunk chunk) { return chunk; }

  // FP8 fits bf16 exactly.
  __device__ static Chunk widened(uint64_t codes) {
    const Floats<8> x = std::bit_cast<Stored<Fp8, 8>>(codes).widened();
    const auto pair = [&](int i) { return halves_of(__float_as_uint(x[i]), __float_as_uint(x[i + 1]), 1); };
    return Chunk{pair(0), pair(2), pair(4), pair(6)};
  }

  Span wanted_;
  int dim_;
  Held held_[2][Widened::kRows];
};

// Masks kept queries against a block of keys. place(line) is a query's place in its tile, and never falls.
template <class T, class Place>
__device__ __forceinline__ void mask_keys(BlockScores& scores, const AttentionOperands<T>& op,
                                          const Tile& tile, int block, Place place) {
  const Span seen_by_all{op.keys_seen(tile, place(kMfmaLines - 1)).first, op.keys_seen(tile, place(0)).end};
  if (!covers(seen_by_all, block)) scores.mask(block * kBlockRows, op.keys_seen(tile, place(my_line())));
  if (op.key_mask == nullptr) return;
  const int position = min(block * kBlockRows + lane_index(), tile.end_position - 1);
  const uint64_t hidden = ballot(op.is_hidden(op.key_origin(tile) + position)) >> scores.first_row();
  scores.update([&](float score, int row) { return (hidden >> row & 1) != 0 ? -INFINITY : score; });
}

}  // namespace tonic::gpu
