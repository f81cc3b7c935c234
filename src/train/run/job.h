#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "data/data_spec.h"
#include "text/tokenizer.h"
#include "train/objective/reward.h"
#include "train/run/settings.h"
#include "train/step/trainer.h"

namespace tonic {

struct TrainingJob {
  ModelConfig model;
  Settings settings;
  DType dtype = DType::bf16;
  Encodings frozen;  // With LoRA, the base's weights that may stay in integers or MXFP4.

  // The weights to start from, until they have been loaded. Without them, weights start at random.
  std::shared_ptr<const Checkpoint> base;

  // Their folder or Hub id, which for an adapter is its base's, and their Checkpoint::fingerprint().
  std::string base_name;
  std::string base_fingerprint;

  // With neither this nor a base, a tokenizer is trained on the data.
  std::optional<Tokenizer> tokenizer;
  Path chat_template;  // If not empty, it takes the place of the tokenizer's own.

  // For distillation: the teacher's weights until they have been loaded, and how they are stored on the
  // device.
  std::shared_ptr<const Checkpoint> teacher_weights;
  std::optional<Teacher> teacher;

  RewardSpecs rewards;
  DataSpec data;
  PromptSharing sharing;  // The objective sets it, once it has read the data.
  Path folder;

  // From prepare_adapter(): what the checkpoints record of the base, the adapter that training goes on from
  // if there is one, and the tokens whose rows are trained because the base never was on them.
  AdapterBase adapter_base;
  std::shared_ptr<const Adapter> earlier_adapter;
  std::vector<int32_t> chat_tokens;

  // As a run records it: "bf16", or with frozen weights "bf16 on int4 and int8".
  std::string dtype_name() const;

  // The longest that a sequence is made unless the user asks, which suits any teacher too.
  int64_t usual_context() const {
    return std::min(model.spec.usual_context(), teacher ? teacher->spec.usual_context() : INT64_MAX);
  }

  // Throws if the settings ask for what cannot be done together.
  Method method() const;

  // The part of a run's definition that is known before its data is read.
  Json model_definition() const;

  // Makes the model's replies stop where its data will teach them to.
  void adopt_stop_tokens(bool has_chats);

  // With LoRA, settles those three. A run resumed from `checkpoint` trains the tokens that it began with.
  void prepare_adapter(const std::optional<Path>& checkpoint, bool has_chats);

  // The values that the trained() tensors start from. It reads the base, and must not outlive it.
  RowReader starting_weights(const Model& trained) const;
};

}  // namespace tonic
