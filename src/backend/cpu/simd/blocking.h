#pragma once

// Cuts products into tasks. Work is split over outputs and never over the depth; tiles.h gives the order of
// the sums. The products of all experts are one job.
//
// With many rows, a task owns a block of the output and walks the depth in chunks. It stages the left
// factor's chunk to stay in the second-level cache, and the right factor's one strip at a time, each as wide
// as a tile. With few rows and a packed weight there is nothing to reuse, and tiles stream the panels.

#include "backend/cpu/simd/factors.h"

namespace tonic::cpu::TONIC_ISA {

constexpr int64_t kStripWidth = tile_panels(kTileRows) * kPanelWidth;
constexpr int64_t kChunkSteps = 256;
constexpr int64_t kMaxBlockRows = 264;
constexpr int64_t kMaxBlockCols = 512;
constexpr int64_t kMaxStreamedRows = 3 * kTileRows;
constexpr int64_t kStreamedCols = kMaxTilePanels * kPanelWidth;

// The packed scales of a right factor that has one for each `depth` of a column. Each group is summed apart,
// and then scaled and added in order. A chunk holds whole groups.
struct ScaleGroups {
  View<float> panels{};
  int64_t depth = 0;  // Zero without any.
};

// left x right. finish(row, first_column, sums, columns) receives it in pieces of rows.
template <class LeftFactor, class RightFactor, class Finish>
struct Product {
  static constexpr bool kCanStream = requires(RightFactor factor) { factor.in_place(Part{}); };

  LeftFactor left;
  RightFactor right;
  Extent extent;
  Finish finish;
  Start later_chunks = Start::from_sums;  // As when streamed. A gradient, which never is, may sum them apart.
  ScaleGroups groups{};

  bool is_streamed() const { return kCanStream && extent.rows <= kMaxStreamedRows; }
};

template <class LeftFactor, class RightFactor, class Finish>
Product(LeftFactor, RightFactor, Extent, Finish, Start = {}, ScaleGroups = {})
    -> Product<LeftFactor, RightFactor, Finish>;

// The largest blocks that keep the threads evenly busy on products of one size. Smaller ones stage more.
inline Extent block_for(Extent product, int64_t products, int threads) {
  constexpr int64_t kMinSide = 64;
  int64_t down = ceil_div(product.rows, kMaxBlockRows);
  int64_t across = ceil_div(product.cols, kMaxBlockCols);
  while (true) {
    const Extent block{round_up(ceil_div(product.rows, down), kTileRows),
                       round_up(ceil_div(product.cols, across), kStripWidth)};
    const int64_t tasks = products * ceil_div(product.rows, block.rows) * ceil_div(product.cols, block.cols);
    const bool is_even = tasks >= 2 * threads && 10 * tasks >= 9 * round_up(tasks, threads);
    if (threads == 1 || is_even || std::max(block.rows, block.cols) <= kMinSide) return block;
    ++(block.cols >= block.rows ? across : down);
  }
}

// One task's share of a product's output, and its scratch.
template <class E>
struct BlockTask {
  static constexpr int64_t kChunk = kChunkSteps * kGroupDepth<E>;

  int64_t top;
  int64_t rows;
  int64_t first_col;
  int64_t cols;

  View<E> chunk;          // Of the left factor.
  View<E> strip;          // Of the right factor.
  View<E> streamed_rows;  // The whole left factor, when it has few rows.
  View<float> sums;
  ScaleGroups groups;

  void run(const auto& product) const {
    product.is_streamed() ? stream(product) : walk_in_chunks(product);
    for (int64_t row = 0; row < rows; ++row) product.finish(top + row, first_col, sums[row], cols);
  }

  template <class AnyProduct>
  void stream(const AnyProduct& product) const {
    if constexpr (AnyProduct::kCanStream) {
      const int64_t depth = product.extent.depth;
      product.left.stage_left({top, rows, 0, depth}, streamed_rows);
      const Part all{first_col, cols, 0, depth};
      multiply_part({streamed_rows.data, streamed_rows.stride}, rows, product.right.in_place(all), all, sums,
                    Start::from_zero);
    }
  }

  void walk_in_chunks(const auto& product) const {
    const auto strip_at = [&](int64_t col, int64_t k) {
      return Part{first_col + col, std::min(kStripWidth, cols - col), k,
                  std::min(kChunk, product.extent.depth - k)};
    };
    for (int64_t k = 0; k < product.extent.depth; k += kChunk) {
      product.left.stage_left({top, rows, k, strip_at(0, k).depth}, chunk);
      for (int64_t col = 0; col < cols; col += kStripWidth) {
        const Part part = strip_at(col, k);
        const Part next = col + kStripWidth < cols ? strip_at(col + kStripWidth, k) : strip_at(0, k + kChunk);
        product.right.stage_right(part, strip);
        multiply_strip(part, k == 0 ? Start::from_zero : product.later_chunks,
                       next.depth > 0 ? product.right.prefetcher(next) : Prefetcher());
      }
    }
  }

