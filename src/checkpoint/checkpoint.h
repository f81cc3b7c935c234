#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/adapter.h"
#include "checkpoint/model_config.h"
#include "checkpoint/part_reader.h"
#include "checkpoint/row_blocks.h"

namespace tonic {

// A Hugging Face model folder, mapped into memory. Opening it checks that the tensors are those that the
// configuration describes, no more and no fewer.
class Checkpoint {
 public:
  // With an adapter, the weights are read as if it had been merged into them.
  explicit Checkpoint(Path folder, std::shared_ptr<const Adapter> adapter = {});

  const Path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  bool has_adapter() const { return adapter_ != nullptr; }

  // Every projection is in FP8, with a scale for each row or for the whole. Other FP8 has to be widened.
  bool is_fp8() const { return is_fp8_; }

  // Sixteen hex digits from a sample of every tensor, which tell one set of weights from another.
  std::string fingerprint() const;

  // Reads the weights as floats, for one thread at a time and as long as this object lives.
  RowReader rows() const;

  // Fills an allocated model of this spec.
  void load_into(Model& model) const;

 private:
  struct Part {
    PartReader reader;
    std::optional<Adapter::Update> update;

    void read(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const;
  };

  std::string table_tensor(Role role) const;
  void settle_tied_head();
  void refuse_unused_tensors() const;
  void attach_adapter();
  int merging_threads() const;

  Path folder_;
  ModelConfig config_;
  TensorFiles files_;
  std::shared_ptr<const Adapter> adapter_;
  std::vector<std::vector<Part>> parts_;  // For each parameter.
  bool is_fp8_ = true;
};

}  // namespace tonic
