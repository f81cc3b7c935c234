#include "checkpoint/gguf/written_blocks.h"

#include <algorithm>
#include <cstring>

namespace tonic {
namespace {

using Factors = GridMatrix::Factors;
using Multiples = GridMatrix::Multiples;

// Each of these is the inverse of a reader in blocks.cpp, which gives the layouts.

void put_half(float value, uint8_t* bytes) {
  const F16 half(value);
  std::memcpy(bytes, &half, sizeof half);
}

template <int kBits, bool kHasBase>
void write_plain_block(const uint8_t* codes, const Multiples* /*groups*/, Factors factors, uint8_t* block) {
  put_half(factors.scale, block);
  if (kHasBase) put_half(-factors.minimum, block + 2);
  uint8_t* fifth = block + (kHasBase ? 4 : 2);
  uint8_t* nibbles = fifth + (kBits == 5 ? 4 : 0);
  for (int i = 0; i < 32; ++i) {
    if (kBits == 5) fifth[i / 8] |= codes[i] >> 4 << i % 8;
    nibbles[i % 16] |= (codes[i] & 15) << i / 16 * 4;
  }
}

void write_q8_0(const uint8_t* codes, const Multiples* /*groups*/, Factors factors, uint8_t* block) {
  put_half(factors.scale, block);
  for (int i = 0; i < 32; ++i) block[2 + i] = codes[i] ^ 0x80;
}

template <int kBits>
void write_k_block(const uint8_t* codes, const Multiples* groups, Factors factors, uint8_t* block) {
  put_half(factors.scale, block);
  put_half(factors.minimum, block + 2);
  uint8_t* sixes = block + 4;
  for (int j = 0; j < 4; ++j) {
    sixes[j] = groups[j].scale | groups[j + 4].scale >> 4 << 6;
    sixes[j + 4] = groups[j].minimum | groups[j + 4].minimum >> 4 << 6;
    sixes[j + 8] = (groups[j + 4].scale & 15) | (groups[j + 4].minimum & 15) << 4;
  }
  uint8_t* fifth = block + 16;
  uint8_t* nibbles = fifth + (kBits == 5 ? 32 : 0);
  for (int j = 0; j < 8; ++j, codes += 32) {
    for (int i = 0; i < 32; ++i) {
      if (kBits == 5) fifth[i] |= codes[i] >> 4 << j;
      nibbles[j / 2 * 32 + i] |= (codes[i] & 15) << j % 2 * 4;
    }
  }
}

void write_q6_k(const uint8_t* codes, const Multiples* groups, Factors factors, uint8_t* block) {
  for (int j = 0; j < 8; ++j, codes += 32) {
    for (int i = 0; i < 32; ++i) {
      block[j / 4 * 64 + j % 2 * 32 + i] |= (codes[i] & 15) << j % 4 / 2 * 4;
      block[128 + j / 4 * 32 + i] |= codes[i] >> 4 << j % 4 * 2;
    }
  }
  for (int j = 0; j < 16; ++j) block[192 + j] = groups[j].scale;
  put_half(factors.scale, block + 208);
}

// NOLINTBEGIN(readability-identifier-naming): llama.cpp's names.
constexpr WrittenType kQ4_0{2, {4, 32}, write_plain_block<4, false>};
constexpr WrittenType kQ5_0{6, {5, 32}, write_plain_block<5, false>};
constexpr WrittenType kQ5_1{
    7, {.bits = 5, .group_cols = 32, .has_minimums = true}, write_plain_block<5, true>};
constexpr WrittenType kQ8_0{8, {8, 32}, write_q8_0};
constexpr WrittenType kQ4_K{12, {4, 32, 256, 63, /*has_minimums=*/true}, write_k_block<4>, &kQ5_0};
constexpr WrittenType kQ5_K{13, {5, 32, 256, 63, /*has_minimums=*/true}, write_k_block<5>, &kQ5_1};
constexpr WrittenType kQ6_K{14, {6, 16, 256, 127}, write_q6_k, &kQ8_0};
// NOLINTEND(readability-identifier-naming)

constexpr GgufRecipe kRecipes[] = {{"q4_k_m", 15, &kQ4_K, &kQ6_K, &kQ6_K},
                                   {"q5_k_m", 17, &kQ5_K, &kQ6_K, &kQ6_K},
                                   {"q6_k", 18, &kQ6_K, &kQ6_K, &kQ6_K},
                                   {"q8_0", 7, &kQ8_0, &kQ8_0, &kQ8_0},
                                   {"q4_0", 2, &kQ4_0, &kQ4_0, &kQ6_K}};

// The first eighth, the last eighth, and every third one between.
bool is_sensitive_layer(int64_t layer, int64_t layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

}  // namespace

const BlockType& WrittenType::blocks() const { return *std::ranges::find(block_types(), id, &BlockType::id); }

void WrittenType::write_row(const GridMatrix& matrix, int64_t row, int64_t cols, uint8_t* target) const {
  const int bytes = blocks().bytes;
  for (int64_t at = row * cols; at < (row + 1) * cols; at += grid.block_cols, target += bytes)
    write(&matrix.codes[at], &matrix.groups[at / grid.group_cols], matrix.blocks[at / grid.block_cols],
          target);
}

const WrittenType* GgufRecipe::type_of(const GgufTensor& tensor, const Parameter& parameter,
                                       const ModelSpec& spec) const {
  const WrittenType* type = nullptr;
  if (parameter.kind == ParameterKind::projection) {
    const bool is_sensitive = parameter.role == Role::down || parameter.role == Role::shared_down ||
                              tensor.name.ends_with("attn_v.weight") ||
                              tensor.name.ends_with("attn_qkv.weight");
    type = is_sensitive && is_sensitive_layer(parameter.layer, std::ssize(spec.layers)) ? sensitive : usual;
  } else if (parameter.role == Role::head || parameter.role == Role::embedding ||
             parameter.role == Role::layer_embeddings) {
    type = parameter.role == Role::head || spec.tied_head ? head : usual;
  }
  while (type != nullptr && parameter.cols % type->grid.block_cols != 0) type = type->fallback;
  return type;
}

std::span<const GgufRecipe> gguf_recipes() { return kRecipes; }

}  // namespace tonic
