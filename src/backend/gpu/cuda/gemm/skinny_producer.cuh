#pragma once

// How a skinny GEMM's work is shared out, and how its weights reach shared memory.

#include "backend/gpu/cuda/gemm/input_row.cuh"
#include "backend/gpu/cuda/gemm/mainloop.cuh"
#include "backend/gpu/cuda/gemm/slab_epilogue.cuh"

namespace tonic::gpu {

constexpr int kSlabsInTile = kWarpgroup / kWave;
constexpr int kMostSkinnyStages = 14;

// A stage has some boxes of each slab, as [slab][partner][box][pair], and then of any streamed tokens.
constexpr int kMostBoxes = 4;
constexpr int slab_bytes(int boxes) { return 2 * kSlabPairs * boxes * kBoxBytes; }

// A single token is held whole, by a block of at least this many threads with this many runs each.
constexpr int kHolderThreads = 2 * kWarpgroup;
constexpr int kHolderRuns = 8;

inline bool holds_token(const FusedLinear& op) {
  const Tensor& x = op.quantize.x ? op.quantize.x : op.linear.x;
  return x.dtype == DType::bf16 && x.rows == 1 &&
         x.cols <= kHolderThreads * kRunLength * (op.pre_norm.x() ? kNormRuns : kHolderRuns);
}

inline bool fits_slabs(const FusedLinear& op) {
  const Linear& linear = op.linear;
  return !linear.offsets && linear.out.cols % (2 * kSlabPairs) == 0 &&
         linear.weight.row_bytes() % kBoxBytes == 0 && fits_slab_epilogue(op);
}

struct SlabsOf {
  Tensor weight;
  int64_t distance;
  int boxes;
};

struct SlabMap {
  CUtensorMap map;

  explicit SlabMap(const SlabsOf& of)
      : map(encode_map(of.weight, {{of.weight.rows - of.distance, of.weight.row_bytes(), kSlabPairs},
                                   {of.weight.row_bytes() / kBoxBytes, kBoxBytes, of.boxes},
                                   {2, of.distance * of.weight.row_bytes(), 2}})) {}

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

  __device__ void start_copy(void* target, int first_output, int first_box, Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {0, %2, %3, 0}], [%4], %5;" ::"r"(shared_address(target)),
        "l"(&map), "r"(first_output), "r"(first_box), "r"(shared_address(&landed)),
        "l"(static_cast<uint64_t>(Reuse::never))
        : "memory");
  }
};

struct SkinnyPlan {
  int slabs;
  int block_slabs;
  int tiles;
  int tile_slabs;  // A block's last tile may have fewer.
  int k_tiles;     // Stages' worth of inputs in a tile.
  int stage_bytes;
  int stages = 0;
  int pace = 0;  // Stages in flight before earlier kernels have finished.

  SkinnyPlan(const Device& device, const Linear& op, int most_tile_slabs, int boxes)
      : slabs(op.out.cols / (2 * kSlabPairs)),
        block_slabs(ceil_div(slabs, device.multiprocessors)),
        tiles(ceil_div(block_slabs, most_tile_slabs)),
        tile_slabs(ceil_div(block_slabs, tiles)),
        k_tiles(ceil_div(op.weight.row_bytes(), boxes * kBoxBytes)),
        stage_bytes(tile_slabs * slab_bytes(boxes)) {}

  // As many stages as fit, where each takes this much in all.
  void fit_stages(int room, int bytes, int paced_bytes) {
    stages = std::min({room / bytes, tiles * k_tiles, kMostSkinnyStages});
    pace = std::max(paced_bytes / bytes, 1);
  }

  // Two blocks of one GEMM on an SM would halve each other's speed. GEMMs that narrow and that widen take
  // turns in a decoder, so the former ask for just over half of the shared memory, and leave the latter one
  // place beside each. A router follows a narrowing GEMM, and has too few blocks to meet its own.
  static constexpr int kLargerHalf = 113 << 10;
  static constexpr int kSmallerHalf = 109 << 10;

  int half_for(const Linear& op) const {
    constexpr int kRouterSlabs = 16;
    return op.out.cols <= op.x.cols && slabs > kRouterSlabs ? kLargerHalf : kSmallerHalf;
  }

  // Where blocks take half an SM, one with no block would take two of the next kernel's.
  dim3 grid(const Device& device, bool takes_half) const {
    const int needed = ceil_div(slabs, block_slabs);
    return blocks(takes_half && needed > device.multiprocessors / 2 ? device.multiprocessors : needed);
  }

