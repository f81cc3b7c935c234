#pragma once

// What becomes of the sums of the skinny and streaming GEMMs: scales and bias, a rounding, and then SwiGLU or
// RoPE.
//
// Both of those combine outputs that lie a fixed distance apart. So a warp's 16 outputs, a slab, are eight
// consecutive ones and their partners, and a thread finds both of a pair in its own registers.

#include "backend/gpu/cuda/ptx/warp_tile.cuh"
#include "backend/gpu/kernels/gemm.cuh"
#include "backend/gpu/pages.cuh"
#include "backend/gpu/swiglu.cuh"

namespace tonic::gpu {

constexpr int kSlabPairs = 8;

// From an output to its partner.
inline int partner_distance(const FusedLinear& op) {
  return op.rope.out ? op.rope.heads.dim / 2 : op.glu.out ? op.glu.out.cols : kSlabPairs;
}

// A norm on queries and keys would need whole heads.
inline bool fits_slab_epilogue(const FusedLinear& op) {
  const bool fits_rope = op.rope.cache && !op.rope.q_gain && op.rope.heads.dim % (2 * kSlabPairs) == 0 &&
                         op.rope.rotary.cols == op.rope.heads.dim && !op.rope.query_scales;
  return !(op.has_epilogue() && op.linear.out) && (!op.rope.out || fits_rope);
}

struct SlabOutputs {
  int width;  // Of the sums.
  int distance;
  const float* weight_scales;
  const Bf16* bias;
  Matrix<Bf16> out;  // Of the last part.
  bool gated;
  GluShape glu;

  const int32_t* positions;  // Absent without a rotation.
  const int32_t* slots;
  Matrix<float> rotary;
  Matrix<Bf16> cache;
  Matrix<Fp8> fp8_cache;
  Heads heads;
  float clip;

  explicit SlabOutputs(const FusedLinear& op)
      : width(op.linear.out.cols),
        distance(partner_distance(op)),
        weight_scales(op.linear.weight.row_scales().data<float>()),
        bias(op.linear.bias.data<Bf16>()),
        out(op.result()),
        gated(op.glu.out),
        glu(op.glu.shape),
        positions(op.rope.positions.data<int32_t>()),
        slots(op.rope.slots.data<int32_t>()),
        rotary(op.rope.rotary),
        cache(op.rope.cache),
        fp8_cache(if_fp8(op.rope.cache)),
        heads(op.rope.heads),
        clip(op.rope.clip) {}

  __device__ int first_of(int slab) const {
    const unsigned pairs_before = slab * kSlabPairs;
    return pairs_before + pairs_before / distance * distance;
  }

  // Outputs past the last repeat it.
  __device__ int weight_row(int expert, int output) const { return expert * width + min(output, width - 1); }
};

// One thread's pair of outputs, for the first kMine of its tokens. It is prepared ahead of the sums, from
// weights and uploads alone, so that no load stands between the last product and the next kernel.
template <class Loader, int kTokens, int kMine, bool kMayRotate = true>
class SlabEpilogue {
 public:
  using Sums = WarpTile<16, kTokens>;

  __device__ static int token(const RowRun& run, int j) {
    return run.first + min(Sums::col(j), run.count - 1);
  }