  // Fetches the next strip meanwhile.
  TONIC_OUT_OF_LINE void multiply_strip(const Part& part, Start start, Prefetcher next) const {
    const View<float> strip_sums = sums.from(0, part.first_line - first_col);
    const int64_t lines_per_tile = ceil_div(next.lines() * kTileRows, rows);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const int64_t end = std::min(row + kTileRows, rows);
      next.advance(lines_per_tile);
      for (int64_t below = end; below < std::min(end + kTileRows, rows); ++below) {
        prefetch(strip_sums[below], kStripWidth);
      }
      multiply_part({chunk[row], chunk.stride}, end - row, Right<E>{strip.data, strip.stride}, part,
                    strip_sums.from(row, 0), start);
    }
  }

  // A few rows of the left factor by a part of the right one.
  template <class W>
  TONIC_INLINE void multiply_part(Left<E> left, int64_t height, const Right<W>& right, const Part& part,
                                  View<float> target, Start start) const {
    if (groups.depth == 0) return multiply(left, right, {height, part.lines, part.depth}, target, start);
    alignas(kCacheLine) float partials[kMaxStreamedRows][kStreamedCols];
    for (int64_t k = 0; k < part.depth; k += groups.depth, start = Start::from_sums) {
      multiply(Left<E>{left.data + k, left.row_stride}, right.from(0, k / kGroupDepth<W>),
               {height, part.lines, std::min(groups.depth, part.depth - k)}, {partials[0], kStreamedCols},
               Start::from_zero);
      const View<float> scales = groups.panels.from(part.first_line / kPanelWidth,
                                                    (part.first_depth + k) / groups.depth * kPanelWidth);
      for (int64_t col = 0; col < part.lines; col += kLanes) {
        const Floats scale = load(scales[col / kPanelWidth] + col % kPanelWidth);
        for (int64_t row = 0; row < height; ++row) {
          const Floats earlier = start == Start::from_zero ? Floats{} : load(target[row] + col);
          store(target[row] + col, mul_add(load(partials[row] + col), scale, earlier));
        }
      }
    }
  }
};

// What is known of the experts' products before the routes are.
struct Outline {
  int64_t experts;
  Extent largest;
  int64_t typical_rows;
  int64_t busy_experts;  // At most.
};

// Computes product_of(expert) for each expert, in elements of E.
template <class E, class ProductOf>
void multiply_all(const Outline& outline, Job& job, const ProductOf& product_of) {
  const Extent& largest = outline.largest;
  Extent block = block_for({outline.typical_rows, largest.cols}, outline.busy_experts, job.threads());
  if (outline.typical_rows < largest.rows)
    block.rows = round_up(std::min(largest.rows, kMaxBlockRows), kTileRows);

  const int64_t most_streamed =
      decltype(product_of(0))::kCanStream ? std::min(largest.rows, kMaxStreamedRows) : 0;
  const auto chunks = job.per_worker<E>(round_up(block.rows, kLanes), staggered<E>(BlockTask<E>::kChunk));
  const auto strips = job.per_worker<E>(kChunkSteps, kStripWidth * kGroupDepth<E>);
  const auto streamed_rows = job.per_worker<E>(most_streamed, staggered<E>(largest.depth));
  const auto sums = job.per_worker<float>(std::max(block.rows, most_streamed),
                                          staggered<float>(std::max(block.cols, kStreamedCols)));
  int64_t* first_tasks = job.shared<int64_t>(1, outline.experts + 1).data;
  if (job.is_rehearsal()) return;

  const auto block_of = [&](const auto& product) {
    return product.is_streamed() ? Extent{kMaxStreamedRows, kStreamedCols} : block;
  };
  first_tasks[0] = 0;
  for (int64_t expert = 0; expert < outline.experts; ++expert) {
    const auto product = product_of(expert);
    const Extent size = block_of(product);
    const int64_t blocks =
        ceil_div(product.extent.rows, size.rows) * ceil_div(product.extent.cols, size.cols);
    first_tasks[expert + 1] = first_tasks[expert] + (product.extent.depth > 0 ? blocks : 0);
  }

  job.for_each(first_tasks[outline.experts], [&](int64_t task, int worker) {
    int64_t expert = 0;
    while (first_tasks[expert + 1] <= task) ++expert;
    const auto product = product_of(expert);
    const Extent size = block_of(product);
    const int64_t down = ceil_div(product.extent.rows, size.rows);
    const int64_t top = (task - first_tasks[expert]) % down * size.rows;
    const int64_t first_col = (task - first_tasks[expert]) / down * size.cols;
    BlockTask<E>{.top = top,
                 .rows = std::min(size.rows, product.extent.rows - top),
                 .first_col = first_col,
                 .cols = std::min(size.cols, product.extent.cols - first_col),
                 .chunk = chunks[worker],
                 .strip = strips[worker],
                 .streamed_rows = streamed_rows[worker],
                 .sums = sums[worker],
                 .groups = product.groups}
        .run(product);
  });
}

}  // namespace tonic::cpu::TONIC_ISA
