#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "data/data_spec.h"
#include "text/tokenizer.h"
#include "train/settings.h"
#include "train/trainer.h"

namespace tonic {

struct TrainingJob {
  ModelConfig model;
  Settings settings;
  DType dtype = DType::bf16;

  // The weights to start from, until they have been loaded. Without them, weights start at random.
  std::shared_ptr<const Checkpoint> base;

  // How an adapter knows them: by their folder or Hub id, and by Checkpoint::fingerprint().
  std::string base_name;
  std::string base_fingerprint;

  // With neither this nor a base, a tokenizer is trained on the data.
  std::optional<Tokenizer> tokenizer;

  DataSpec data;
  Path folder;

  // Throws if the settings ask for what cannot be done together.
  Method method() const;

  // The part of a run's definition that is known before its data is read.
  Json model_definition() const;

  // Makes the model's replies stop where its data will teach them to.
  void adopt_stop_tokens(bool has_chats);
};

}  // namespace tonic
