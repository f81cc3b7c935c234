#include "checkpoint/quantized/stored_levels.h"

#include <cstring>
#include <numeric>

#include "checkpoint/gguf/blocks.h"
#include "core/error.h"
#include "core/integer_codes.h"
#include "core/sizes.h"

namespace tonic {
namespace {

// Codes of 4 or 8 bits in 32-bit words, which fill from the low bits up.
struct PackedWords {
  const StoredTensor* tensor;
  int bits;

  int per_word() const { return 32 / bits; }

  uint32_t word(int64_t index) const {
    uint32_t value = 0;
    std::memcpy(&value, tensor->bytes.data() + index * 4, 4);
    return value;
  }

  int code(int64_t word_index, int64_t place) const {
    return word(word_index) >> place * bits & ((1 << bits) - 1);
  }
};

float element_of(const StoredTensor& tensor, int64_t index) {
  float value = 0;
  tensor.read(index, 1, &value);
  return value;
}

// One module's tensors, and what all the layouts with zero points share.
class IntegerModule {
 public:
  IntegerModule(const TensorFiles& files, const StoredPart& part, const QuantizationSchemes& schemes)
      : files_(files), module_(part.module()), rows_(part.rows), cols_(part.cols), schemes_(schemes) {
    const Encoding scheme = schemes.of(module_);
    bits_ = scheme.codes == Encoding::Codes::int8 ? 8 : 4;
    group_cols_ = scheme.is_grouped() ? scheme.group_cols : cols_;
    groups_ = ceil_div(cols_, group_cols_);
  }

  bool has(const char* name) const { return files_.tensors().contains(module_ + "." + name); }
  StoredType type_of(const char* name) const { return files_.tensors().at(module_ + "." + name).type; }

  // Each code is its level plus half the range, and so is each zero point. Those are packed along the
  // outputs.
  StoredLevels compressed_tensors() const {
    const PackedWords codes = words("weight_packed", rows_, ceil_div(cols_ * bits_, 32));
    const StoredTensor* scales = &floats("weight_scale", {rows_, groups_});
    const PackedWords zeros{has("weight_zero_point")
                                ? words("weight_zero_point", ceil_div(rows_ * bits_, 32), groups_).tensor
                                : nullptr,
                            bits_};
    const int64_t row_words = codes.tensor->shape[1];
    return levels(
        {codes.tensor, scales, zeros.tensor, group_order("weight_g_idx")}, zeros.tensor != nullptr,
        [=](int64_t row, int64_t index) { return codes.word(row * row_words + index); },
        [=, groups = groups_, centre = centre()](int64_t row, int64_t group) {
          const int zero = zeros.tensor == nullptr
                               ? centre
                               : zeros.code(row / zeros.per_word() * groups + group, row % zeros.per_word());
          return LevelRow::Group{element_of(*scales, row * groups + group), zero - centre};
        });
  }

  // Its "int-quantized" format, of plain signed bytes. A scale may be the whole tensor's.
  StoredLevels signed_bytes() const {
    const StoredTensor* codes = &files_.typed_at(module_ + ".weight", {rows_, cols_}, StoredType::i8);
    require(bits_ == 8 && cols_ % 4 == 0, "{} is I8, which its quantization_config does not describe",
            codes->origin);
    const bool is_scalar =
        has("weight_scale") && files_.tensors().at(module_ + ".weight_scale").shape.size() < 2;
    const StoredTensor* scales =
        is_scalar ? &scalar("weight_scale") : &floats("weight_scale", {rows_, groups_});
    const StoredTensor* zeros = has("weight_zero_point") ? &files_.typed_at(module_ + ".weight_zero_point",
                                                                            scales->shape, StoredType::i8)
                                                         : nullptr;
    return levels(
        {codes, scales, zeros}, zeros != nullptr,
        [=, cols = cols_](int64_t row, int64_t index) {
          return PackedWords{codes, 8}.word(row * cols / 4 + index) ^ 0x80808080;
        },
        [=, groups = groups_](int64_t row, int64_t group) {
          const int64_t index = is_scalar ? 0 : row * groups + group;
          return LevelRow::Group{element_of(*scales, index),
                                 zeros == nullptr ? 0 : static_cast<int8_t>(zeros->bytes[index])};
        });
  }

