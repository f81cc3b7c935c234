#pragma once

// The one inner loop of every matrix product, attention's included.
//
// A tile of sums, some rows by some panels, stays in registers with an output in each lane. For each step of
// the depth, in order, it takes one multiply-add with a left value broadcast to all lanes. No sum is ever
// split or reduced across lanes, and parking one in memory as a float changes nothing, so an output's bits do
// not depend on the shape of its tile or on how the depth is cut. That is the numerics contract.
//
// E is the element that is multiplied: float, or Bf16 for pair products, whose step is two elements deep.
// Either way a step is one 32-bit word. W is the element in which the right factor is stored.

#include <array>

#include "backend/cpu/packing.h"
#include "backend/cpu/simd/vectors.h"

namespace tonic::cpu::TONIC_ISA {

constexpr int kPanelVectors = kPanelWidth / kLanes;
constexpr int kMaxTilePanels = 4;

// A tile takes registers for its rows of sums, for one row of the right factor, and two more. Tiles of few
// rows are wider, to keep enough independent sums in flight.
constexpr int kTileRows = std::min(6, (kRegisters - 2) / kPanelVectors - 1);

constexpr int tile_panels(int rows) {
  return std::min((kRegisters - 2) / (rows + 1) / kPanelVectors, kMaxTilePanels);
}

// The element in which activations of type T are multiplied.
template <class T>
using Multiplied = std::conditional_t<kHasPairProducts && std::is_same_v<T, Bf16>, Bf16, float>;

// Strides count elements.
template <class E>
struct Left {
  const E* data;
  int64_t row_stride;
  int64_t step_stride = kGroupDepth<E>;
};

// Panels of groups, as in packing.h, with any distance between them. Whole panels are read.
template <class W>
struct Right {
  static constexpr bool kIsMxfp4 = std::is_same_v<W, Fp4Pair>;
  static constexpr int64_t kGroupsInBlock = kMxBlock / kGroupDepth<Fp4Pair>;

  const W* data;
  int64_t group_stride;
  int64_t panel_stride = kGroupElements<W>;

  // MXFP4's. Both are packed, with a group of these for each block of groups of `data`.
  const uint8_t* exponents = nullptr;

  TONIC_INLINE Right from(int64_t panel, int64_t group) const {
    const int64_t offset = panel * panel_stride + group * group_stride;
    return {data + offset, group_stride, panel_stride,
            kIsMxfp4 ? exponents + offset / kGroupsInBlock : nullptr};
  }
};

struct Extent {
  int64_t rows;
  int64_t cols;
  int64_t depth;
};

// `apart` sums the product from zero and then adds it, which loses less over a long depth. The bits then
// depend on where the depth is cut.
enum class Start : uint8_t { from_zero, from_sums, apart };

template <class E, class W>
constexpr int kStepsInGroup = kGroupDepth<W> / kGroupDepth<E>;

// Turns the groups of some panels, visited in order, into words of E.
template <class E, class W, int Panels>
class GroupReader {
 public:
  TONIC_INLINE explicit GroupReader(const Right<W>& right) : right_(right) {}

  TONIC_INLINE void move_to(int64_t group) {
    group_ = right_.data + group * right_.group_stride;
    if constexpr (sizeof(W) == 1) {
      // Widening fills the processor's window with arithmetic, which leaves too few loads in flight.
      constexpr int64_t kBytesAhead = 2048;
#pragma GCC unroll 4
      for (int panel = 0; panel < Panels; ++panel)
        __builtin_prefetch(group_ + panel * right_.panel_stride + kBytesAhead);
    }
    if constexpr (Right<W>::kIsMxfp4) {
      if (group % Right<W>::kGroupsInBlock != 0) return;
#pragma GCC unroll 8
      for (int v = 0; v < Panels * kPanelVectors; ++v) {
        const uint8_t* exponents = right_.from(v / kPanelVectors, group).exponents;
        scales_[v] = Floats(load_bytes(exponents + v % kPanelVectors * kLanes) << 23);
      }
    }
  }

