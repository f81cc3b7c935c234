#pragma once

// wgmma: asynchronous matrix multiplies by a warpgroup. A result has 64 rows, of which each of the four warps
// holds 16 as a WarpTile.
//
//   begin_wgmma(sums);  start_...(sums, ...);  commit_wgmma();  ...  await_wgmma<0>(sums);
//
// From beginning to await, the tiles belong to the tensor cores.

#include <type_traits>
#include <utility>

#include "backend/gpu/cuda/ptx/pipeline.cuh"
#include "backend/gpu/cuda/ptx/warp_tile.cuh"

namespace tonic::gpu {

constexpr int kWarpgroup = 4 * kWave;
constexpr int kGroupRows = 64;

// One wgmma consumes this many bytes along the inner dimension.
constexpr int kStepBytes = 32;

// The shuffle tells the compiler that a warp's lanes agree.
__device__ __forceinline__ int warpgroup_index() { return shuffle(threadIdx.x / kWarpgroup, 0); }

// Set the registers of each of a warpgroup's threads. A claim waits for others to yield enough.
template <int kCount>
__device__ __forceinline__ void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving ordinary reads and writes of a tile across this point.
template <int kCols>
__device__ __forceinline__ void pin(WarpTile<16, kCols>& tile) {
  tile.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <int kCols, class T>
__device__ __forceinline__ void pin(Fragments<16, kCols, T>& fragments) {
#pragma unroll
  for (auto& block : fragments.words[0])
    asm volatile("" : "+r"(block[0]), "+r"(block[1]), "+r"(block[2]), "+r"(block[3])::"memory");
}

template <class Tile, int kCount>
__device__ __forceinline__ void pin(Tile (&tiles)[kCount]) {
#pragma unroll
  for (Tile& tile : tiles) pin(tile);
}

template <class... Tiles>
__device__ __forceinline__ void begin_wgmma(Tiles&... tiles) {
  (pin(tiles), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last kPending commits, and takes back the tiles of the finished ones.
template <int kPending, class... Tiles>
__device__ __forceinline__ void await_wgmma(Tiles&... tiles) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(tiles), ...);
}

// How wgmma finds an operand in shared memory: in swizzled boxes that are `box_bytes` apart, whose rows lie
// in groups of eight that are `group_bytes` apart.
class Descriptor {
 public:
  __device__ explicit Descriptor(const void* start, uint32_t box_bytes = 0,
                                 uint32_t group_bytes = kBoxAlignment)
      : low_(shared_address(start) % kWindow / 16 | box_bytes / 16 << 16),
        high_(kSwizzle128 | group_bytes / 16) {}

  __device__ Descriptor operator+(int bytes) const {
    Descriptor moved = *this;
    moved.low_ += bytes / 16;
    return moved;
  }

  __device__ uint64_t bits() const { return uint64_t{high_} << 32 | low_; }

 private:
  // Higher bits of an address hold the block's rank in its cluster.
  static constexpr uint32_t kWindow = 1 << 18;
  static constexpr uint32_t kSwizzle128 = 1 << 30;

  uint32_t low_;
  uint32_t high_;
};

// The instruction names each register of its result, and numbers its other operands after them.
// clang-format off
#define TONIC_NAMES_8 "%0,%1,%2,%3"
#define TONIC_NAMES_16 TONIC_NAMES_8 ",%4,%5,%6,%7"
#define TONIC_NAMES_32 TONIC_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TONIC_NAMES_48 TONIC_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TONIC_NAMES_64 TONIC_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TONIC_NAMES_96 TONIC_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TONIC_NAMES_128 TONIC_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TONIC_NAMES_256 TONIC_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104" \
  ",%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125" \
  ",%126,%127"
#define TONIC_SUMS_8(j) "+f"(sums.values[0][j]), "+f"(sums.values[0][j + 1]), \
                        "+f"(sums.values[1][j]), "+f"(sums.values[1][j + 1])
#define TONIC_SUMS_16(j) TONIC_SUMS_8(j), TONIC_SUMS_8(j + 2)
#define TONIC_SUMS_32(j) TONIC_SUMS_16(j), TONIC_SUMS_16(j + 4)
#define TONIC_SUMS_48(j) TONIC_SUMS_32(j), TONIC_SUMS_16(j + 8)
#define TONIC_SUMS_64(j) TONIC_SUMS_32(j), TONIC_SUMS_32(j + 8)
#define TONIC_SUMS_96(j) TONIC_SUMS_64(j), TONIC_SUMS_32(j + 16)
#define TONIC_SUMS_128(j) TONIC_SUMS_64(j), TONIC_SUMS_64(j + 16)
#define TONIC_SUMS_256(j) TONIC_SUMS_128(j), TONIC_SUMS_128(j + 32)
#define TONIC_WGMMA(cols, types, operands, ...)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols types " {" TONIC_NAMES_##cols "}, " operands ";" \
               : TONIC_SUMS_##cols(0) : __VA_ARGS__)
#define TONIC_WGMMA_HALVES(cols, ...)                                                      \
  if constexpr (std::is_same_v<T, F16>) TONIC_WGMMA(cols, "k16.f32.f16.f16", __VA_ARGS__); \
  else TONIC_WGMMA(cols, "k16.f32.bf16.bf16", __VA_ARGS__)
#define TONIC_DOT_STEP(cols, operands, across)                                                            \
  if constexpr (kCols == cols && sizeof(T) == 2) {                                                        \
    TONIC_WGMMA_HALVES(cols, operands ", 1, 1, " across, "l"(a.bits()), "l"(b.bits()), "n"(int{kKeep}),   \
                       "n"(int{kAcrossA}), "n"(int{kAcrossB}));                                           \
  } else if constexpr (kCols == cols) {                                                                   \
    TONIC_WGMMA(cols, "k32.f32.e4m3.e4m3", operands ", 1, 1", "l"(a.bits()), "l"(b.bits()),               \
                "n"(int{kKeep}));                                                                         \
  }
#define TONIC_HELD_STEP(cols, operands, across)                                                           \
  if constexpr (kCols == cols) {                                                                          \
    TONIC_WGMMA_HALVES(cols, operands ", 1, 1, 1, " across, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),   \
                       "l"(b.bits()), "n"(int{kAcrossB}));                                                \
  }
// clang-format on

// sums[i][j] = a[i] . b[j] over one step, added to what is there if kKeep. A 16-bit operand's lines may run
// across the rows in memory instead of along them.
template <class T, bool kKeep, bool kAcrossA = false, bool kAcrossB = false, int kCols>
__device__ __forceinline__ void start_dot_step(WarpTile<16, kCols>& sums, Descriptor a, Descriptor b) {
  TONIC_DOT_STEP(8, "%4, %5, %6", "%7, %8")
  TONIC_DOT_STEP(16, "%8, %9, %10", "%11, %12")
  TONIC_DOT_STEP(32, "%16, %17, %18", "%19, %20")
  TONIC_DOT_STEP(48, "%24, %25, %26", "%27, %28")
  TONIC_DOT_STEP(64, "%32, %33, %34", "%35, %36")
  TONIC_DOT_STEP(128, "%64, %65, %66", "%67, %68")
  TONIC_DOT_STEP(256, "%128, %129, %130", "%131, %132")
}

// The same over the width of a box.
template <class T, bool kKeep, bool kAcrossA = false, bool kAcrossB = false, int kCols>
__device__ __forceinline__ void start_dot_box(WarpTile<16, kCols>& sums, Descriptor a, Descriptor b) {
  constexpr int kStepA = kAcrossA ? 16 * kBoxBytes : kStepBytes;
  constexpr int kStepB = kAcrossB ? 16 * kBoxBytes : kStepBytes;
  start_dot_step<T, kKeep, kAcrossA, kAcrossB>(sums, a, b);
#pragma unroll
  for (int step = 1; step < kBoxBytes / kStepBytes; ++step)
    start_dot_step<T, true, kAcrossA, kAcrossB>(sums, a + step * kStepA, b + step * kStepB);
}

// sums[i][j] += a[i] . b[j] over one step, where a is a block of Fragments.
template <class T, bool kAcrossB, int kCols>
__device__ __forceinline__ void start_held_step(WarpTile<16, kCols>& sums, const uint32_t (&a)[4],
                                                Descriptor b) {
  TONIC_HELD_STEP(16, "{%8, %9, %10, %11}, %12", "%13")
  TONIC_HELD_STEP(32, "{%16, %17, %18, %19}, %20", "%21")
  TONIC_HELD_STEP(64, "{%32, %33, %34, %35}, %36", "%37")
  TONIC_HELD_STEP(96, "{%48, %49, %50, %51}, %52", "%53")
  TONIC_HELD_STEP(128, "{%64, %65, %66, %67}, %68", "%69")
  TONIC_HELD_STEP(256, "{%128, %129, %130, %131}, %132", "%133")
}

// A matrix of 16-bit elements in shared memory, as boxes side by side. The last may be partly unused.
template <int kRows, int kCols>
struct alignas(kBoxAlignment) BoxTile {
  static constexpr int kBoxes = (kCols * sizeof(Bf16) + kBoxBytes - 1) / kBoxBytes;

