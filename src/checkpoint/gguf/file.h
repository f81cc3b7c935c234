#pragma once

// The GGUF container: a header of typed keys, a list of tensors, then the tensors' bytes. It is
// little-endian.

#include <string>

#include "checkpoint/safetensors.h"
#include "core/json.h"

namespace tonic {

enum class GgufValue : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

constexpr std::string_view kGgufMagic = "GGUF";
constexpr int64_t kGgufAlignment = 32;

// The ids of the tensor types that are plain floats.
constexpr std::pair<uint32_t, StoredType> kGgufFloats[] = {
    {0, StoredType::f32}, {1, StoredType::f16}, {30, StoredType::bf16}};

// Reads the keys into the object `metadata`, and gives the tensors, with their slowest axis first. Errors
// start with `origin`, and name the key or tensor.
TensorFiles::Tensors parse_gguf(std::string_view bytes, const std::string& origin, Json& metadata);

// Maps a file, or all the parts of one that is split, given the first.
TensorFiles open_gguf(const Path& path, Json& metadata);

}  // namespace tonic
