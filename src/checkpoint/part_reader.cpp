#include "checkpoint/part_reader.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/row_blocks.h"
#include "core/error.h"
#include "core/mxfp4.h"

namespace tonic {
namespace {

const uint8_t* row_bytes(const StoredTensor& tensor, int64_t row, int64_t bytes_per_row) {
  return reinterpret_cast<const uint8_t*>(tensor.bytes.data()) + row * bytes_per_row;
}

}  // namespace

PartReader::PartReader(const TensorFiles& files, StoredPart part, const std::optional<ScaleBlock>& block)
    : part_(std::move(part)) {
  if (part_.shape.size() == 3 && files.tensors().contains(part_.name + "_blocks")) {
    require(part_.cols % kMxBlock == 0, "{} cannot hold rows of {} in blocks of {}",
            files.tensors().at(part_.name + "_blocks").origin, part_.cols, kMxBlock);
    const int64_t blocks = part_.cols / kMxBlock;
    values_ =
        &files.bytes_at(part_.name + "_blocks", {part_.matrices, part_.matrix_rows(), blocks, kMxBlock / 2});
    scales_ = &files.bytes_at(part_.name + "_scales", {part_.matrices, part_.matrix_rows(), blocks});
    part_.transposed = false;  // Blocks always run along the inputs.
    return;
  }
  values_ = &files.at(part_.name, part_.shape);
  if (values_->type == StoredType::fp8) find_fp8_scales(files, block);
}

// Under either name, a scale multiplies the stored value.
void PartReader::find_fp8_scales(const TensorFiles& files, const std::optional<ScaleBlock>& block) {
  require(part_.shape.size() == 2 && !part_.transposed, "{} cannot be read in FP8", values_->origin);
  const std::string inverse = part_.name + "_scale_inv";
  const std::string name = files.tensors().contains(inverse) ? inverse : part_.name + "_scale";
  const auto found = files.tensors().find(name);
  if (found != files.tensors().end() && (found->second.shape.empty() || found->second.shape == Shape{1})) {
    block_ = {part_.rows, part_.cols};
    scales_ = &files.at(name, found->second.shape);
    return;
  }
  block_ = block.value_or(ScaleBlock{1, part_.cols});
  scales_ = &files.at(name, {ceil_div(part_.rows, block_.rows), ceil_div(part_.cols, block_.cols)});
}

// Kernels widen both formats by moving bits, which would turn these codes into wrong numbers.
void PartReader::refuse_unreadable_codes(int64_t stored_row, int64_t rows) const {
  if (is_mxfp4()) {
    const uint8_t* exponents = row_bytes(*scales_, stored_row, part_.cols / kMxBlock);
    const uint8_t largest = *std::max_element(exponents, exponents + rows * part_.cols / kMxBlock);
    require(largest <= kMaxMxExponent, "{} holds the exponent {}, which overflows", scales_->origin, largest);
  } else {
    const std::string_view codes = values_->bytes.substr(stored_row * part_.cols, rows * part_.cols);
    require(codes.find('\x7f') == std::string_view::npos && codes.find('\xff') == std::string_view::npos,
            "{} holds NaN", values_->origin);
  }
}

float PartReader::fp8_scale_at(int64_t stored_row, int64_t col) const {
  float scale = 0;
  scales_->read(stored_row / block_.rows * ceil_div(part_.cols, block_.cols) + col / block_.cols, 1, &scale);
  require(std::isfinite(scale), "{} holds {}", scales_->origin, scale);
  return scale;
}

void PartReader::read_stored_row(int64_t stored_row, float* values) const {
  const int64_t cols = part_.cols;
  if (scales_ != nullptr) refuse_unreadable_codes(stored_row, 1);
  if (is_mxfp4()) {
    widen_mxfp4(row_bytes(*values_, stored_row, cols / 2), row_bytes(*scales_, stored_row, cols / kMxBlock),
                values, cols);
    return;
  }
  values_->read(stored_row * cols, cols, values);
  for (int64_t first = 0; scales_ != nullptr && first < cols; first += block_.cols) {
    const float scale = fp8_scale_at(stored_row, first);
    for (int64_t col = first; col < std::min(first + block_.cols, cols); ++col) values[col] *= scale;
  }
}

// The rows lie in one matrix. For each input, the stretch of the file's line that covers them is read at
// once.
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

void PartReader::read(int64_t first_row, int64_t rows, float* values) const {
  constexpr int64_t kRowsInCache = 256;
  for (int64_t row = first_row, count = 1; row < first_row + rows; row += count) {
    float* target = values + (row - first_row) * part_.cols;
    if (part_.transposed) {
      count = std::min({kRowsInCache, first_row + rows - row, round_up(row + 1, part_.matrix_rows()) - row});
      read_transposed(row, count, target);
    } else {
      read_stored_row(part_.stored_row(row), target);
    }
  }
}

void PartReader::load_into(Model& model, int parameter) const {
  if (is_mxfp4()) {
    load_mxfp4(model, parameter);
  } else if (part_.is_plain() && is_fp8_by_row()) {
    load_fp8(model, parameter);
  } else if (part_.is_plain() && scales_ == nullptr) {
    model.load_rows(parameter, part_.first_row, part_.rows, values_->bytes.data(),
                    memory_type(values_->type));
  } else {
    for_each_row_block(part_.rows, part_.cols, [&](int64_t first, int64_t rows, float* values) {
      read(first, rows, values);
      model.load_rows(parameter, part_.first_row + first, rows, values, DType::f32);
    });
  }
}

void PartReader::load_fp8(Model& model, int parameter) const {
  refuse_unreadable_codes(0, part_.rows);
  std::vector<float> scales(part_.rows);
  for (int64_t row = 0; row < part_.rows; ++row) scales[row] = fp8_scale_at(row, 0);
  model.load_rows(parameter, part_.first_row, part_.rows, values_->bytes.data(), DType::fp8, scales.data());
}

void PartReader::load_mxfp4(Model& model, int parameter) const {
  refuse_unreadable_codes(0, part_.rows);
  const int64_t height = part_.matrix_rows();
  const auto matrix_from = [&](const StoredTensor& tensor, int64_t first, int64_t width) {
    std::vector<uint8_t> bytes(height * width);
    for (int64_t row = 0; row < height; ++row) {
      std::copy_n(row_bytes(tensor, part_.stored_row(first + row), width), width, &bytes[row * width]);
    }
    return bytes;
  };
  for (int64_t first = 0; first < part_.rows; first += height) {
    model.load_mxfp4_rows(parameter, part_.first_row + first, height,
                          matrix_from(*values_, first, part_.cols / 2).data(),
                          matrix_from(*scales_, first, part_.cols / kMxBlock).data());
  }
}

}  // namespace tonic
