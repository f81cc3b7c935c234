#pragma once

// How llama.cpp's keys and tensors stand for a family's fields and parameters, in both directions. keys.cpp
// and tensors.cpp have what all architectures share, and architectures.cpp has what sets each apart.

#include "checkpoint/model_config.h"
#include "checkpoint/safetensors.h"

namespace tonic {

// A matrix or vector of a GGUF file, or a stack of one for each expert.
struct GgufTensor {
  std::string name;
  int parameter;
  Shape shape;
  std::vector<StoredPart> parts;  // In the file's order, and as it arranges them.

  int64_t rows() const;
};

// Some ways to stretch the rotation have no keys. A vector divides each pair's frequency instead.
using RotaryTensors = std::map<std::string, std::vector<float>>;

RotaryTensors gguf_rotary_tensors(const ModelSpec& spec);

class GgufArchitecture {
 public:
  // By a file's `general.architecture`, or by a model. Both refuse the rest by name.
  static GgufArchitecture named(const Json& metadata, const std::string& origin);
  static GgufArchitecture of(const ModelConfig& config);

  // Refuses any key of the architecture's that it does not know.
  ModelConfig read_config(const Json& metadata, const TensorFiles::Tensors& tensors,
                          const std::string& origin) const;

  // The keys that describe a model.
  Json metadata_of(const ModelConfig& config) const;

  // A parameter's parts, in the order of its rows, with outputs as rows. No two experts share one.
  std::vector<StoredPart> parts(const Family& family, const Parameter& parameter,
                                const ModelSpec& spec) const;

  // A fused projection's parts may have a tensor each, or share one. For a file, its `stored` tensors decide.
  std::vector<GgufTensor> tensors(const ModelConfig& config, const TensorFiles::Tensors& stored = {}) const;

  // Whether a tensor that holds no parameter may be in a file all the same.
  bool is_spare(const std::string& tensor, const Json& metadata, const ModelSpec& spec) const;

  struct Traits;

 private:
  explicit GgufArchitecture(const Traits& traits) : traits_(&traits) {}

  const Traits* traits_;
};

}  // namespace tonic
