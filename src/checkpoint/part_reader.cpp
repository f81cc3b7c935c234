#include "checkpoint/part_reader.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/mxfp4.h"
#include "core/sizes.h"

namespace tonic {
namespace {

// Whether columns that have been moved still have their groups to themselves.
bool keeps_groups(std::span<const int32_t> col_places, int64_t group_cols) {
  for (int64_t col = 0; col < std::ssize(col_places); ++col) {
    if (col_places[col] / group_cols != col_places[col - col % group_cols] / group_cols) return false;
  }
  return true;
}

LevelRow with_columns_restored(const LevelRow& stored, std::span<const int32_t> col_places) {
  LevelRow row = stored;
  for (size_t col = 0; col < row.levels.size(); ++col) row.levels[col] = stored.levels[col_places[col]];
  for (size_t group = 0; group < row.groups.size(); ++group)
    row.groups[group] = stored.groups[col_places[group * row.group_cols] / row.group_cols];
  return row;
}

}  // namespace

PartReader::PartReader(const TensorFiles& files, StoredPart part, const QuantizationSchemes& schemes)
    : part_(std::move(part)), levels_(find_levels(files, part_, schemes)) {
  if (levels_) {
    if (keeps_groups(part_.col_places, levels_->encoding.group_cols)) encoding_ = levels_->encoding;
    return;
  }
  if (part_.shape.size() == 3 && files.tensors().contains(part_.name + "_blocks")) {
    require(part_.cols % kMxBlock == 0, "{} cannot hold rows of {} in blocks of {}",
            files.tensors().at(part_.name + "_blocks").origin, part_.cols, kMxBlock);
    const int64_t blocks = part_.cols / kMxBlock;
    values_ = &files.typed_at(part_.name + "_blocks",
                              {part_.matrices, part_.matrix_rows(), blocks, kMxBlock / 2}, StoredType::u8);
    scales_ = &files.typed_at(part_.name + "_scales", {part_.matrices, part_.matrix_rows(), blocks},
                              StoredType::u8);
    encoding_ = kMxfp4;
    part_.transposed = false;  // Blocks always run along the inputs.
    return;
  }
  values_ = &files.at(part_.name, part_.shape);
  if (values_->type == StoredType::fp8) find_fp8_scales(files, schemes);
}

// Under either name, a scale multiplies the stored value.
void PartReader::find_fp8_scales(const TensorFiles& files, const QuantizationSchemes& schemes) {
  require(part_.shape.size() == 2 && !part_.transposed, "{} cannot be read in FP8", values_->origin);
  const std::string inverse = part_.name + "_scale_inv";
  const std::string name = files.tensors().contains(inverse) ? inverse : part_.name + "_scale";
  const auto found = files.tensors().find(name);
  const bool is_scalar =
      found != files.tensors().end() && (found->second.shape.empty() || found->second.shape == Shape{1});
  encoding_ = schemes.of(part_.module());
  require(encoding_.codes == Encoding::Codes::fp8,
          "{} is FP8, which its quantization_config does not describe", values_->origin);
  const Shape groups = {ceil_div(part_.rows, encoding_.group_rows), encoding_.scale_cols(part_.cols)};
  scales_ = &files.at(name, is_scalar ? found->second.shape : groups);
  rows_in_scale_ = is_scalar ? part_.rows : encoding_.group_rows;
  if (is_scalar || !part_.is_plain() || part_.first_row % encoding_.group_rows != 0) encoding_.group_rows = 1;
  if (is_scalar) encoding_.group_cols = 0;
}

const char* PartReader::codes_of(int64_t stored_row) const {
  return values_->bytes.data() + stored_row * encoding_.code_cols(part_.cols);
}

// Kernels widen FP8 by moving bits, which would turn NaN into a number.
void PartReader::refuse_unreadable_codes(int64_t stored_row, int64_t rows) const {
  if (encoding_.codes != Encoding::Codes::fp8) return;
  const std::string_view codes(codes_of(stored_row), codes_of(stored_row + rows));
  require(codes.find('\x7f') == std::string_view::npos && codes.find('\xff') == std::string_view::npos,
          "{} holds NaN", values_->origin);
}

// A row's scales as `target` has them, which refines the stored encoding.
void PartReader::read_scales(int64_t stored_row, const Encoding& target, void* scales) const {
  const int64_t stored_cols = encoding_.scale_cols(part_.cols);
  if (encoding_ == kMxfp4) {
    const auto* exponents =
        reinterpret_cast<const uint8_t*>(scales_->bytes.data()) + stored_row * stored_cols;
    const uint8_t largest = *std::max_element(exponents, exponents + stored_cols);
    require(largest <= kMaxMxExponent, "{} holds the exponent {}, which overflows", scales_->origin, largest);
    std::copy_n(exponents, stored_cols, static_cast<uint8_t*>(scales));
    return;
  }
  const std::span<float> floats(static_cast<float*>(scales), target.scale_cols(part_.cols));
  scales_->read(stored_row / rows_in_scale_ * stored_cols, stored_cols, floats.data());
  for (int64_t group = std::ssize(floats); group-- > 0;) {
    floats[group] = floats[encoding_.is_grouped() ? group * target.group_cols / encoding_.group_cols : 0];
    require(std::isfinite(floats[group]), "{} holds {}", scales_->origin, floats[group]);
  }
}

// The rows lie in one matrix. For each input, one read takes the stretch of the file that covers them.
void PartReader::read_transposed(int64_t first_row, int64_t rows, float* values) const {
  const int64_t height = part_.matrix_rows();
  std::vector<int64_t> places(rows);
  for (int64_t row = 0; row < rows; ++row) places[row] = part_.stored_row(first_row + row) % height;
  const auto [lowest, highest] = std::ranges::minmax(places);

  std::vector<float> line(highest - lowest + 1);
  const int64_t first_line = first_row / height * part_.cols;
  for (int64_t col = 0; col < part_.cols; ++col) {
    values_->read((first_line + col) * height + lowest, std::ssize(line), line.data());
    for (int64_t row = 0; row < rows; ++row) values[row * part_.cols + col] = line[places[row] - lowest];
  }
}

// The visitor says whether the row's factors are finite where it has put them.
void PartReader::for_each_level_row(int64_t first_row, int64_t rows, ThreadPool& threads,
                                    const std::function<bool(int64_t, const LevelRow&)>& is_finite) const {
  constexpr int64_t kRowsInTask = 32;  // Some layouts have neighbouring rows in one cache line.
  threads.for_each(ceil_div(rows, kRowsInTask), [&](int64_t task, int /*worker*/) {
    LevelRow row;
    for (int64_t index = task * kRowsInTask; index < std::min(rows, (task + 1) * kRowsInTask); ++index) {
      levels_->read(part_.stored_row(first_row + index), row);
      require(is_finite(index, row), "{} has a scale that is NaN or too large",
              levels_->tensors.front()->origin);
    }
  });
}

void PartReader::read(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const {
  read_stored(first_row, rows, values, threads);
  const std::span all(values, rows * part_.cols);
  part_.restore_rows(all);
  if (part_.form == StoredPart::Form::minus_exp) {
    require(std::ranges::all_of(all, [](float value) { return std::isfinite(value); }),
            "{} has a value that is not a negative number", tensors().front()->origin);
  }
}

// With the columns and the values as the file has them.
void PartReader::read_stored(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const {
  if (levels_) {
    return for_each_level_row(first_row, rows, threads, [&](int64_t index, const LevelRow& row) {
      row.widen(values + index * part_.cols);
      return std::ranges::all_of(
          row.groups, [](const LevelRow::Group& group) { return std::isfinite(group.value_of(-128)); });
    });
  }
  constexpr int64_t kRowsInCache = 256;
  std::vector<float> scales(encoding_.scale_cols(part_.cols));
  for (int64_t row = first_row, count = 1; row < first_row + rows; row += count) {
    float* target = values + (row - first_row) * part_.cols;
    const int64_t stored_row = part_.stored_row(row);
    if (part_.transposed) {
      count = std::min({kRowsInCache, first_row + rows - row, round_up(row + 1, part_.matrix_rows()) - row});
      read_transposed(row, count, target);
    } else if (encoding_.is_plain()) {
      values_->read(stored_row * part_.cols, part_.cols, target);
    } else {
      refuse_unreadable_codes(stored_row, 1);
      read_scales(stored_row, encoding_, scales.data());
      encoding_.decode(codes_of(stored_row), scales.data(), part_.cols, target);
    }
  }
}

// Floats go to a weight of any encoding, since the model converts them.
bool PartReader::loads_as_stored(const Encoding& target) const {
  return encoding_.is_plain() ? part_.is_plain() && !levels_ : target.refines(encoding_);
}

void PartReader::load_levels(Model& model, int parameter, ThreadPool& threads) const {
  constexpr int64_t kBlockRows = 1024;
  const Encoding& target = model.weight(parameter).values.encoding;
  const int64_t code_bytes = target.code_bytes(part_.cols);
  const int64_t scale_bytes = target.scale_bytes(part_.cols);
  std::vector<std::byte> codes(std::min(kBlockRows, part_.rows) * code_bytes);
  std::vector<std::byte> scales(std::min(kBlockRows, part_.rows) * scale_bytes);
  for (int64_t first = 0; first < part_.rows; first += kBlockRows) {
    const int64_t rows = std::min(kBlockRows, part_.rows - first);
    for_each_level_row(first, rows, threads, [&](int64_t index, const LevelRow& row) {
      const auto pack = [&](const LevelRow& own) {
        return target.pack(own, &codes[index * code_bytes], &scales[index * scale_bytes]);
      };
      return part_.col_places.empty() ? pack(row) : pack(with_columns_restored(row, part_.col_places));
    });
    model.load_encoded_rows(parameter, part_.first_row + first, rows, codes.data(), scales.data());
  }
}

void PartReader::load_into(Model& model, int parameter, ThreadPool& threads) const {
  if (levels_) return load_levels(model, parameter, threads);
  if (encoding_.is_plain())
    return model.load_rows(parameter, part_.first_row, part_.rows, values_->bytes.data(),
                           memory_type(values_->type));
  refuse_unreadable_codes(0, part_.rows);
  const Encoding& target = model.weight(parameter).values.encoding;
  const int64_t height = part_.matrix_rows();
  const int64_t code_bytes = target.code_cols(part_.cols);
  const int64_t scale_bytes = target.scale_bytes(part_.cols);
  std::vector<char> reordered(part_.is_plain() ? 0 : height * code_bytes);
  std::vector<std::byte> scales(height * scale_bytes);
  for (int64_t first = 0; first < part_.rows; first += height) {
    for (int64_t row = 0; row < height; ++row) {
      const int64_t stored_row = part_.stored_row(first + row);
      read_scales(stored_row, target, &scales[row * scale_bytes]);
      if (!reordered.empty()) std::copy_n(codes_of(stored_row), code_bytes, &reordered[row * code_bytes]);
    }
    model.load_encoded_rows(parameter, part_.first_row + first, height,
                            reordered.empty() ? codes_of(first) : reordered.data(), scales.data());
  }
}

}  // namespace tonic
