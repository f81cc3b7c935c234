#pragma once

// What a model folder says about its model, in config.json and generation_config.json.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/families/family.h"
#include "checkpoint/quantized/schemes.h"
#include "checkpoint/safetensors.h"
#include "model/model.h"

namespace tonic {

// How a folder stores its weights.
struct WeightFormat {
  DType dtype = DType::bf16;  // Of whatever is plain.
  Encoding projections;       // Plain, kFp8ByRow, kFp8ByBlock, or int4 or int8 without offsets.
};

struct ModelConfig {
  const Family* family = nullptr;
  ModelSpec spec;

  // What the spec was read from, which in a multimodal model is `text_config`, with the defaults spelled out.
  // Only the spec's vocabulary and tied_head may be changed afterwards.
  std::shared_ptr<const Json> fields;

  // The fields of config.json that Tonic has no use for, which are carried along. It may be null.
  std::shared_ptr<const Json> other_fields;

  // Likewise the tensors that the family carries(), with the files that they lie in, and a multimodal model's
  // settings for its other inputs, by the names of their files.
  TensorFiles carried;
  std::map<std::string, std::string> processor_files;

  // As a Checkpoint's files hold the matrices, or the model that a preset stands for.
  Encodings encodings;

  QuantizationSchemes schemes;
  std::optional<int32_t> bos_id;
  std::vector<int32_t> eos_ids;

  // The fields that ask for dropout or jitter, which only training would apply, and Tonic's does not.
  std::vector<std::string> noise_fields;

  // The text of generation_config.json, which is carried along. Empty if there was none.
  std::string generation_config;
};

constexpr const char* kProcessorFiles[] = {"preprocessor_config.json", "processor_config.json",
                                           "video_preprocessor_config.json"};

// The family's reading of some fields, once it has passed validate().
ModelConfig read_model_fields(const Family& family, ConfigReader& fields);

// The fields that describe the text model, beginning with its `model_type`.
Json model_fields(const ModelConfig& config);

// The tensor of the embedding, or of the head as if it were not tied.
StoredPart table_part(const ModelConfig& config, Role role);

ModelConfig read_model_config(const Path& folder);

// The modules among the carried tensors that other programs may take for linear layers.
std::vector<std::string> carried_modules(const ModelConfig& config);

// For a multimodal model, a sentence that says what Tonic does with it. Otherwise empty.
std::string text_only_note(const ModelConfig& config);

// Forgets all of a multimodal model but its text model.
void keep_text_model(ModelConfig& config);

void write_model_config(const Path& folder, const ModelConfig& config, WeightFormat format,
                        std::span<const std::string> unquantized_modules);

// The part of those two that is generation_config.json, which an adapter has too. It need not exist.
void read_generation_config(const Path& folder, ModelConfig& config);
void write_generation_config(const Path& folder, const ModelConfig& config);

// Makes replies stop at this token too.
void add_eos_id(ModelConfig& config, int32_t id);

}  // namespace tonic
