#pragma once

// Linear and its two gradients. Work is split over outputs and never over the depth; tiles.h gives the order
// of the sums.
//
// With many rows, a task owns a block of the output and walks the depth in chunks. It stages the left
// factor's chunk to stay in the second-level cache, and the right factor's one strip at a time, each as wide
// as a tile. With few rows and a packed weight there is nothing to reuse, and tiles read the panels where
// they lie.

#include "backend/cpu/simd/staging.h"
#include "backend/cpu/simd/tiles.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// The element in which activations of type T are multiplied.
template <class T>
using Multiplied = std::conditional_t<kHasPairProducts, T, float>;

constexpr int64_t kStripWidth = tile_panels(kTileRows) * kPanelWidth;
constexpr int64_t kChunkSteps = 256;
constexpr int64_t kMaxBlockRows = 264;
constexpr int64_t kMaxBlockCols = 512;
constexpr int64_t kMaxStreamedRows = 2 * kTileRows;

// A range of a factor's lines (the left one's rows, the right one's columns) and a range of the depth.
struct Part {
  int64_t first_line;
  int64_t lines;
  int64_t first_depth;
  int64_t depth;
};

// Fetches evenly spaced runs of memory into the cache, a few lines at a time between other work.
class Prefetcher {
 public:
  Prefetcher() = default;

  template <class T>
  Prefetcher(View<T> runs, int64_t count, int64_t length)
      : runs_{reinterpret_cast<const std::byte*>(runs.data), runs.stride * int64_t{sizeof(T)}},
        count_(count),
        bytes_(length * sizeof(T)) {}

  int64_t lines() const { return count_ * ceil_div(bytes_, kCacheLine); }

  void advance(int64_t lines) {
    for (; lines > 0 && run_ < count_; --lines) {
      __builtin_prefetch(runs_[run_] + offset_, /*rw=*/0, /*locality=*/2);
      offset_ += kCacheLine;
      if (offset_ >= bytes_) {
        offset_ = 0;
        ++run_;
      }
    }
  }

 private:
  View<const std::byte> runs_{};
  int64_t count_ = 0;
  int64_t bytes_ = 0;
  int64_t run_ = 0;
  int64_t offset_ = 0;
};

template <class T, Depth depth>
struct RowMajorFactor {
  static constexpr bool kLinesAreRows = depth == Depth::along_rows;

  const Tensor& tensor;

  // To [line][step].
  template <class E>
  void stage_left(const Part& part, View<E> target) const {
    if constexpr (kLinesAreRows) {
      stage<depth>(corner(part), part.lines, part.depth, target);
    } else {
      stage_transposed<depth>(corner(part), part.depth, part.lines, target);
    }
  }

  // To [step][line].
  template <class E>
  void stage_right(const Part& part, View<E> target) const {
    if constexpr (kLinesAreRows) {
      stage_transposed<depth>(corner(part), part.lines, part.depth, target);
    } else {
      stage<depth>(corner(part), part.depth, part.lines, target);
    }
  }

  Prefetcher prefetcher(const Part& part) const {
    return kLinesAreRows ? Prefetcher(corner(part), part.lines, part.depth)
                         : Prefetcher(corner(part), part.depth, part.lines);
  }

  View<T> corner(const Part& part) const {
    return kLinesAreRows ? view_of<T>(tensor).from(part.first_line, part.first_depth)
                         : view_of<T>(tensor).from(part.first_depth, part.first_line);
  }
};

template <class W>
struct PackedFactor {
  static constexpr int64_t kGroupElements = kPanelWidth * kGroupDepth<W>;

  const Tensor& tensor;

  template <class E>
  void stage_right(const Part& part, View<E> target) const {
    constexpr int kSteps = kStepsInGroup<E, W>;
    const View<W> source = panels(part);
    const int64_t groups = ceil_div(part.depth, kGroupDepth<W>);
    for (int64_t line = 0; line < part.lines; line += kPanelWidth) {
      const W* group = source[line / kPanelWidth];
      for (int64_t index = 0; index < groups; ++index, group += kGroupElements) {
        Words words[kSteps * kPanelVectors];
#pragma GCC unroll 8
        for (int i = 0; i < kSteps * kPanelVectors; ++i) {
          words[i] = read_step<E>(group, i / kPanelVectors, i % kPanelVectors);
        }
#pragma GCC unroll 8
        for (int i = 0; i < kSteps * kPanelVectors; ++i) {
          const int64_t word = line + i % kPanelVectors * kLanes;
          write(target[index * kSteps + i / kPanelVectors] + word * kGroupDepth<E>, words[i]);
        }
      }
    }
  }

