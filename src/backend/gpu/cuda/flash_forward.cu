// Flash attention on mma.sync, for training, prefill and decode alike.
//
// Rows are (token, query head) pairs of one KV head, so a group's heads share each key that is loaded. A
// block takes four warps' worth of a tile's rows and streams the sequence's key blocks through shared memory.
//
// Each row folds in the key blocks in order, with an online softmax. A block that a row cannot see leaves its
// maximum, sum and output exactly as they were, so its bits do not depend on which rows it shares a warp
// with.

#include "backend/gpu/cuda/flash.cuh"
#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWave;

template <int kDim, int kWarpRows, int kStages>
struct ForwardLayout {
  SharedRow<kDim> queries[kWarps * kWarpRows];
  KeyBlock<kDim> stages[kStages];
};

template <int kRows, int kDim>
class OnlineSoftmax {
 public:
  using Scores = WarpTile<kRows, kKeyBlock>;

  __device__ explicit OnlineSoftmax(float scale) : exponent_scale_(scale * kLog2E) {
    for (float& value : largest_) value = -1e30F;  // Finite, for a row that sees nothing in its first block.
  }

  __device__ __forceinline__ void add(Scores& scores, const SharedRow<kDim>* values) {
#pragma unroll
    for (int i = 0; i < Scores::kMyRows; ++i) {
      float largest = largest_[i];
      for (const float score : scores.values[i]) largest = fmaxf(largest, score);
      largest = wave_reduce<Scores::kLanesInRow>(largest, Max{});

      const float decay = fast_exp2((largest_[i] - largest) * exponent_scale_);
      const float shift = -largest * exponent_scale_;
      largest_[i] = largest;
      sums_[i] *= decay;
      for (float& score : scores.values[i])
        sums_[i] += score = fast_exp2(fmaf(score, exponent_scale_, shift));
      for (float& value : mixed_.values[i]) value *= decay;
    }
    mix_rows(mixed_, scores, values);
  }

  // Divides by the denominators, which sink(row) joins, and calls report(row, ln denominator) from one lane
  // for each row.
  template <class Sink, class Report>
  __device__ __forceinline__ WarpTile<kRows, kDim>& finish(Sink sink, Report report) {
#pragma unroll
    for (int i = 0; i < Scores::kMyRows; ++i) {
      const float own = largest_[i] * exponent_scale_;
      const float sunk = sink(Scores::row(i)) * kLog2E;
      const float top = fmaxf(own, sunk);
      const float decay = fast_exp2(own - top);
      const float sum = fmaf(wave_reduce<Scores::kLanesInRow>(sums_[i], Sum{}), decay, fast_exp2(sunk - top));
      const float factor = decay / sum;
      for (float& value : mixed_.values[i]) value *= factor;
      if (Scores::col(0) == 0) report(Scores::row(i), (top + log2f(sum)) / kLog2E);
    }
    return mixed_;
  }

 private:
  float exponent_scale_;
  float largest_[Scores::kMyRows];
  float sums_[Scores::kMyRows] = {};  // Over this thread's columns only.
  WarpTile<kRows, kDim> mixed_;
};

template <int kDim, int kWarpRows, int kStages>
__global__ void __launch_bounds__(kThreads)
    flash_forward(const __grid_constant__ AttentionOperands<Bf16> op) {
  begin_kernel();
  constexpr int kBlockRows = kWarps * kWarpRows;
  auto& shared = shared_memory<ForwardLayout<kDim, kWarpRows, kStages>>();
  const int group = op.heads.group();
  const int kv_head = blockIdx.x % op.heads.kv;
  SharedRow<kDim>* my_queries = shared.queries + wave_index() * kWarpRows;

  op.tiles.for_mine([&](const Tile& tile) {
    const int tile_rows = tile.rows * group;
    const auto token_of = [&](int row) { return tile.first_row + row / group; };
    const auto head_of = [&](int row) { return kv_head * group + row % group; };
    const auto position_of = [&](int row) { return tile.first_position + min(row, tile_rows - 1) / group; };
    const KeysAndValues<Bf16> source = op.keys_and_values(tile, kv_head);

    for (int first = blockIdx.x / op.heads.kv * kBlockRows; first < tile_rows;
         first += gridDim.x / op.heads.kv * kBlockRows) {
      const int my_first = first + wave_index() * kWarpRows;
      const int seen_by_block = position_of(first + kBlockRows - 1) + 1;
      const int my_earliest = position_of(my_first);
      const int my_latest = position_of(my_first + kWarpRows - 1);

      __syncthreads();
      copy_rows<kThreads>(shared.queries, tile_rows - first, op.heads.dim, [&](int row) {
        return op.qkv[token_of(first + row)] + op.query_column(head_of(first + row));
      });
      OnlineSoftmax<kWarpRows, kDim> softmax(op.scale);
      pipeline<kStages>(
          op.first_key(position_of(first)) / kKeyBlock, ceil_div(seen_by_block, kKeyBlock),
          [&](int block, int stage) {
            shared.stages[stage].template copy<kThreads>(source, block, seen_by_block, op.heads.dim);
          },
          [&](int block, int stage) {
            const int first_key = block * kKeyBlock;
            const int nearest = my_earliest - (first_key + kKeyBlock - 1);
            const int farthest = my_latest - first_key;
            if (my_first >= tile_rows || farthest < 0 || nearest >= op.window) return;
            auto scores = dot_rows<kWarpRows, kKeyBlock>(my_queries, shared.stages[stage].keys);
            mask(scores, op.window, nearest, farthest,
                 [&](int row, int key) { return position_of(my_first + row) - first_key - key; });
            softmax.add(scores, shared.stages[stage].values);
          });

      auto& mixed = softmax.finish([&](int row) { return op.sink(head_of(my_first + row)); },
                                   [&](int row, float log_sum) {
                                     row += my_first;
                                     if (op.log_sums && row < tile_rows)
                                       op.log_sums[token_of(row)][head_of(row)] = log_sum;
                                   });
      store_rows(mixed, my_queries, tile_rows - my_first, op.heads.dim, [&](int row) {
        return op.out[token_of(my_first + row)] + op.query_column(head_of(my_first + row));
      });
    }
  });
}

template <int kDim, int kWarpRows, int kStages>
Kernel bind_forward(const char* name, const Device& device, const Attention& op, int tokens_in_tile) {
  const int64_t parts = ceil_div(tokens_in_tile * op.heads.group(), kWarps * kWarpRows);
  const int64_t tiles = tiles_in_grid(op.tiles, op.out.rows, static_cast<bool>(op.cache));
  return bind_kernel(
      name, device, flash_forward<kDim, kWarpRows, kStages>,
      {blocks(parts * op.heads.kv, tiles), kThreads, sizeof(ForwardLayout<kDim, kWarpRows, kStages>)}, op);
}

}  // namespace

Kernel prepare_flash(const Device& device, const Attention& op) {
  const bool decoding = op.cache && op.page_table.rows >= op.out.rows;
  return for_head_dim(op.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return decoding ? bind_forward < kDim, 16,
           kDim == 128 ? 2 : 4 > ("flash_decode", device, op, 1)
                    : bind_forward<kDim, 32, 2>("flash", device, op, Tile::kRows);
  });
}

}  // namespace tonic::gpu
