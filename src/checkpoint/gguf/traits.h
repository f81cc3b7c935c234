#pragma once

// What sets one of llama.cpp's architectures apart. Keys go by what follows the architecture's name.

#include <nlohmann/json.hpp>

#include "checkpoint/gguf/architecture.h"

namespace tonic {

constexpr const char* kFrequencyDivisors = "rope_freqs.weight";
constexpr const char* kLongFactors = "rope_factors_long.weight";
constexpr const char* kShortFactors = "rope_factors_short.weight";

// A file's keys on their way to being a config.json.
struct KeyReading {
  ConfigReader keys;  // One that nothing reads is refused.
  const TensorFiles::Tensors& tensors;
  std::string_view family;
  Json fields;

  int64_t size(std::string_view key, std::optional<int64_t> fallback = {}) {
    return keys.size(key, ModelSpec::kMaxExtent, fallback);
  }

  // The values of a vector of F32. Empty if the file lacks it.
  std::vector<float> vector(const std::string& name) const;
};

// The reverse.
struct KeyWriting {
  const ModelSpec& spec;
  Json fields;
  Json keys;
};

// A key, and the field of config.json that has the same value.
using KeyField = std::pair<std::string_view, std::string_view>;

// A role has one for each of its parts. Coefficients, and any name with a dot, are a tensor's whole name.
using RoleModule = std::pair<Role, std::string_view>;

struct GgufArchitecture::Traits {
  std::string_view name;
  std::vector<std::string_view> families;  // The usual one first.

  // These are its own, beside the usual keys and in place of the usual modules.
  std::vector<KeyField> key_fields;
  std::vector<RoleModule> modules;

  // For what is more than a KeyField. Reading follows the copying of those, and writing comes before it.
  void (*read)(KeyReading&) = nullptr;
  void (*write)(KeyWriting&) = nullptr;

  bool rotates_neighbours = false;  // So each head's two halves of queries and keys alternate.
  bool has_window = false;
  bool joins_experts = false;  // An export has the experts' gates and ups in one tensor.
};

}  // namespace tonic
