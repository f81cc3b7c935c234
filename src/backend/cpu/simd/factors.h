#pragma once

// The forms in which a product's factors are stored. Each can stage a part of itself for tiles.h: on the left
// as [line][step], on the right as [step][line].

#include "backend/cpu/simd/staging.h"
#include "backend/cpu/simd/tiles.h"

namespace tonic::cpu::TONIC_ISA {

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

  View<T> matrix;

  template <class E>
  void stage_left(const Part& part, View<E> target) const {
    if constexpr (kLinesAreRows) {
      stage<depth>(corner(part), part.lines, part.depth, target);
    } else {
      stage_transposed<depth>(corner(part), part.depth, part.lines, target);
    }
  }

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
    return kLinesAreRows ? matrix.from(part.first_line, part.first_depth)
                         : matrix.from(part.first_depth, part.first_line);
  }
};

template <class W>
struct PackedFactor {
  Right<W> all;

  // A part's panels, for tiles to read where they lie.
  Right<W> in_place(const Part& part) const {
    return all.from(part.first_line / kPanelWidth, part.first_depth / kGroupDepth<W>);
  }

  template <class E>
  void stage_right(const Part& part, View<E> target) const {
    constexpr int kSteps = kStepsInGroup<E, W>;
    const int64_t groups = ceil_div(part.depth, kGroupDepth<W>);
    for (int64_t line = 0; line < part.lines; line += kPanelWidth) {
      GroupReader<E, W, 1> reader(in_place(part).from(line / kPanelWidth, 0));
      for (int64_t group = 0; group < groups; ++group) {
        reader.move_to(group);
        Words words[kSteps * kPanelVectors];
#pragma GCC unroll 8
        for (int i = 0; i < kSteps * kPanelVectors; ++i)
          words[i] = reader(i / kPanelVectors, i % kPanelVectors);
#pragma GCC unroll 8
        for (int i = 0; i < kSteps * kPanelVectors; ++i) {
          const int64_t word = line + i % kPanelVectors * kLanes;
          write(target[group * kSteps + i / kPanelVectors] + word * kGroupDepth<E>, words[i]);
        }
      }
    }
  }

  Prefetcher prefetcher(const Part& part) const {
    return {View<const W>{in_place(part).data, all.panel_stride}, ceil_div(part.lines, kPanelWidth),
            ceil_div(part.depth, kGroupDepth<W>) * kGroupElements<W>};
  }
};

}  // namespace tonic::cpu::TONIC_ISA
