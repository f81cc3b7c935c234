#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/gguf/model.h"
#include "checkpoint/part_reader.h"
#include "checkpoint/peft/adapter.h"
#include "checkpoint/row_blocks.h"

namespace tonic {

// A Hugging Face model folder or a GGUF file, mapped into memory. Opening it checks that the tensors are
// those that the configuration describes and those that its family carries, no more and no fewer.
class Checkpoint {
 public:
  // With an adapter, the weights are read as if it had been merged into them.
  explicit Checkpoint(Path path, std::shared_ptr<const Adapter> adapter = {});

  // The drafter among the tensors that it carries, if there is one.
  std::optional<Checkpoint> mtp_head() const;

  // A drafter as it is trained, with its embedding and head carried.
  Checkpoint without_tables() const;

  // Copies of its own embedding and head in bf16, under a drafter's names.
  TensorFiles tables_for_drafter() const;

  const Path& path() const { return path_; }
  const std::optional<GgufModel>& gguf() const { return gguf_; }
  int64_t file_bytes() const { return files_.file_bytes(); }
  const ModelConfig& config() const { return config_; }
  const std::shared_ptr<const Adapter>& adapter() const { return adapter_; }

  // What the adapter does to a parameter that is one tensor, and whether it made a tied pair differ.
  const Adapter::Change& change_of(int parameter) const { return parts_[parameter].front().change; }
  bool was_untied() const { return was_untied_; }

  // Sixteen hex digits from a sample of every tensor, which tell one set of weights from another.
  std::string fingerprint() const;

  // How an adapter would know the base's own weights, which takes reading them all.
  AdapterBase as_base(std::string name) const;

  // Throws unless those are the weights that the adapter records, if it records any.
  void require_base_of(const Adapter& adapter) const;

  // Reads the weights as floats, for one thread at a time and as long as this object lives.
  RowReader rows() const;

  // Fills an allocated model of this spec. Pairs that the model trains are not merged into it, and GPT-2's
  // tables are centered. Throws if any weight is NaN.
  void load_into(Model& model) const;

 private:
  struct Part {
    StoredPart place;
    PartReader reader;  // In a table that an adapter resized, it may have other rows than `place`.
    Adapter::Change change;

    void read(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const;
  };

  Checkpoint(Path path, ModelConfig config, TensorFiles files);

  void open_folder();
  void find_parts();
  void keep_text_model();
  std::vector<Part> base_parts(const Parameter& parameter) const;
  void settle_tied_head();
  void set_aside_other_tensors();
  void attach_adapter();
  Part adapted(const StoredPart& place, StoredPart stored, const Adapter::Change& change) const;
  void refuse_unused_changes(const Adapter::Change& head) const;
  void note_encodings();
  void require_unchanged() const;

  Path path_;
  ModelConfig config_;
  TensorFiles files_;
  std::optional<GgufModel> gguf_;
  std::shared_ptr<const Adapter> adapter_;
  std::vector<std::vector<Part>> parts_;  // For each parameter.
  bool was_untied_ = false;
};

}  // namespace tonic
