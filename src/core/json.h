#pragma once

// Headers that only pass JSON around include <nlohmann/json_fwd.hpp> through this one; a source file that
// looks inside a value includes <nlohmann/json.hpp> itself.

#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "core/files.h"

namespace tonic {

// Keeps keys in the order written, as Python does. Looking a key up takes linear time.
using Json = nlohmann::ordered_json;

constexpr int kMaxJsonDepth = 128;

// Parses in linear time and refuses nesting past kMaxJsonDepth. Errors start with `origin`.
Json parse_json(std::string_view text, std::string_view origin);

Json read_json(const Path& path);
void write_json(const Path& path, const Json& value);

}  // namespace tonic
