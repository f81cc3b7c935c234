#pragma once

// LoRA adapters in peft's format: adapter_config.json and adapter_model.safetensors.

#include <optional>
#include <string>

#include "checkpoint/model_config.h"
#include "checkpoint/row_blocks.h"
#include "checkpoint/safetensors.h"
#include "core/thread_pool.h"
#include "model/lora.h"

namespace tonic {

// The model that an adapter is for.
struct AdapterBase {
  std::string name;         // A folder, or a Hub id with any @REVISION.
  std::string fingerprint;  // Checkpoint's. Empty for an adapter that Tonic did not train.
};

// An adapter's folder, mapped into memory. Opening it refuses by name any option but plain or rank-stabilised
// LoRA.
class Adapter {
 public:
  static bool is_in(const Path& folder);

  explicit Adapter(Path folder);

  const Path& folder() const { return folder_; }
  const AdapterBase& base() const { return base_; }
  const TensorFiles& files() const { return files_; }

  // What the adapter adds to one of the base's tensors: scale * b a.
  struct Update {
    const StoredTensor* a;
    const StoredTensor* b;
    float scale;

    void add_to(const StoredPart& part, int64_t first_row, int64_t rows, float* values,
                ThreadPool& threads) const;
  };

  std::optional<Update> update_of(const StoredPart& part) const;

  // Reads an adapter that write_adapter() wrote back as the same trained_tensors().
  RowReader rows(const ModelConfig& config, const LoraSpec& lora) const;

 private:
  Path folder_;
  TensorFiles files_;
  AdapterBase base_;
  int64_t rank_;
  double scale_;
};

// An adapter on each projection as the family stores it. A model with experts has them on attention alone.
LoraSpec lora_for(const ModelConfig& config, int64_t rank, double alpha);

// Writes into an existing folder. `read_rows` gives the trained_tensors().
void write_adapter(const Path& folder, const ModelConfig& config, const LoraSpec& lora,
                   const AdapterBase& base, const RowReader& read_rows);

}  // namespace tonic
