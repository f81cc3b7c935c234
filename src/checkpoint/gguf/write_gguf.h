#pragma once

#include <optional>

#include "checkpoint/gguf/written_blocks.h"
#include "checkpoint/row_blocks.h"
#include "text/tokenizer.h"

namespace tonic {

// A model on its way into one GGUF file. Making it refuses one that the format would turn into another.
class GgufWriter {
 public:
  // Without a recipe, matrices are in bf16. `templates` are the chat templates by name, such as "default".
  GgufWriter(const ModelConfig& config, const GgufRecipe* recipe, const std::optional<Tokenizer>& tokenizer,
             const std::map<std::string, std::string>& templates);

  // Of the projections' weights.
  double quantized_share() const;

  void write(const Path& path, const RowReader& read_rows, const Rounder& round) const;

 private:
  struct Planned {
    GgufTensor tensor;
    const WrittenType* type;  // Null for floats.
    StoredType floats;

    int64_t row_bytes() const;
    int64_t bytes() const;
  };

  void require_same_model(const Json& metadata, const GgufArchitecture& architecture) const;
  std::string header_with(const Json& metadata) const;

  ModelSpec spec_;
  ParameterTable table_;
  RotaryTensors rotary_tensors_;  // They come first.
  std::vector<Planned> tensors_;
  std::string header_;
};

}  // namespace tonic
