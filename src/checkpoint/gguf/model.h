#pragma once

#include <memory>
#include <optional>

#include "checkpoint/gguf/architecture.h"
#include "text/tokenizer.h"

namespace tonic {

// Whether a model is such a file. The name decides, in any letter case.
bool is_gguf(const Path& model);

// What a GGUF file says of its model, in the terms of a Hugging Face folder.
class GgufModel {
 public:
  // `files` are the file's tensors, which take the names and shapes of the parts() that they hold.
  GgufModel(Json metadata, const Path& path, TensorFiles& files);

  const ModelConfig& config() const { return config_; }

  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const {
    return architecture_.parts(*config_.family, parameter, spec);
  }

  bool has_tokenizer() const;
  Tokenizer tokenizer() const;

 private:
  std::shared_ptr<const Json> metadata_;
  Path path_;
  GgufArchitecture architecture_;
  ModelConfig config_;
};

// For a file whose weights are not wanted.
Tokenizer load_gguf_tokenizer(const Path& path);

}  // namespace tonic