  // The v-th vector, counting across the panels, of one step of the group.
  TONIC_INLINE Words operator()(int step, int v) const {
    const W* group = group_ + v / kPanelVectors * right_.panel_stride;
    const W* lanes = group + v % kPanelVectors * kLanes * kGroupColumns<W>;
    if constexpr (std::is_same_v<W, E>) {
      return read<Words>(lanes);
    } else if constexpr (std::is_same_v<W, Bf16>) {
      return step == 0 ? read<Words>(lanes) << 16 : read<Words>(lanes) & 0xffff0000U;
    } else if constexpr (std::is_same_v<W, Fp8>) {
      if constexpr (std::is_same_v<E, Bf16>) return fp8_as_bf16(group);
      return Words(widen_fp8(group, step, v % kPanelVectors));
    } else {
      // A code times its scale is exact in bf16.
      const auto first = Words(widen_fp4(group, 0, v % kPanelVectors) * scales_[v]);
      const auto second = Words(widen_fp4(group, 1, v % kPanelVectors) * scales_[v]);
      if constexpr (std::is_same_v<E, Bf16>) return first >> 16 | second;
      return step == 0 ? first : second;
    }
  }

 private:
  Right<W> right_;
  const W* group_ = nullptr;
  Floats scales_[Panels * kPanelVectors] = {};
};

template <int Rows, int Panels, class E, class W>
void multiply_tile(const Left<E>& left, const Right<W>& right, int64_t groups, View<float> sums,
                   Start start) {
  constexpr int kVectors = Panels * kPanelVectors;
  Floats tile[Rows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) {
    const int row = i / kVectors;
    const int v = i % kVectors;
    tile[row][v] = start == Start::from_sums ? load(sums[row] + v * kLanes) : Floats{};
  }

  const E* column = left.data;
  GroupReader<E, W, Panels> reader(right);
  for (int64_t group = 0; group < groups; ++group) {
    reader.move_to(group);
#pragma GCC unroll 2
    for (int step = 0; step < kStepsInGroup<E, W>; ++step, column += left.step_stride) {
      Words across[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) across[v] = reader(step, v);
#pragma GCC unroll 24
      for (int i = 0; i < Rows * kVectors; ++i) {
        const int row = i / kVectors;
        const int v = i % kVectors;
        const E* value = column + row * left.row_stride;
        if constexpr (std::is_same_v<E, Bf16>) {
          tile[row][v] = pair_mul_add(Words{} + read<uint32_t>(value), across[v], tile[row][v]);
        } else {
          tile[row][v] = mul_add(splat(*value), Floats(across[v]), tile[row][v]);
        }
      }
    }
  }

#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) {
    float* target = sums[i / kVectors] + i % kVectors * kLanes;
    const Floats sum = tile[i / kVectors][i % kVectors];
    store(target, start == Start::apart ? load(target) + sum : sum);
  }
}

// The tile of r rows and p panels is at (r - 1) * kMaxTilePanels + p - 1.
template <class E, class W>
constexpr auto kTiles = []<int... Index>(std::integer_sequence<int, Index...>) {
  constexpr auto rows = [](int index) { return index / kMaxTilePanels + 1; };
  constexpr auto panels = [](int index) { return index % kMaxTilePanels + 1; };
  return std::array{&multiply_tile<rows(Index), std::min(panels(Index), tile_panels(rows(Index))), E, W>...};
}(std::make_integer_sequence<int, kTileRows * kMaxTilePanels>{});

// sums = left x right, or sums += it. The columns are rounded up to whole panels, the depth to whole groups.
template <class E, class W>
TONIC_INLINE void multiply(Left<E> left, const Right<W>& right, Extent extent, View<float> sums,
                           Start start) {
  const int64_t groups = ceil_div(extent.depth, kGroupDepth<W>);
  const int64_t all_panels = ceil_div(extent.cols, kPanelWidth);
  for (int64_t row = 0; row < extent.rows; row += kTileRows, left.data += kTileRows * left.row_stride) {
    const int rows = std::min<int64_t>(kTileRows, extent.rows - row);
    const int widest = rows == kTileRows ? tile_panels(kTileRows) : tile_panels(rows);  // Spares a division.
    for (int64_t panel = 0; panel < all_panels; panel += widest) {
      const int panels = std::min<int64_t>(widest, all_panels - panel);
      kTiles<E, W>[(rows - 1) * kMaxTilePanels + panels - 1](left, right.from(panel, 0), groups,
                                                             sums.from(row, panel * kPanelWidth), start);
    }
  }
}

}  // namespace tonic::cpu::TONIC_ISA
