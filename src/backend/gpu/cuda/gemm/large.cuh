#pragma once

// What the large GEMMs share. mainloop.cuh has the order of summation.
//
// Blocks are persistent and work in pairs, each pair a cluster. A pair takes 256 x 256 of the result at a
// time. Its blocks have 128 rows each, 64 for each of two consumer warpgroups, and so need the same right
// operand: each block's producer fetches half of that and multicasts it.

#include "backend/gpu/cuda/gemm/mainloop.cuh"

namespace tonic::gpu::large {

constexpr int kSide = 256;
constexpr int kHalf = kSide / kPair;
constexpr int kConsumers = kHalf / kGroupRows;  // Warpgroups.
constexpr int kConsumerWarps = kConsumers * kWarpgroup / kWave;

using Sums = WarpTile<16, kSide>;

// A stage has one box's width of the inner dimension. Where that runs down the columns, which only bf16 can,
// a half is two boxes of kDepth rows.
constexpr int kDepth = kBoxBytes / sizeof(Bf16);

struct alignas(kBoxAlignment) Stage {
  std::byte left[kHalf * kBoxBytes];
  std::byte right[kPair][kHalf * kBoxBytes];
};

template <Major kMajor>
struct Operand {
  static constexpr bool kAcross = kMajor == Major::mn;

  static BoxesOf boxes_of(const Tensor& tensor) {
    return kAcross ? BoxesOf{tensor, kDepth, kHalf / kDepth} : BoxesOf{tensor, kHalf};
  }

  // Starts copying half a tile's lines for one stage, from the matrix that begins at row `top`.
  template <Reach kReach>
  __device__ static void start_copy(void* target, const TensorMap& map, int top, int first_line, int k_tile,
                                    Barrier& landed) {
    copy_boxes<kReach>(target, map, top + (kAcross ? k_tile * kDepth : first_line),
                       kAcross ? first_line / kDepth : k_tile, landed);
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

  struct Coord {
    int row;
    int col;
  };

  __device__ int count() const { return rows * cols; }

  __device__ Coord operator[](int index) const {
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

// A block's pipeline, with its two sides.
template <class Loader, Major kLeft, Major kRight, int kStages>
class PairedPipeline {
 public:
  using Left = Operand<kLeft>;
  using Right = Operand<kRight>;

  // By every thread of the pair.
  __device__ void init() {
    if (threadIdx.x < kStages) pipeline_.init(threadIdx.x, kPair * kConsumerWarps);
    synchronize_pair();
  }

  struct Lines {
    const TensorMap& map;
    int top;
    int first;
  };

  // By the producer: fetches this block's lines of the left operand, and its half of the right.
  __device__ void fetch(PipelineState& at, const Lines& left, const Lines& right, int k_tiles) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, at.advance(kStages)) {
      Stage& stage = stages_[at.stage];
      Barrier& full = pipeline_.acquire(at);
      full.arrive_expecting(sizeof stage);
      Right::template start_copy<Reach::pair>(stage.right[rank_in_pair()], right.map, right.top, right.first,
                                              k_tile, full);
      Left::template start_copy<Reach::block>(stage.left, left.map, left.top, left.first, k_tile, full);
    }
  }

  // The producer's last act: a block must outlive the other's signals to it.
  __device__ void drain(PipelineState at) {
    for (int i = 0; i < kStages; ++i, at.advance(kStages)) pipeline_.acquire(at);
  }

  __device__ auto mainloop() {
    return Mainloop<Loader, TileShape{kSide, 1, kStages, false, Reach::pair, kLeft, kRight}>(pipeline_,
                                                                                             kStages);
  }

  // A consumer warpgroup's rows of a stage's left operand.
  __device__ std::byte* rows_of(int stage, int group) {
    return stages_[stage].left + group * kGroupRows * kBoxBytes;
  }

  __device__ auto locator(int group) {
    return [this, group](int stage, int) {
      return StageOperands{Left::at(rows_of(stage, group)), Right::at(stages_[stage].right[0])};
    };
  }

 private:
  Stage stages_[kStages];
  Pipeline<kStages> pipeline_;
};

}  // namespace tonic::gpu::large