  std::byte boxes[kBoxes][kRows][kBoxBytes];

  static BoxesOf boxes_of(const Tensor& tensor) { return {tensor, kRows, kBoxes}; }

  // By one thread, from a map of boxes_of() and a column at which a box starts.
  __device__ void start_copy(const TensorMap& source, int row, unsigned column, Barrier& landed) {
    copy_boxes(boxes, source, row, column * sizeof(Bf16) / kBoxBytes, landed);
  }

  // In bytes, from the start of a row to a column that is a multiple of 16, as a Descriptor counts them.
  __device__ static constexpr int offset_of(unsigned column) {
    return column / 64 * sizeof boxes[0] + column % 64 * sizeof(Bf16);
  }

  // Eight elements from a column that is a multiple of eight, where the swizzle put them.
  __device__ const uint4& chunk(unsigned row, unsigned column) const {
    return reinterpret_cast<const uint4*>(boxes[column / 64][row])[(column / 8 ^ row) % 8];
  }

  __device__ uint4& chunk(unsigned row, unsigned column) {
    return const_cast<uint4&>(std::as_const(*this).chunk(row, column));
  }
};

// By a warp: rounds its sums to bf16 as the 16 rows from `first_row` on.
template <int kRows, int kCols>
__device__ __forceinline__ void store_tile(BoxTile<kRows, kCols>& target, int first_row,
                                           const WarpTile<16, kCols>& sums) {
  const uint32_t mine = shared_address(&target.chunk(first_row + lane_index() % 16, lane_index() / 16 * 8));
#pragma unroll
  for (int block = 0; block < kCols / 16; ++block) {
    const auto word = [&](int i, int j) {
      return pack_bf16(sums.values[i][4 * block + j], sums.values[i][4 * block + j + 1]);
    };
    const uint32_t address = (mine ^ block % 4 * 32) + block / 4 * sizeof target.boxes[0];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(word(0, 0)), "r"(word(1, 0)), "r"(word(0, 2)), "r"(word(1, 2))
                 : "memory");
  }
}