  Prefetcher prefetcher(const Part& part) const {
    return {panels(part), ceil_div(part.lines, kPanelWidth), part.depth * kPanelWidth};
  }

  // With a panel for a row.
  View<W> panels(const Part& part) const {
    const View<W> all{tensor.data<W>(), panel_elements<W>(tensor.cols)};
    return all.from(part.first_line / kPanelWidth, part.first_depth * kPanelWidth);
  }
};

// The largest blocks of the output that keep the threads evenly busy. Smaller ones stage their factors more
// often.
inline Extent block_of(Extent whole, int threads) {
  constexpr int64_t kMinSide = 64;
  int64_t down = ceil_div(whole.rows, kMaxBlockRows);
  int64_t across = ceil_div(whole.cols, kMaxBlockCols);
  while (true) {
    const Extent block{round_up(ceil_div(whole.rows, down), kTileRows),
                       round_up(ceil_div(whole.cols, across), kStripWidth)};
    const int64_t tasks = ceil_div(whole.rows, block.rows) * ceil_div(whole.cols, block.cols);
    const bool is_even = tasks >= 2 * threads && 10 * tasks >= 9 * round_up(tasks, threads);
    if (threads == 1 || is_even || std::max(block.rows, block.cols) <= kMinSide) return block;
    ++(block.cols >= block.rows ? across : down);
  }
}

// Calls finish(row, first_column, sums, columns) on pieces of rows that cover left x right.
template <class E, class LeftFactor, class RightFactor, class Finish>
void multiply_in_blocks(const LeftFactor& left, const RightFactor& right, Extent whole, Job& job,
                        const Finish& finish) {
  constexpr int64_t kChunk = kChunkSteps * kGroupDepth<E>;
  const Extent block = block_of(whole, job.threads());
  const PerWorker<E> left_chunks = job.per_worker<E>(round_up(block.rows, kLanes), staggered<E>(kChunk));
  const PerWorker<E> strips = job.per_worker<E>(kChunkSteps, kStripWidth * kGroupDepth<E>);
  // The rows of one more tile are there to be prefetched, after the last.
  const PerWorker<float> block_sums =
      job.per_worker<float>(block.rows + kTileRows, staggered<float>(block.cols));

  const int64_t down = ceil_div(whole.rows, block.rows);
  job.for_each(down * ceil_div(whole.cols, block.cols), [&](int64_t task, int worker) {
    const int64_t top = task % down * block.rows;
    const int64_t first_col = task / down * block.cols;
    const int64_t rows = std::min(block.rows, whole.rows - top);
    const int64_t cols = std::min(block.cols, whole.cols - first_col);
    const View<E> chunk = left_chunks[worker];
    const View<E> strip = strips[worker];
    const View<float> sums = block_sums[worker];
    const auto strip_at = [&](int64_t col, int64_t k) {
      return Part{first_col + col, std::min(kStripWidth, cols - col), k, std::min(kChunk, whole.depth - k)};
    };

    for (int64_t k = 0; k < whole.depth; k += kChunk) {
      const int64_t depth = std::min(kChunk, whole.depth - k);
      left.stage_left({top, rows, k, depth}, chunk);
      for (int64_t col = 0; col < cols; col += kStripWidth) {
        const Part part = strip_at(col, k);
        right.stage_right(part, strip);

        const Part next = col + kStripWidth < cols ? strip_at(col + kStripWidth, k) : strip_at(0, k + kChunk);
        Prefetcher ahead = next.depth > 0 ? right.prefetcher(next) : Prefetcher();
        const int64_t lines_per_tile = ceil_div(ahead.lines() * kTileRows, rows);
        for (int64_t row = 0; row < rows; row += kTileRows) {
          ahead.advance(lines_per_tile);
          for (int i = 0; i < kTileRows; ++i) prefetch(sums[row + kTileRows + i] + col, kStripWidth);
          multiply(Left<E>{chunk[row], chunk.stride}, Right<E>{strip.data, strip.stride},
                   {std::min<int64_t>(kTileRows, rows - row), part.lines, depth}, sums.from(row, col),
                   k == 0 ? Start::from_zero : Start::from_sums);
        }
      }
    }
    for (int64_t row = 0; row < rows; ++row) finish(top + row, first_col, sums[row], cols);
  });
}

