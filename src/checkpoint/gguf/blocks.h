#pragma once

// The types of GGUF's quantized tensors. Each cuts a row into blocks of bytes.

#include <cstdint>
#include <span>
#include <string_view>

#include "core/encoding.h"

namespace tonic {

struct BlockType {
  uint32_t id;
  std::string_view name;
  int values;
  int bytes;
  Encoding encoding;  // The smallest that holds it in memory, with the same groups.

  // Reads one block's levels, and the factors of its groups.
  void (*read)(const uint8_t* block, int8_t* levels, LevelRow::Group* groups);

  int64_t row_bytes(int64_t cols) const { return cols / values * bytes; }
  void read_row(const char* row, int64_t cols, LevelRow& target) const;
};

// All that Tonic reads.
std::span<const BlockType> block_types();

// Of any type, read or not, as llama.cpp spells it.
std::string block_type_name(uint32_t id);

}  // namespace tonic
