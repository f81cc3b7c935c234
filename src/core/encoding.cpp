#include "core/encoding.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/mxfp4.h"
#include "core/sizes.h"

namespace tonic {
namespace {

// A codec says what its codes and scales are, and converts one row's part of a group.
struct Fp8Codec {
  using Code = Fp8;
  using Scale = float;
  static constexpr DType kCodeType = DType::fp8;
  static constexpr DType kScaleType = DType::f32;
  static constexpr int kValuesInCode = 1;

  static Scale scale_for(float abs_max) { return fp8_scale(abs_max); }
  static Code encode(const float* values, Scale scale) { return Fp8(values[0] / scale); }
  static void decode(Code code, Scale scale, float* values) { values[0] = static_cast<float>(code) * scale; }
};

struct Mxfp4Codec {
  using Code = uint8_t;
  using Scale = uint8_t;
  static constexpr DType kCodeType = DType::u8;
  static constexpr DType kScaleType = DType::u8;
  static constexpr int kValuesInCode = 2;

  // It puts the largest magnitude in [4, 8), so values that MXFP4 holds come back exactly.
  static Scale scale_for(float abs_max) {
    return std::clamp<int>((std::bit_cast<int32_t>(abs_max) >> 23) - 2, 1, kMaxMxExponent);
  }

  static Code encode(const float* values, Scale exponent) {
    const auto nearest = [inverse = 1 / mx_scale(exponent)](float value) {
      uint32_t code = value < 0 ? 8 : 0;
      for (const float midpoint : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F})
        code += std::abs(value * inverse) > midpoint;
      return code;
    };
    return nearest(values[0]) | nearest(values[1]) << 4;
  }

  static void decode(Code code, Scale exponent, float* values) {
    values[0] = fp4_value(code) * mx_scale(exponent);
    values[1] = fp4_value(code >> 4) * mx_scale(exponent);
  }
};

auto with_codec(Encoding::Codes codes, const auto& use) {
  return codes == Encoding::Codes::mxfp4 ? use(Mxfp4Codec{}) : use(Fp8Codec{});
}

// Calls visit(index, first column, end column) for each group of a row.
void for_each_group(int64_t group_cols, int64_t cols, const auto& visit) {
  const int64_t width = group_cols > 0 ? group_cols : cols;
  for (int64_t first = 0; first < cols; first += width)
    visit(first / width, first, std::min(first + width, cols));
}

}  // namespace

bool Encoding::refines(const Encoding& other) const {
  return codes == other.codes && other.group_rows % group_rows == 0 &&
         (is_grouped() ? other.group_cols % group_cols == 0 : !other.is_grouped());
}

std::string_view Encoding::name() const {
  if (codes == Codes::mxfp4) return "mxfp4";
  return is_grouped() ? "fp8-block" : fp8_activations ? "fp8" : "fp8-weight-only";
}

DType Encoding::code_type() const {
  return with_codec(codes, [](auto codec) { return codec.kCodeType; });
}

DType Encoding::scale_type() const {
  return with_codec(codes, [](auto codec) { return codec.kScaleType; });
}

int64_t Encoding::code_cols(int64_t cols) const {
  return with_codec(codes, [&](auto codec) { return cols / codec.kValuesInCode; });
}

int64_t Encoding::scale_cols(int64_t cols) const { return is_grouped() ? ceil_div(cols, group_cols) : 1; }

void Encoding::encode(const float* values, int64_t cols, void* row_codes, void* row_scales) const {
  with_codec(codes, [&]<class Codec>(Codec) {
    for_each_group(group_cols, cols, [&](int64_t group, int64_t first, int64_t end) {
      float abs_max = 0;
      for (int64_t row = 0; row < group_rows; ++row) {
        for (const float value : std::span(values + row * cols + first, end - first))
          abs_max = std::max(abs_max, std::abs(value));
      }
      const auto scale = Codec::scale_for(abs_max);
      for (int64_t row = 0; row < group_rows; ++row) {
        static_cast<typename Codec::Scale*>(row_scales)[row * scale_cols(cols) + group] = scale;
        auto* code =
            static_cast<typename Codec::Code*>(row_codes) + (row * cols + first) / Codec::kValuesInCode;
        for (int64_t col = first; col < end; col += Codec::kValuesInCode)
          *code++ = Codec::encode(values + row * cols + col, scale);
      }
    });
  });
}

void Encoding::decode(const void* row_codes, const void* row_scales, int64_t cols, float* values) const {
  with_codec(codes, [&]<class Codec>(Codec) {
    const auto* code = static_cast<const typename Codec::Code*>(row_codes);
    for_each_group(group_cols, cols, [&](int64_t group, int64_t first, int64_t end) {
      const auto scale = static_cast<const typename Codec::Scale*>(row_scales)[group];
      for (int64_t col = first; col < end; col += Codec::kValuesInCode)
        Codec::decode(*code++, scale, values + col);
    });
  });
}

std::optional<Encoding> encoding_named(std::string_view name) {
  const auto* found = std::ranges::find(kNamedEncodings, name, &Encoding::name);
  return found != std::end(kNamedEncodings) ? std::optional(*found) : std::nullopt;
}

}  // namespace tonic
