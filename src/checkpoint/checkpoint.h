#pragma once

#include <string>
#include <vector>

#include "checkpoint/model_config.h"
#include "checkpoint/row_blocks.h"
#include "checkpoint/safetensors.h"
#include "model/model.h"

namespace tonic {

// A Hugging Face model folder, mapped into memory. Opening it checks that the tensors are those that the
// configuration describes, no more and no fewer.
class Checkpoint {
 public:
  explicit Checkpoint(Path folder);

  const Path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }

  // Every projection is stored in FP8.
  bool is_fp8() const { return is_fp8_; }

  // Sixteen hex digits from a sample of every tensor, which tell one set of weights from another.
  std::string fingerprint() const;

  // Reads the weights as floats, for as long as this object lives.
  RowReader rows() const;

  // Fills an allocated model of this spec.
  void load_into(Model& model) const;

 private:
  struct Segment {
    int64_t first_row;
    int64_t rows;
    int64_t cols;
    const StoredTensor* values;
    const StoredTensor* scales;  // When the values are FP8.

    // One of the segment's own rows.
    void read_row(int64_t row, float* widened) const;
  };

  void untie_if_head_differs();
  std::vector<Segment> find_segments(const Parameter& parameter) const;
  void refuse_unused_tensors() const;

  Path folder_;
  ModelConfig config_;
  TensorFiles files_;
  std::vector<std::vector<Segment>> segments_;  // For each parameter.
  bool is_fp8_ = true;
};

}  // namespace tonic
