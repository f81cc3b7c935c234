#pragma once

// The types of quantized tensors that exports have, and how llama.cpp's recipes mix them.

#include <string_view>

#include "checkpoint/gguf/architecture.h"
#include "checkpoint/gguf/blocks.h"
#include "checkpoint/quantized/grid.h"

namespace tonic {

struct WrittenType {
  uint32_t id;
  Grid grid;
  void (*write)(const uint8_t* codes, const GridMatrix::Multiples* groups, GridMatrix::Factors factors,
                uint8_t* block);

  // For rows that do not fill its blocks.
  const WrittenType* fallback = nullptr;

  const BlockType& blocks() const;

  // Into bytes that are zero.
  void write_row(const GridMatrix& matrix, int64_t row, int64_t cols, uint8_t* target) const;
};

struct GgufRecipe {
  std::string_view name;  // As --quantize spells it.
  uint32_t file_type;
  const WrittenType* usual;
  const WrittenType* sensitive;  // For the values and the down projections of about half of the layers.
  const WrittenType* head;

  // Null for a tensor that stays in floats.
  const WrittenType* type_of(const GgufTensor& tensor, const Parameter& parameter,
                             const ModelSpec& spec) const;
};

std::span<const GgufRecipe> gguf_recipes();

}  // namespace tonic
