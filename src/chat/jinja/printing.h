#pragma once

#include <optional>

#include "chat/jinja/value.h"

namespace tonic::jinja {

// Python's str(), as a string value. An undefined value gives the empty string.
Value to_string(const Value& value);

// The parameters of Python's json.dumps().
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator = U", ";
  Text key_separator = U": ";
};

Text to_json(const Value& value, const JsonStyle& style);

}  // namespace tonic::jinja
