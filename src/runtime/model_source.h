#pragma once

// From a model's name, which the commands call MODEL, to its weights on a device.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "engine/request.h"
#include "model/model.h"
#include "runtime/device.h"
#include "text/tokenizer.h"

namespace tonic {

// What the caller will read of a model.
enum class Needs : uint8_t { everything, tokenizer };

// Downloads whatever the cache lacks, with progress on standard error, and returns the model's folder.
Path pull_with_progress(const std::string& repo, Needs needs);

// The folder that holds MODEL's files: a Hugging Face folder itself, a training run's newest checkpoint, or a
// Hub model's place in the cache. For a model in GGUF it is the file.
Path model_folder(const std::string& model, Needs needs);

// MODEL's tokenizer, for which no weights are fetched. An adapter takes from its base what it lacks.
Tokenizer load_tokenizer(const std::string& model);

// A checkpoint, an adapter on one, or a preset with random weights. Opening it reads no weights.
class ModelSource {
 public:
  static ModelSource open(const std::string& model);

  // The same, but it may also be a drafter, which is of no use alone.
  static ModelSource open_any(const std::string& model);

  // With random weights.
  static ModelSource of_preset(std::string name, ModelConfig config);

  // This model with an adapter, whichever base that names. Its weights must be those that it records, if any.
  ModelSource with_adapter(const Path& folder) const;

  // The drafter within its checkpoint, if there is one.
  std::optional<ModelSource> mtp_head() const;

  // A YAML configuration counts as a preset. An empty `arch` means the preset's own family.
  static ModelSource open_or_preset(const std::string& model, const std::string& arch);

  // The folder's name, the Hub id or the preset.
  const std::string& name() const { return name_; }
  // How an adapter names this model, or an adapter's base: by its Hub id, or by its folder's absolute path.
  const std::string& base_name() const { return base_name_; }
  // A model's or an adapter's own, as model_folder() gives it.
  const Path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  const ModelSpec& spec() const { return config_.spec; }

  // Null for a preset.
  const Checkpoint* checkpoint() const { return checkpoint_.get(); }
  std::shared_ptr<const Checkpoint> shared_checkpoint() const { return checkpoint_; }

  // Reads the tokenizer, or throws if there is none. ChatTemplate::of() takes the chat template from it.
  Tokenizer tokenizer() const;
  std::optional<Tokenizer> tokenizer_if_any() const;

  // The tokens that end a reply: those that the model's configuration lists, and the tokenizer's own.
  std::vector<int32_t> eos_ids(const Tokenizer& tokenizer) const;

  // What --generation-config leaves of the model's own sampling settings.
  Sampling sampling_defaults(const std::string& generation_config) const;

  // Fills an allocated model with the weights, which for a preset are random.
  void load_into(Model& model) const {
    checkpoint_ != nullptr ? checkpoint_->load_into(model) : model.randomize(0);
  }

  // What --dtype means for this model: "auto" keeps each matrix as it is stored, unless an adapter is merged
  // into them. MXFP4 experts stay so in any dtype, since widening them would change no value. Beside
  // projections in integers, the embedding and the head are in int8.
  ModelFormat format(const std::string& dtype) const;

 private:
  std::string name_;
  std::string base_name_;
  ModelConfig config_;
  Path folder_;
  std::shared_ptr<const Checkpoint> checkpoint_;
};

// For a flag that needs two models to mean the same by their ids. One may have tokens that the other lacks,
// such as a fine-tune's new marks of turns.
void require_same_tokens(const ModelSource& one, const ModelSource& other, std::string_view flag);

// What --dtype means in training, for the weights that LoRA leaves frozen. It lists only those in integers or
// MXFP4.
Encodings frozen_encodings(const ModelConfig& config, const std::string& dtype, bool with_lora);

std::string describe(const ModelFormat& format);  // "bf16 with MXFP4 experts"

struct LoadedModel : RankDevice {
  std::unique_ptr<Model> model;
};

// Opens the device and loads the weights, unless they do not fit. `context` is as in ModelFormat, and one
// past the model's own is refused. Several ranks each load their part.
LoadedModel load_model(const ModelSource& source, const DeviceOptions& options, int64_t context = 0,
                       const Ranks& ranks = {});

}  // namespace tonic