// result[i][j] = a[i] . b[j]
template <class T, int kCols, int kDim>
__device__ __forceinline__ void start_dot_rows(WarpTile<16, kCols>& result,
                                               const BoxTile<kGroupRows, kDim>& a,
                                               const BoxTile<kCols, kDim>& b) {
  const Descriptor left(a.boxes);
  const Descriptor right(b.boxes);
  start_dot_step<T, false>(result, left, right);
#pragma unroll
  for (int column = 16; column < kDim; column += 16)
    start_dot_step<T, true>(result, left + a.offset_of(column), right + b.offset_of(column));
}

// sums[i][j] += a[i] . (b[j] from `first_column` on), for as many of b's rows as the sums have columns.
template <int kCols, int kDim, class T, int kRows, int kWidth>
__device__ __forceinline__ void start_held_dot_rows(WarpTile<16, kCols>& sums,
                                                    const Fragments<16, kDim, T>& a,
                                                    const BoxTile<kRows, kWidth>& b, int first_column) {
  const Descriptor right(b.boxes);
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    const int byte = first_column * sizeof(T) + k * kStepBytes;
    start_held_step<T, /*kAcrossB=*/false>(sums, a.words[0][k],
                                           right + (byte / kBoxBytes * sizeof b.boxes[0] + byte % kBoxBytes));
  }
}

// sums[i] += the sum over j of weights[i][j] * (rows[first_row + j] from `first_column` on, where a box
// starts)
template <int kCols, int kWidth, class T, int kRows, int kDim>
__device__ __forceinline__ void start_mix_rows(WarpTile<16, kWidth>& sums,
                                               const Fragments<16, kCols, T>& weights,
                                               const BoxTile<kRows, kDim>& rows, int first_column = 0,
                                               int first_row = 0) {
  const Descriptor right = Descriptor(rows.boxes, sizeof rows.boxes[0]) + rows.offset_of(first_column);
#pragma unroll
  for (int k = 0; k < kCols / 16; ++k)
    start_held_step<T, /*kAcrossB=*/true>(sums, weights.words[0][k],
                                          right + (first_row + 16 * k) * kBoxBytes);
}

}  // namespace tonic::gpu
