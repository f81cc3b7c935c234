#pragma once

// How a matrix is stored: as plain floats, or as narrow codes with a scale for each group of them. A value is
// its code times its group's scale, plus an offset in some encodings.
//
// In memory, every row has its own codes and its own scales, even where a group spans several rows and so
// gives them the same ones. Rows can then be stacked, reordered and divided among ranks in any encoding.

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/dtype.h"

namespace tonic {

// A row of small integers with their groups' factors: what every file of such weights is read into, and what
// is packed into an integer encoding.
struct LevelRow {
  struct Group {
    float scale;
    int zero = 0;
    float minimum = 0;

    float value_of(int level) const { return scale * static_cast<float>(level - zero) - minimum; }
  };

  int64_t group_cols = 0;
  std::vector<int8_t> levels;
  std::vector<Group> groups;

  void resize(int64_t cols, int64_t cols_in_group);
  void widen(float* values) const;
};

struct Encoding {
  enum class Codes : uint8_t {
    plain,  // The tensor's own dtype, with no scales.
    fp8,    // e4m3, with f32 scales.
    mxfp4,  // As core/mxfp4.h says.

    // The integer encodings, as core/integer_codes.h says. Groups are a power of two, up to 128 columns.
    int4,  // Groups of at least 32.
    int5,  // Groups of 32, with offsets.
    int6,  // Groups of 16.
    int8,  // Groups of at least 16.
    iq4,   // Sixteen uneven levels, in groups of 32.
    fp4,   // e2m1, in groups of 16.
  };

  Codes codes = Codes::plain;
  int64_t group_rows = 1;
  int64_t group_cols = 0;  // Zero means the whole row. A row's last group may be short.

  // The matrix is meant to multiply activations that are FP8 too, with a scale for each token. Otherwise its
  // codes are widened to the activations' dtype.
  bool fp8_activations = false;

  bool has_offsets = false;

  bool operator==(const Encoding&) const = default;

  bool is_plain() const { return codes == Codes::plain; }
  bool is_integer() const { return codes >= Codes::int4; }
  bool is_grouped() const { return group_cols > 0; }

  // Whether this can hold the values of `other`: it has all its codes, and each group lies within one of its.
  bool refines(const Encoding& other) const;

  // As --dtype spells it. This and the rest are for an encoding that is not plain.
  std::string_view name() const;

  // The two tensors that hold rows of `cols` values.
  DType code_type() const;
  DType scale_type() const;
  int64_t code_cols(int64_t cols) const;
  int64_t scale_cols(int64_t cols) const;
  int64_t code_bytes(int64_t cols) const { return code_cols(cols) * size_of(code_type()); }
  int64_t scale_bytes(int64_t cols) const { return scale_cols(cols) * size_of(scale_type()); }

  // The columns that share a record of the scales' tensor. That is a group, or in some encodings two.
  int64_t record_cols() const;

  // Quantizes `group_rows` rows, each group to the scale that its largest magnitude calls for.
  void encode(const float* values, int64_t cols, void* row_codes, void* row_scales) const;

  // For MXFP4 or an integer encoding that has the row's levels, and groups within its groups. Factors are
  // rounded to f16, and it returns whether they are all finite.
  [[nodiscard]] bool pack(const LevelRow& row, void* row_codes, void* row_scales) const;

  // Widens one row.
  void decode(const void* row_codes, const void* row_scales, int64_t cols, float* values) const;
};

// The side of a block of FP8, as in DeepSeek-V3's and Qwen3's checkpoints.
constexpr int kFp8Block = 128;

constexpr Encoding kFp8ByRow{.codes = Encoding::Codes::fp8, .fp8_activations = true};
constexpr Encoding kFp8ByBlock{Encoding::Codes::fp8, kFp8Block, kFp8Block, /*fp8_activations=*/true};
constexpr Encoding kFp8WeightOnly{.codes = Encoding::Codes::fp8};
constexpr Encoding kMxfp4{.codes = Encoding::Codes::mxfp4, .group_cols = 32};

constexpr Encoding integer_encoding(Encoding::Codes codes, int64_t group_cols, bool has_offsets = false) {
  return {.codes = codes, .group_cols = group_cols, .has_offsets = has_offsets};
}

constexpr Encoding kInt4 = integer_encoding(Encoding::Codes::int4, 128);
constexpr Encoding kInt5 = integer_encoding(Encoding::Codes::int5, 32, /*has_offsets=*/true);
constexpr Encoding kInt6 = integer_encoding(Encoding::Codes::int6, 16);
constexpr Encoding kInt8 = integer_encoding(Encoding::Codes::int8, 128);
constexpr Encoding kIq4 = integer_encoding(Encoding::Codes::iq4, 32);
constexpr Encoding kFp4 = integer_encoding(Encoding::Codes::fp4, 16);

// The smallest encoding that refines both, or plain if there is none.
Encoding common_encoding(const Encoding& a, const Encoding& b);

// Those to which any model can be quantized as it loads.
constexpr Encoding kNamedEncodings[] = {kFp8ByRow, kFp8ByBlock, kFp8WeightOnly, kInt4, kInt8};

std::optional<Encoding> encoding_named(std::string_view name);

}  // namespace tonic