  // The last blocks repeat some of their neighbours' work rather than have less.
  __device__ int first_slab(int tile) const {
    return min(blockIdx.x * block_slabs, slabs - block_slabs) + tile * tile_slabs;
  }
  __device__ int slabs_in(int tile) const { return min(tile_slabs, block_slabs - tile * tile_slabs); }
};

using SkinnyPipeline = Pipeline<kMostSkinnyStages>;

// For weights whose scales do not go through the pipeline.
struct NoScales {};

// It is one thread, or a whole warp where there are Scales to copy. Those have start_copy() for each slab of
// a stage, and then finish_copies(), which says how many bytes TMA will bring.
template <int kTokens, int kBoxes, bool kHolds, class Scales = NoScales>
class SkinnyProducer {
 public:
  static constexpr int kTokenBytes = kHolds ? 0 : kBoxes * kTokens * kBoxBytes;

  __device__ SkinnyProducer(const SlabMap& weights, const SlabOutputs& outputs, const SkinnyPlan& plan,
                            SkinnyPipeline& pipeline, std::byte* stages, const Scales& scales = {})
      : weights_(weights),
        outputs_(outputs),
        plan_(plan),
        pipeline_(pipeline),
        stages_(stages),
        scales_(scales) {}

  // Fills the ring with weights while earlier kernels are running. It keeps few in flight meanwhile, or the
  // kernel before would find its token queued behind them.
  __device__ __forceinline__ void start() const {
    Source source = first_source(0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < plan_.stages; ++k_tile, advance(source)) {
      if (kHolds && k_tile >= plan_.pace) pipeline_.wait({k_tile - plan_.pace});
      request_weights(source, k_tile, pipeline_.full(k_tile));
    }
  }

  __device__ __forceinline__ void finish(const TensorMap* x = nullptr) const {
    const int total = plan_.tiles * plan_.k_tiles;
    Source source = first_source(0);
    PipelineState at;
#pragma unroll 1
    for (int k_tile = 0; k_tile < total; ++k_tile, advance(source), at.advance(plan_.stages)) {
      if (at.phase > 0) request_weights(source, at.stage, pipeline_.acquire(at));
      if constexpr (!kHolds) {
        copy_boxes(stages_ + (at.stage + 1) * plan_.stage_bytes - kTokenBytes, *x, 0, source.box(),
                   pipeline_.full(at.stage));
      }
    }
  }

 private:
  struct Source {
    int tile;
    int k_tile;
    int slabs;
    int first_outputs[kSlabsInTile];

    __device__ int box() const { return k_tile * kBoxes; }

    __device__ __forceinline__ void for_slabs(auto visit) const {
#pragma unroll
      for (int slab = 0; slab < kSlabsInTile; ++slab) {
        if (slab < slabs) visit(slab, first_outputs[slab]);
      }
    }
  };

  __device__ __forceinline__ Source first_source(int tile) const {
    Source source{tile, 0, plan_.slabs_in(tile)};
#pragma unroll
    for (int slab = 0; slab < kSlabsInTile; ++slab)
      source.first_outputs[slab] = outputs_.first_of(plan_.first_slab(tile) + slab);
    return source;
  }

  __device__ __forceinline__ void advance(Source& source) const {
    if (++source.k_tile == plan_.k_tiles) source = first_source(source.tile + 1);
  }

  __device__ __forceinline__ void request_weights(const Source& source, int stage, Barrier& landed) const {
    int bytes = source.slabs * slab_bytes(kBoxes) + kTokenBytes;
    if constexpr (!std::is_same_v<Scales, NoScales>) {
      source.for_slabs(
          [&](int slab, int output) { scales_.start_copy(output, slab, source.k_tile, stage, landed); });
      bytes += scales_.finish_copies(source.slabs, landed);
      if (lane_index() > 0) return;
    }
    landed.arrive_expecting(bytes);
    source.for_slabs([&](int slab, int output) {
      weights_.start_copy(stages_ + stage * plan_.stage_bytes + slab * slab_bytes(kBoxes), output,
                          source.box(), landed);
    });
  }

  const SlabMap& weights_;
  const SlabOutputs& outputs_;
  const SkinnyPlan& plan_;
  SkinnyPipeline& pipeline_;
  std::byte* stages_;
  Scales scales_;
};

}  // namespace tonic::gpu