  __device__ __forceinline__ void prepare(const SlabOutputs& op, int slab, const RowRun& run) {
    low_ = op.first_of(slab) + Sums::row(0);
    const int rows[] = {op.weight_row(run.expert, low_), op.weight_row(run.expert, low_ + op.distance)};
    if constexpr (Loader::kHasRowScales) scales_ = {op.weight_scales[rows[0]], op.weight_scales[rows[1]]};
    biases_[0] = biases_[1] = Bf16(-0.0F);  // Which changes nothing, not even a zero's sign.
    if (op.bias != nullptr) biases_[0] = op.bias[rows[0]], biases_[1] = op.bias[rows[1]];
    if (!rotates(op)) return;
    const Heads& heads = op.heads;
    const int head = low_ / heads.dim;  // Counting through queries, keys and values.
    const int within = low_ - head * heads.dim;
    turns_ = head < heads.query + heads.kv;
    is_fp8_ = head >= heads.query && op.fp8_cache;
#pragma unroll
    for (int j = 0; j < kMine; ++j) {
      const float* angles = op.rotary[op.positions[token(run, j)]] + within;
      angles_[j] = {angles[0], angles[op.distance]};
      const int slot = head < heads.query ? 0 : op.slots[token(run, j)];
      const int64_t in_cache =
          cached_head(op.cache, heads.dim, slot / kPageTokens, head - heads.query, slot % kPageTokens) -
          op.cache.data;
      places_[j] = slot < 0             ? -1
                   : head < heads.query ? token(run, j) * op.out.cols + low_
                                        : in_cache + within;
    }
    rotated_ = head < heads.query ? op.out.data : op.cache.data;
  }

  __device__ __forceinline__ void finish(const SlabOutputs& op, const RowRun& run, const Sums& sums,
                                         const Floats<kMine>& x_scales = {}) const {
    const bool has_partner = low_ + op.distance < op.width;
    const auto for_pairs = [&](auto visit) {
#pragma unroll
      for (int j = 0; j < kMine; ++j) {
        Floats<2> y{sums.values[0][j], sums.values[1][j]};
        if constexpr (Loader::kHasRowScales) y = y * scales_;
        if constexpr (Loader::kIsFp8) y = y * x_scales[j];
        y = y + each<2>([&](int i) { return static_cast<float>(biases_[i]); });
        visit(j, rounded<Bf16>(y), Sums::col(j) < run.count);
      }
    };
    const auto rotate_to = [&](auto* target) {
      for_pairs([&](int j, Floats<2> y, bool exists) {
        const auto [cos, sin] = angles_[j].values;
        y = clamped(y, op.clip);
        y = {turns_ ? y[0] * cos - y[1] * sin : y[0], turns_ ? y[1] * cos + y[0] * sin : y[1]};
        put(target + places_[j], y[0], exists && places_[j] >= 0);
        put(target + places_[j] + op.distance, y[1], exists && places_[j] >= 0);
      });
    };
    const auto out = [first = op.out[run.first] + low_, width = static_cast<int>(op.out.cols)](int j) {
      return first + Sums::col(j) * width;
    };
    if (op.gated) {
      for_pairs([&](int j, Floats<2> y, bool exists) {
        put(out(j), Gated<1>({y[0]}, {y[1]}, op.glu).value()[0], exists && has_partner);
      });
    } else if (!rotates(op)) {
      for_pairs([&](int j, Floats<2> y, bool exists) {
        put(out(j), y[0], exists && low_ < op.width);
        put(out(j) + op.distance, y[1], exists && has_partner);
      });
    } else {
      is_fp8_ ? rotate_to(op.fp8_cache.data) : rotate_to(rotated_);
    }
  }

 private:
  __device__ static bool rotates(const SlabOutputs& op) { return kMayRotate && op.positions != nullptr; }

  // With no branches, the tokens' arithmetic interleaves.
  __device__ static void put(Bf16* target, float value, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(target),
                 "h"(static_cast<uint16_t>(pack_bf16(value, value))), "r"(int{wanted}));
  }
  __device__ static void put(Fp8* target, float value, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b8 [%0], %1; }" ::"l"(target),
                 "h"(uint16_t{Fp8(value).bits}), "r"(int{wanted}));
  }

  int low_;
  Floats<2> scales_;
  Bf16 biases_[2];

  // For a rotation. The pair goes to each token's place in the queries or the cache, unless that is negative.
  bool turns_;
  bool is_fp8_;
  Bf16* rotated_;
  Floats<2> angles_[kMine];
  int64_t places_[kMine];
};

}  // namespace tonic::gpu
