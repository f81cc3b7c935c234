#pragma once

// How a matrix is stored: as plain floats, or as narrow codes with a scale for each group of them. A value is
// its code times its group's scale.
//
// In memory, every row has its own codes and its own scales, even where a group spans several rows and so
// gives them the same ones. Rows can then be stacked, reordered and divided among ranks in any encoding.

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/dtype.h"

namespace tonic {

struct Encoding {
  enum class Codes : uint8_t {
    plain,  // The tensor's own dtype, with no scales.
    fp8,    // e4m3, with f32 scales.
    mxfp4,  // As core/mxfp4.h says.
  };

  Codes codes = Codes::plain;
  int64_t group_rows = 1;
  int64_t group_cols = 0;  // Zero means the whole row. A row's last group may be short.

  // The matrix is meant to multiply activations that are FP8 too, with a scale for each token. Otherwise its
  // codes are widened to the activations' dtype.
  bool fp8_activations = false;

  bool operator==(const Encoding&) const = default;

  bool is_plain() const { return codes == Codes::plain; }
  bool is_grouped() const { return group_cols > 0; }

  // Whether every group of this encoding lies within one of `other`, so that it can hold the same values.
  bool refines(const Encoding& other) const;

  // As --dtype spells it. This and the rest are for an encoding that is not plain.
  std::string_view name() const;

  // The two tensors that hold rows of `cols` values.
  DType code_type() const;
  DType scale_type() const;
  int64_t code_cols(int64_t cols) const;
  int64_t scale_cols(int64_t cols) const;
  int64_t scale_bytes(int64_t cols) const { return scale_cols(cols) * size_of(scale_type()); }

  // Quantizes `group_rows` rows, each group to the scale that its largest magnitude calls for.
  void encode(const float* values, int64_t cols, void* row_codes, void* row_scales) const;

  // Widens one row.
  void decode(const void* row_codes, const void* row_scales, int64_t cols, float* values) const;
};

// The side of a block of FP8, as in DeepSeek-V3's and Qwen3's checkpoints.
constexpr int kFp8Block = 128;

constexpr Encoding kFp8ByRow{.codes = Encoding::Codes::fp8, .fp8_activations = true};
constexpr Encoding kFp8ByBlock{Encoding::Codes::fp8, kFp8Block, kFp8Block, /*fp8_activations=*/true};
constexpr Encoding kFp8WeightOnly{.codes = Encoding::Codes::fp8};
constexpr Encoding kMxfp4{.codes = Encoding::Codes::mxfp4, .group_cols = 32};

// Those to which any model can be quantized as it loads.
constexpr Encoding kNamedEncodings[] = {kFp8ByRow, kFp8ByBlock, kFp8WeightOnly};

std::optional<Encoding> encoding_named(std::string_view name);

}  // namespace tonic
