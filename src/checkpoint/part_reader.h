#pragma once

#include "checkpoint/quantized/stored_levels.h"
#include "core/thread_pool.h"
#include "model/model.h"

namespace tonic {

// A StoredPart as some mapped files hold it: in floats, in FP8 with scales, in MXFP4 or as integers.
class PartReader {
 public:
  // Throws unless the tensors are there, in the right shapes. They must outlive the reader.
  PartReader(const TensorFiles& files, StoredPart part, const QuantizationSchemes& schemes);

  const StoredPart& part() const { return part_; }
  std::vector<const StoredTensor*> tensors() const {
    return levels_ ? levels_->tensors : std::vector{values_, scales_};
  }

  // The smallest that holds it in memory.
  const Encoding& encoding() const { return encoding_; }

  // Some of the part's own rows, as floats.
  void read(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const;

  // Whether a weight in that encoding can take the part as it is stored. If so, load_into() loads it.
  bool loads_as_stored(const Encoding& target) const;
  void load_into(Model& model, int parameter, ThreadPool& threads) const;

 private:
  void find_fp8_scales(const TensorFiles& files, const QuantizationSchemes& schemes);
  void refuse_unreadable_codes(int64_t stored_row, int64_t rows) const;
  const char* codes_of(int64_t stored_row) const;
  void read_scales(int64_t stored_row, const Encoding& target, void* scales) const;
  void read_stored(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const;
  void read_transposed(int64_t first_row, int64_t rows, float* values) const;
  void for_each_level_row(int64_t first_row, int64_t rows, ThreadPool& threads,
                          const std::function<bool(int64_t index, const LevelRow&)>& is_finite) const;
  void load_levels(Model& model, int parameter, ThreadPool& threads) const;

  StoredPart part_;
  std::optional<StoredLevels> levels_;  // If so, it has no `values_` or `scales_`.
  const StoredTensor* values_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  Encoding encoding_;
  int64_t rows_in_scale_ = 1;  // The rows that share a row of the stored scales.
};

}  // namespace tonic