  // Codes are packed along the inputs, and all three tensors have the outputs as their columns.
  StoredLevels gptq() const {
    const PackedWords codes = words("qweight", ceil_div(cols_ * bits_, 32), rows_);
    const StoredTensor* scales = &floats("scales", {groups_, rows_});
    const PackedWords zeros = words("qzeros", groups_, ceil_div(rows_ * bits_, 32));
    const auto zero_of = [=, lift = int{schemes_.stores_zero_less_one()}, centre = centre()](int64_t row,
                                                                                             int64_t group) {
      const int stored =
          zeros.code(group * zeros.tensor->shape[1] + row / zeros.per_word(), row % zeros.per_word());
      return (stored + lift) % (2 * centre) - centre;
    };
    bool has_zeros = false;
    for (int64_t i = 0; i < rows_ * groups_ && !has_zeros; ++i)
      has_zeros = zero_of(i % rows_, i / rows_) != 0;
    return levels(
        {codes.tensor, scales, zeros.tensor, group_order("g_idx")}, has_zeros,
        [=, rows = rows_](int64_t row, int64_t index) { return codes.word(index * rows + row); },
        [=, rows = rows_](int64_t row, int64_t group) {
          return LevelRow::Group{element_of(*scales, group * rows + row), zero_of(row, group)};
        });
  }

  // Codes and zero points are both packed along the outputs, with each word's even outputs first.
  StoredLevels awq() const {
    const int64_t across = ceil_div(rows_, 8);
    const PackedWords codes = words("qweight", cols_, across);
    const StoredTensor* scales = &floats("scales", {groups_, rows_});
    const PackedWords zeros = words("qzeros", groups_, across);
    const auto code_at = [=](const PackedWords& packed, int64_t line, int64_t row) {
      return packed.code(line * across + row / 8, row % 8 / 2 + row % 2 * 4);
    };
    return levels(
        {codes.tensor, scales, zeros.tensor}, /*has_offsets=*/true,
        [=, cols = cols_](int64_t row, int64_t index) {
          uint32_t word = 0;
          for (int64_t i = 0; i < std::min<int64_t>(8, cols - 8 * index); ++i)
            word |= uint32_t(code_at(codes, 8 * index + i, row)) << 4 * i;
          return word;
        },
        [=, rows = rows_](int64_t row, int64_t group) {
          return LevelRow::Group{element_of(*scales, group * rows + row), code_at(zeros, group, row) - 8};
        });
  }

  // A group's FP8 scale is divided by the tensor's in compressed-tensors, and multiplied by it in ModelOpt.
  StoredLevels nvfp4(const char* codes_name, const char* global_name, bool divides) const {
    constexpr int64_t kGroup = kFp4.group_cols;
    const StoredTensor* codes =
        &files_.typed_at(module_ + "." + codes_name, {rows_, cols_ / 2}, StoredType::u8);
    require(cols_ % kGroup == 0, "{} cannot hold rows of {} in groups of {}", codes->origin, cols_, kGroup);
    const StoredTensor* scales = &floats("weight_scale", {rows_, cols_ / kGroup});
    const StoredTensor* global = &scalar(global_name);
    const auto read = [=, cols = cols_, factor = element_of(*global, 0)](int64_t row, LevelRow& target) {
      constexpr LevelTable kLevels = level_table(Encoding::Codes::fp4);
      target.resize(cols, kGroup);
      const auto* bytes = reinterpret_cast<const uint8_t*>(codes->bytes.data()) + row * cols / 2;
      for (int64_t col = 0; col < cols; ++col)
        target.levels[col] = static_cast<int8_t>(kLevels[bytes[col / 2] >> col % 2 * 4 & 15] - 128);
      for (int64_t index = row * cols / kGroup; LevelRow::Group & group : target.groups) {
        const float scale = element_of(*scales, index++);
        group = {(divides ? scale / factor : scale * factor) / 2};
      }
    };
    return {cols_ % kIntegerChunk == 0 ? kFp4 : Encoding{}, {codes, scales, global}, read};
  }

 private:
  int centre() const { return 1 << (bits_ - 1); }

