#pragma once

#include <memory>

#include "checkpoint/gguf/architecture.h"
#include "text/tokenizer.h"

namespace tonic {

// Whether a model is such a file. Its name or its first bytes decide.
bool is_gguf(const Path& model);

// What a GGUF file says of its model, in the terms of a Hugging Face folder.
class GgufModel {
 public:
  // Maps it as `files`, whose tensors take the names and shapes of the parts() that they hold.
  GgufModel(const Path& path, TensorFiles& files);

  const ModelConfig& config() const { return config_; }

  std::vector<StoredPart> parts(const Parameter& parameter) const {
    return architecture_.parts(*config_.family, parameter, config_.spec);
  }

  bool has_tokenizer() const;
  Tokenizer tokenizer() const;

 private:
  std::shared_ptr<const Json> metadata_;
  Path path_;
  GgufArchitecture architecture_;
  ModelConfig config_;
};

// The keys that give a model's own sampling settings.
Json gguf_sampling_keys(const ModelConfig& config);

// For a file whose weights are not wanted.
Tokenizer load_gguf_tokenizer(const Path& path);

}  // namespace tonic