// The same for few rows, where the time goes into reading the weight once.
template <class E, class LeftFactor, class W, class Finish>
void multiply_streaming(const LeftFactor& left, const PackedFactor<W>& right, Extent whole, Job& job,
                        const Finish& finish) {
  constexpr int64_t kWidth = kMaxTilePanels * kPanelWidth;
  const View<E> x = job.shared<E>(whole.rows, staggered<E>(whole.depth));
  const PerWorker<float> all_sums = job.per_worker<float>(whole.rows, kWidth);

  job.for_each(1, [&](int64_t, int) { left.stage_left({0, whole.rows, 0, whole.depth}, x); });
  job.for_each_row(ceil_div(whole.cols, kWidth), kWidth * whole.depth, [&](int64_t index, int worker) {
    const Part part{index * kWidth, std::min(kWidth, whole.cols - index * kWidth), 0, whole.depth};
    const View<W> panels = right.panels(part);
    const View<float> sums = all_sums[worker];
    multiply(Left<E>{x.data, x.stride}, Right<W>{panels.data, right.kGroupElements, panels.stride},
             {whole.rows, part.lines, whole.depth}, sums, Start::from_zero);
    for (int64_t row = 0; row < whole.rows; ++row) finish(row, part.first_line, sums[row], part.lines);
  });
}

template <class T, class W>
void run_linear(const Linear& op, Job& job) {
  using E = Multiplied<T>;
  const auto finish = [&](int64_t row, int64_t col, const float* sums, int64_t width) {
    T* out = row_of<T>(op.out, row) + col;
    const float* scales = std::is_same_v<W, Fp8> ? op.weight_scales.data<float>() + col : nullptr;
    for (int64_t i = 0; i < width; i += kLanes) {
      // Adding zero hides the one trace that padding the depth can leave, the sign of a zero.
      Floats sum = load(sums + i) + 0.0F;
      if constexpr (std::is_same_v<W, Fp8>) sum = sum * (1 / kFp8Share) * load(scales + i, width - i);
      store(out + i, sum, width - i);
    }
  };

  const RowMajorFactor<T, Depth::along_rows> x{op.x};
  const Extent whole{op.out.rows, op.out.cols, op.x.cols};
  if (!op.weight.packed) {
    multiply_in_blocks<E>(x, RowMajorFactor<W, Depth::along_rows>{op.weight}, whole, job, finish);
  } else if (whole.rows > kMaxStreamedRows) {
    multiply_in_blocks<E>(x, PackedFactor<W>{op.weight}, whole, job, finish);
  } else {
    multiply_streaming<E>(x, PackedFactor<W>{op.weight}, whole, job, finish);
  }
}

template <class T>
void run(const Linear& op, Job& job) {
  op.weight.dtype == DType::fp8 ? run_linear<T, Fp8>(op, job) : run_linear<T, T>(op, job);
}

template <class T>
void run(const LinearInputGrad& op, Job& job) {
  const auto finish = [&](int64_t row, int64_t col, float* sums, int64_t width) {
    if (op.addend) add_to(sums, row_of<T>(op.addend, row) + col, width);
    copy(sums, width, row_of<T>(op.d_x, row) + col);
  };
  multiply_in_blocks<Multiplied<T>>(RowMajorFactor<T, Depth::along_rows>{op.d_out},
                                    RowMajorFactor<T, Depth::down_columns>{op.weight},
                                    {op.d_x.rows, op.d_x.cols, op.d_out.cols}, job, finish);
}

template <class T>
void run(const LinearWeightGrad& op, Job& job) {
  const auto finish = [&](int64_t row, int64_t col, const float* sums, int64_t width) {
    add_to(row_of<float>(op.d_weight, row) + col, sums, width);
  };
  multiply_in_blocks<Multiplied<T>>(RowMajorFactor<T, Depth::down_columns>{op.d_out},
                                    RowMajorFactor<T, Depth::down_columns>{op.x},
                                    {op.d_weight.rows, op.d_weight.cols, op.x.rows}, job, finish);
}

}  // namespace tonic::cpu::TONIC_ISA