  PackedWords words(const char* name, int64_t rows, int64_t cols) const {
    return {&files_.typed_at(module_ + "." + name, {rows, cols}, StoredType::i32), bits_};
  }

  const StoredTensor& floats(const char* name, const Shape& shape) const {
    return files_.at(module_ + "." + name, shape);
  }

  const StoredTensor& scalar(const char* name) const {
    return floats(name,
                  has(name) && files_.tensors().at(module_ + "." + name).shape.empty() ? Shape{} : Shape{1});
  }

  // Null if there is none. Kernels need each group's inputs to be consecutive.
  const StoredTensor* group_order(const char* name) const {
    if (!has(name)) return nullptr;
    const PackedWords order{&files_.typed_at(module_ + "." + name, {cols_}, StoredType::i32), 32};
    for (int64_t col = 0; col < cols_; ++col) {
      require(order.word(col) == col / group_cols_,
              "{} scatters each group over the inputs (desc_act or actorder), which is not supported",
              order.tensor->origin);
    }
    return order.tensor;
  }

  // word_of(row, index) gives consecutive codes of a row.
  StoredLevels levels(std::vector<const StoredTensor*> tensors, bool has_offsets, auto word_of,
                      auto group_of) const {
    const auto read = [=, bits = bits_, cols = cols_, group_cols = group_cols_](int64_t row,
                                                                                LevelRow& target) {
      target.resize(round_up(cols, 32 / bits), group_cols);
      for (int64_t col = 0, index = 0; col < cols; ++index) {
        uint32_t word = word_of(row, index);
        for (int done = 0; done < 32; done += bits, word >>= bits)
          target.levels[col++] = static_cast<int8_t>((word & ((1 << bits) - 1)) - (1 << (bits - 1)));
      }
      target.resize(cols, group_cols);
      for (int64_t group = 0; group < std::ssize(target.groups); ++group)
        target.groups[group] = group_of(row, group);
    };
    const int64_t group_cols = groups_ == 1 ? kInt4.group_cols : std::gcd(group_cols_, kInt4.group_cols);
    const bool is_wide = bits_ == 8 || group_cols < kIntegerChunk;
    const Encoding encoding =
        integer_encoding(is_wide ? Encoding::Codes::int8 : Encoding::Codes::int4, group_cols, has_offsets);
    return {group_cols >= kIntegerChunk / 2 && cols_ % kIntegerChunk == 0 ? encoding : Encoding{},
            std::move(tensors), read};
  }

  const TensorFiles& files_;
  std::string module_;
  int64_t rows_;
  int64_t cols_;
  const QuantizationSchemes& schemes_;
  int bits_;
  int64_t group_cols_;
  int64_t groups_;
};

}  // namespace

std::optional<StoredLevels> find_levels(const TensorFiles& files, const StoredPart& part,
                                        const QuantizationSchemes& schemes) {
  if (const auto found = files.tensors().find(part.name);
      found != files.tensors().end() && found->second.blocks != nullptr) {
    const StoredTensor* tensor = &found->second;
    require(part.shape.size() == 2, "{} is quantized, but is not a matrix", tensor->origin);
    return StoredLevels{
        tensor->blocks->encoding, {tensor}, [tensor, cols = part.cols](int64_t row, LevelRow& target) {
          tensor->blocks->read_row(tensor->bytes.data() + row * tensor->blocks->row_bytes(cols), cols,
                                   target);
        }};
  }
  if (part.shape.size() != 2 || !part.name.ends_with(".weight")) return std::nullopt;
  const IntegerModule module(files, part, schemes);
  if (module.has("qweight")) return schemes.is_awq() ? module.awq() : module.gptq();
  if (part.transposed) return std::nullopt;
  if (module.has("weight_global_scale"))
    return module.nvfp4("weight_packed", "weight_global_scale", /*divides=*/true);
  if (module.has("weight_scale_2")) return module.nvfp4("weight", "weight_scale_2", /*divides=*/false);
  if (module.has("weight_packed")) return module.compressed_tensors();
  if (module.has("weight") && module.type_of("weight") == StoredType::i8) return module.signed_bytes();
  return std::nullopt;
}

}  // namespace tonic
