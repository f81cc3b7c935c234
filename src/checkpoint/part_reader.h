#pragma once

#include "checkpoint/quantization_fields.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_part.h"
#include "model/model.h"

namespace tonic {

// A StoredPart as some mapped files hold it: in floats, in FP8 with scales, or in MXFP4.
class PartReader {
 public:
  // Throws unless the tensors are there, in the right shapes. They must outlive the reader.
  PartReader(const TensorFiles& files, StoredPart part, const Fp8Schemes& schemes);

  const StoredPart& part() const { return part_; }
  const StoredTensor* values() const { return values_; }
  const StoredTensor* scales() const { return scales_; }  // Null for floats.

  const Encoding& encoding() const { return encoding_; }

  // Some of the part's own rows, as floats.
  void read(int64_t first_row, int64_t rows, float* values) const;

  // Whether a weight in that encoding can take the part as it is stored. If so, load_into() loads it.
  bool loads_as_stored(const Encoding& target) const;
  void load_into(Model& model, int parameter) const;

 private:
  void find_fp8_scales(const TensorFiles& files, const Fp8Schemes& schemes);
  void refuse_unreadable_codes(int64_t stored_row, int64_t rows) const;
  const char* codes_of(int64_t stored_row) const;
  void read_scales(int64_t stored_row, const Encoding& target, void* scales) const;
  void read_transposed(int64_t first_row, int64_t rows, float* values) const;

  StoredPart part_;
  const StoredTensor* values_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  Encoding encoding_;
  int64_t rows_in_scale_ = 1;  // The rows that share a row of the stored scales.
};

}  // namespace tonic
