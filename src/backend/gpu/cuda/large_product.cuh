#pragma once

// The inner loop of the large products.
//
// Blocks are persistent and work in pairs, each pair a cluster. A pair takes 256 x 256 of the result at a
// time. Its blocks have 128 rows each, 64 for each of two consumer warpgroups, and so need the same right
// operand: each block's producer fetches half of that and multicasts it.
//
// Every output walks the inner dimension in order in one accumulator. In FP8 the accumulator is emptied into
// a float after every 128 elements. These are the skinny product's bits, and cuBLASLt's without split-K.

#include "backend/gpu/cuda/wgmma.cuh"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu::large {

constexpr int kSide = 256;
constexpr int kHalf = kSide / kPair;
constexpr int kConsumers = kHalf / kGroupRows;  // Warpgroups.
constexpr int kConsumerWarps = kConsumers * kWarpgroup / kWave;

using Sums = WarpTile<16, kSide>;

// How the inner dimension runs through an operand's memory.
enum class Inner { along_rows, down_columns };

// A stage has one box's width of the inner dimension. Where that runs down the columns, which only bf16 can,
// a half is two boxes of kDepth rows.
constexpr int kDepth = kBoxBytes / sizeof(Bf16);

struct alignas(kBoxAlignment) Stage {
  std::byte left[kHalf * kBoxBytes];
  std::byte right[kPair][kHalf * kBoxBytes];
};

template <Inner kInner>
struct Operand {
  static constexpr bool kAcross = kInner == Inner::down_columns;
  static constexpr int kStep = kAcross ? 16 * kBoxBytes : kStepBytes;  // From one wgmma to the next.

  static BoxesOf boxes_of(const Tensor& tensor) {
    return kAcross ? BoxesOf{tensor, kDepth, kHalf / kDepth} : BoxesOf{tensor, kHalf};
  }

  // Starts copying half a tile's lines for one stage, from the matrix that begins at row `top`.
  template <Reach kReach>
  __device__ static void start_copy(void* target, const TensorMap& map, int top, int first_line, int fill,
                                    Barrier& landed) {
    copy_boxes<kReach>(target, map, top + (kAcross ? fill * kDepth : first_line),
                       kAcross ? first_line / kDepth : fill, landed);
  }

  __device__ static Descriptor at(const std::byte* start) {
    return Descriptor(start, kAcross ? kDepth * kBoxBytes : 0);
  }
};

// Tiles are taken in bands of columns, and row by row within a band. So the tiles in flight form a compact
// patch, and the band's share of the right operand stays in the L2 cache.
struct TileOrder {
  static constexpr int kBand = 8;

  int rows;
  int cols;

  struct Place {
    int row;
    int col;
  };

  __device__ int count() const { return rows * cols; }

  __device__ Place operator[](int index) const {
    const int first_col = index / (kBand * rows) * kBand;
    const int width = min(kBand, cols - first_col);
    const int within = index - first_col * rows;
    return {within / width, first_col + within % width};
  }
};

// Calls visit(index) for this pair's share of `count` tiles.
template <class Visit>
__device__ __forceinline__ void for_my_tiles(int count, Visit visit) {
#pragma unroll 1
  for (int index = blockIdx.x / kPair; index < count; index += gridDim.x / kPair) visit(index);
}

inline dim3 paired_blocks(const Device& device, int64_t tiles) {
  return blocks(kPair * std::min<int64_t>(tiles, device.multiprocessors / kPair));
}

// One thread's view of the stages, as the producer or as a consumer.
template <class T, Inner kLeft, Inner kRight, int kStages>
class Pipeline {
 public:
  using Left = Operand<kLeft>;
  using Right = Operand<kRight>;
  using Stages = Channel<Stage, kStages>;

  // By every thread of the pair.
  __device__ explicit Pipeline(Stages& stages) : stages_(stages) {
    if (threadIdx.x == 0) stages.init(kPair * kConsumerWarps);
    synchronize_pair();
  }

  struct Lines {
    const TensorMap& map;
    int top;
    int first;
  };

  // Fetches this block's lines of the left operand, and its half of the right.
  __device__ void fetch(const Lines& left, const Lines& right, int fills) {
#pragma unroll 1
    for (int fill = 0; fill < fills; ++fill) {
      const auto [stage, filled] = stages_.reserve(passed_++);
      filled.arrive_expecting(sizeof stage);
      Right::template start_copy<Reach::pair>(stage.right[rank_in_pair()], right.map, right.top, right.first,
                                              fill, filled);
      Left::template start_copy<Reach::block>(stage.left, left.map, left.top, left.first, fill, filled);
    }
  }

  // The producer's last act: a block must outlive the other's signals to it.
  __device__ void close() {
    for (int i = 0; i < kStages; ++i) stages_.reserve(passed_++);
  }

  // This warpgroup's rows of a tile. amend(left, fill) may change its part of a stage first.
  template <class Amend>
  __device__ __forceinline__ Sums multiply(int fills, Amend amend) {
    const int my_rows = warpgroup_index() * kGroupRows * kBoxBytes;
    Sums sums{};
    if constexpr (std::is_same_v<T, Fp8>) {
#pragma unroll 1
      for (int fill = 0; fill < fills; ++fill) add_fp8_stage(sums, my_rows);
    } else {
      begin_products(sums);
#pragma unroll 1
      for (int fill = 0; fill < fills; ++fill, ++passed_) {
        Stage& stage = stages_.receive(passed_);
        amend(stage.left + my_rows, fill);
        const Descriptor left = Left::at(stage.left + my_rows);
        const Descriptor right = Right::at(stage.right[0]);
        begin_products();
#pragma unroll
        for (int step = 0; step < kBoxBytes / kStepBytes; ++step) {
          start_dot_step<T, true, Left::kAcross, Right::kAcross>(sums, left + step * Left::kStep,
                                                                 right + step * Right::kStep);
        }
        commit_products();
        await_products<1>();
        if (fill > 0) stages_.release_to_pair(passed_ - 1);
      }
      await_products<0>(sums);
      if (fills > 0) stages_.release_to_pair(passed_ - 1);
    }
    return sums;
  }

 private:
  // There are registers for half a tile of partial sums. One warpgroup adds them while the other multiplies.
  __device__ __forceinline__ void add_fp8_stage(Sums& sums, int my_rows) {
    const Stage& stage = stages_.receive(passed_);
#pragma unroll
    for (int half = 0; half < kPair; ++half) {
      WarpTile<16, kHalf> partial;
      begin_products(partial);
      start_dot_box<T, false>(partial, Left::at(stage.left + my_rows), Right::at(stage.right[half]));
      commit_products();
      await_products<0>(partial);
      if (half == kPair - 1) stages_.release_to_pair(passed_++);
      partial.for_each([&](float sum, int i, int j) { sums.values[i][half * partial.kMyCols + j] += sum; });
    }
  }

  Stages& stages_;
  unsigned passed_ = 0;
};

}  // namespace tonic::gpu::large
