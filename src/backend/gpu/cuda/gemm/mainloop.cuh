#pragma once

// The main loop of the GEMMs whose operands wgmma reads from shared memory: skinny.cu, tiled.cu and large.cu.
// Those differ in how they share out tiles, fill their stages and finish their sums. That they all sum here
// is why they give the same bits.
//
// A warpgroup walks the inner dimension, K, in order, one pipeline stage at a time. In bf16 there is a single
// accumulator, which also gives the bits of cuBLASLt without split-K. The tensor cores keep only about 14
// bits of an FP8 sum, so there each box of 128 elements is summed from zero, and then promoted: added to a
// float. That is also where a block's scale comes in.

#include "backend/gpu/cuda/gemm/loaders.cuh"
#include "backend/gpu/cuda/ptx/wgmma.cuh"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

// Whether K runs along an operand's rows in memory, or down its columns, which only bf16 can.
enum class Major { k, mn };

struct TileShape {
  int cols;   // Of the sums. A warpgroup's have 64 rows.
  int boxes;  // Along K, in one stage.
  int most_stages;
  bool weights_are_a = false;
  Reach reach = Reach::block;  // Of the copies that fill a stage.
  Major a = Major::k;
  Major b = Major::k;
};

// A stage's first box of each operand, and the bytes from one box to the next.
struct StageOperands {
  Descriptor a;
  Descriptor b;
  int a_stride = 0;
  int b_stride = 0;
};

// The scales of the one or two blocks of weights that a thread's sums come from, for each box of K.
class BlockScales {
 public:
  BlockScales() = default;

  // Every row of a block has its scales. Reading the first row's lets a whole block share one cache line.
  __device__ BlockScales(const Matrix<float>& scales, int first_row, int second_row)
      : last_box_(scales.cols - 1) {
    rows_[0] = scales[first_row / kFp8Block * kFp8Block];
    rows_[1] = scales[min(second_row, static_cast<int>(scales.rows) - 1) / kFp8Block * kFp8Block];
  }

  // By a warp. Otherwise the first stages would each wait for memory.
  __device__ void prefetch() const {
    for (const float* row : rows_) prefetch_line(row + min(8 * lane_index(), last_box_));
  }

  // The load stays where it is written, ahead of the wait for its stage.
  __device__ float load(int which, int box) const {
    float scale;
    asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(scale) : "l"(rows_[which] + min(box, last_box_)));
    return scale;
  }

 private:
  const float* rows_[2];
  int last_box_;
};

// One consumer thread's side of a pipeline, which goes on from one tile to the next.
template <class Loader, TileShape kShape>
class Mainloop {
 public:
  using Sums = WarpTile<16, kShape.cols>;

  // The chain of dependent wgmmas is the critical path, so a stage's are queued before those of the last have
  // ended. That holds a stage for longer, which a shallow pipeline may not afford: then `overlaps` is false.
  __device__ Mainloop(Pipeline<kShape.most_stages>& pipeline, int stages, bool overlaps = true)
      : pipeline_(pipeline), stages_(stages), overlaps_(overlaps) {}

  // One tile, which takes `k_tiles` stages. locate(stage, k_tile) gives their StageOperands, and in bf16
  // amend(stage, k_tile) may change one that has arrived.
  template <class Locate, class Amend>
  __device__ __forceinline__ Sums run(int k_tiles, const BlockScales& scales, Locate locate, Amend amend) {
    Sums sums{};
    if constexpr (Loader::kIsFp8) {
#pragma unroll 1
      for (int k = 0; k < k_tiles; ++k, at_.advance(stages_)) promote(sums, locate(at_.stage, k), scales, k);
    } else {
      accumulate(sums, k_tiles, locate, amend);
    }
    return sums;
  }

  template <class Locate>
  __device__ __forceinline__ Sums run(int k_tiles, const BlockScales& scales, Locate locate) {
    return run(k_tiles, scales, locate, [](int, int) {});
  }

 private:
  static constexpr int kBoxes = kShape.boxes;

  template <class Locate, class Amend>
  __device__ __forceinline__ void accumulate(Sums& sums, int k_tiles, Locate locate, Amend amend) {
    begin_wgmma(sums);
    int held = -1;
#pragma unroll 1
    for (int k = 0; k < k_tiles; ++k, at_.advance(stages_)) {
      const StageOperands stage = locate(at_.stage, k);
      pipeline_.wait(at_);
      amend(at_.stage, k);
      begin_wgmma();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        start_dot_box<Bf16, true, kShape.a == Major::mn, kShape.b == Major::mn>(
            sums, stage.a + box * stage.a_stride, stage.b + box * stage.b_stride);
      }
      commit_wgmma();
      if (overlaps_) {
        await_wgmma<1>();
        if (held >= 0) release(held);
        held = at_.stage;
      } else {
        await_wgmma<0>();
        release(at_.stage);
      }
    }
    await_wgmma<0>(sums);
    if (held >= 0) release(held);
  }

  // There are registers for 128 columns of partial sums, so a wider tile takes them in parts. Another
  // warpgroup keeps the tensor cores busy meanwhile.
  __device__ __forceinline__ void promote(Sums& sums, const StageOperands& stage, const BlockScales& scales,
                                          int k) {
    using Partial = WarpTile<16, std::min(kShape.cols, kFp8Block)>;
    constexpr int kParts = Sums::kMyCols / Partial::kMyCols;
    float factors[2][kBoxes];
    if constexpr (Loader::kHasBlockScales) {
#pragma unroll
      for (int i = 0; i < (kShape.weights_are_a ? 2 : kParts) * kBoxes; ++i)
        factors[i / kBoxes][i % kBoxes] = scales.load(i / kBoxes, k * kBoxes + i % kBoxes);
    }
    pipeline_.wait(at_);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Partial partials[kBoxes];
      begin_wgmma(partials);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        start_dot_box<Fp8, false>(partials[box], stage.a + box * stage.a_stride,
                                  stage.b + (box * stage.b_stride + part * kFp8Block * kBoxBytes));
      }
      commit_wgmma();
      await_wgmma<0>(partials);
      if (part == kParts - 1) release(at_.stage);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        partials[box].for_each([&](float partial, int i, int j) {
          float& sum = sums.values[i][part * Partial::kMyCols + j];
          sum = Loader::kHasBlockScales ? fmaf(partial, factors[kShape.weights_are_a ? i : part][box], sum)
                                        : sum + partial;
        });
      }
    }
  }

  __device__ void release(int stage) { pipeline_.template release_by_warp<kShape.reach>(stage); }

  Pipeline<kShape.most_stages>& pipeline_;
  int stages_;
  bool overlaps_;
  PipelineState at_;
};

}  // namespace tonic::gpu
