#pragma once

#include <optional>

#include "checkpoint/quantization_fields.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_part.h"
#include "model/model.h"

namespace tonic {

// A StoredPart as some mapped files hold it: in floats, in FP8 with scales, or in MXFP4.
class PartReader {
 public:
  // Throws unless the tensors are there, in the right shapes. They must outlive the reader.
  PartReader(const TensorFiles& files, StoredPart part, const std::optional<ScaleBlock>& block);

  const StoredPart& part() const { return part_; }
  const StoredTensor* values() const { return values_; }
  const StoredTensor* scales() const { return scales_; }  // Null for floats.

  bool is_mxfp4() const { return values_->type == StoredType::u8; }

  // FP8 whose scale is the same along each row, so that a model can take it as it is.
  bool is_fp8_by_row() const { return values_->type == StoredType::fp8 && block_.cols >= part_.cols; }

  // Some of the part's own rows, as floats.
  void read(int64_t first_row, int64_t rows, float* values) const;

  void load_into(Model& model, int parameter) const;

 private:
  void find_fp8_scales(const TensorFiles& files, const std::optional<ScaleBlock>& block);
  void refuse_unreadable_codes(int64_t stored_row, int64_t rows) const;
  float fp8_scale_at(int64_t stored_row, int64_t col) const;
  void read_stored_row(int64_t stored_row, float* values) const;
  void read_transposed(int64_t first_row, int64_t rows, float* values) const;
  void load_fp8(Model& model, int parameter) const;
  void load_mxfp4(Model& model, int parameter) const;

  StoredPart part_;
  const StoredTensor* values_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  ScaleBlock block_{};
};

}  // namespace tonic
