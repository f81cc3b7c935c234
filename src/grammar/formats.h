#pragma once

// The values of JSON Schema's `format`.

#include <optional>
#include <string_view>

namespace tonic {

// It describes the whole string, and matches no character that JSON must escape.
std::optional<std::string_view> pattern_of_format(std::string_view name);

// Whether it asks nothing itself: any string is a path, and zod names the `pattern` that it writes beside.
bool is_mere_label(std::string_view format, bool has_pattern);

}  // namespace tonic
