#pragma once

// How the scales of widening_one.cu reach shared memory. Each stage has a piece of each of its rows' scales,
// with whatever shares the 16-byte units that the piece lies in.
//
// TMA copies a slab's pieces if the rows are whole units. If not, the producer's lanes copy them.

#include <numeric>

#include "backend/gpu/cuda/gemm/skinny_producer.cuh"
#include "backend/gpu/cuda/gemm/widening.cuh"
#include "backend/gpu/cuda/ptx/small_copy.cuh"

namespace tonic::gpu::widening {

constexpr int kSlabRows = 2 * kSlabPairs;
constexpr int kStageChunks = kMostBoxes * kBoxChunks;

struct ScalePlan {
  int row_bytes = 0;  // In the weights.
  int piece_bytes = 0;
  int pitch = 0;  // An odd number of units, so that eight rows lie in different banks.
  int stage_bytes = 0;
  bool by_tma = false;

  ScalePlan(const EncodedTensor& weight, int stage_cols, int slabs) {
    if (!weight.encoding.is_grouped()) return;
    row_bytes = weight.scales.row_bytes();
    piece_bytes = weight.encoding.scale_bytes(stage_cols);
    const int most_lead = 16 - std::gcd(16, std::gcd(row_bytes, piece_bytes));
    pitch = (ceil_div(most_lead + piece_bytes, 16) | 1) * 16;
    stage_bytes = slabs * kSlabRows * pitch;
    by_tma = row_bytes % 16 == 0;
  }
};

struct ScalesOf {
  Tensor scales;
  int64_t distance;
  ScalePlan plan;
};

struct ScaleMap {
  CUtensorMap map{};

  explicit ScaleMap(const ScalesOf& of) {
    if (!of.plan.by_tma) return;
    const int64_t stride = of.plan.row_bytes;
    map = encode_unswizzled_map(
        of.scales, {{of.scales.rows - of.distance, stride, kSlabPairs}, {2, of.distance * stride, 2}},
        of.plan.pitch);
  }
};

template <class Loader>
class StagedScales {
 public:
  __device__ StagedScales(const Weights<Loader>& weights, const ScaleMap& map, const ScalePlan& plan,
                          int distance, std::byte* stages)
      : weights_(weights), map_(map), plan_(plan), distance_(distance), stages_(stages) {}

  // As SkinnyProducer asks.
  __device__ __forceinline__ void start_copy(int first_output, int slab, int k_tile, int stage,
                                             Barrier& landed) const {
    if constexpr (!Loader::kHasRowScales) {
      if (!plan_.by_tma) return copy_by_lanes(first_output, slab, k_tile, stage);
      if (lane_index() > 0) return;
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1, {%2, %3, 0}], [%4], %5;" ::"r"(shared_address(row_in(stage, slab * kSlabRows))),
          "l"(&map_), "r"(k_tile * plan_.piece_bytes / 16 * 8), "r"(first_output),
          "r"(shared_address(&landed)), "l"(static_cast<uint64_t>(Reuse::never))
          : "memory");
    }
  }

  __device__ __forceinline__ int finish_copies(int slabs, Barrier& landed) const {
    if (plan_.by_tma) return slabs * kSlabRows * plan_.pitch;
    landed.hold_for_small_copies();
    __syncwarp();
    return 0;
  }

  // Of a chunk of a stage, in the row that is `output` in the weights and `row` in the stage.
  __device__ __forceinline__ HeldScale<Loader> at(int stage, int k_tile, int output, int row,
                                                  unsigned chunk) const {
    if constexpr (Loader::kHasRowScales) return {};
    const std::byte* first = row_in(stage, row) + lead_of(piece_of(output, k_tile));
    return reinterpret_cast<const typename Loader::Scale*>(
        first)[chunk * Loader::kChunkValues >> weights_.group_shift];
  }

 private:
  // Two lanes take each row.
  __device__ __forceinline__ void copy_by_lanes(int first_output, int slab, int k_tile, int stage) const {
    const int row = lane_index() / 2;
    const std::byte* piece = piece_of(first_output + row / kSlabPairs * distance_ + row % kSlabPairs, k_tile);
    const int end = lead_of(piece) + min(plan_.piece_bytes, plan_.row_bytes - k_tile * plan_.piece_bytes);
#pragma unroll 1
    for (int at = lane_index() % 2 * 16; at < end; at += 2 * 16)
      start_small_copy(row_in(stage, slab * kSlabRows + row) + at, piece - lead_of(piece) + at, true);
  }

  __device__ const std::byte* piece_of(int output, int k_tile) const {
    return reinterpret_cast<const std::byte*>(weights_.scales.data) + int64_t{output} * plan_.row_bytes +
           k_tile * plan_.piece_bytes;
  }

  __device__ static int lead_of(const std::byte* piece) { return reinterpret_cast<uintptr_t>(piece) % 16; }

  __device__ std::byte* row_in(int stage, int row) const {
    return stages_ + stage * plan_.stage_bytes + row * plan_.pitch;
  }

  const Weights<Loader>& weights_;
  const ScaleMap& map_;
  const ScalePlan& plan_;
  int distance_;
  std::byte* stages_;
};

}  // namespace tonic::gpu::widening
