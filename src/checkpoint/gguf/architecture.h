#pragma once

// How llama.cpp's keys and tensors stand for a family's fields and parameters, in both directions.

#include "checkpoint/model_config.h"
#include "checkpoint/safetensors.h"

namespace tonic {

// A matrix or vector of a GGUF file. One of experts stacks a part from each.
struct GgufTensor {
  std::string name;
  int parameter;
  std::vector<StoredPart> parts;  // Under their names in the family, but as GGUF arranges them.
  bool is_stack;

  Shape shape() const;
};

class GgufArchitecture {
 public:
  // By a file's `general.architecture`, or by a model. Both refuse the rest by name.
  static GgufArchitecture named(const Json& metadata, const std::string& origin);
  static GgufArchitecture of(const ModelConfig& config);

  // Llama 3's stretching of the rotation has no keys. This tensor divides each frequency instead.
  static constexpr const char* kFrequencyDivisors = "rope_freqs.weight";

  // Refuses any key of the architecture's that it does not know.
  ModelConfig read_config(const Json& metadata, const TensorFiles::Tensors& tensors,
                          const std::string& origin) const;

  // The keys that describe a model, and its frequency divisors if it needs any.
  Json metadata_of(const ModelConfig& config) const;
  static std::vector<float> frequency_divisors(const ModelSpec& spec);

  // A parameter's parts: one for each segment of each expert, with outputs as rows.
  std::vector<StoredPart> parts(const Family& family, const Parameter& parameter,
                                const ModelSpec& spec) const;

  std::vector<GgufTensor> tensors(const ModelConfig& config) const;

  struct Traits;

 private:
  explicit GgufArchitecture(const Traits& traits) : traits_(&traits) {}

  std::string module_of(const Parameter& parameter, size_t segment) const;

  const Traits* traits_;
};

}  // namespace tonic
