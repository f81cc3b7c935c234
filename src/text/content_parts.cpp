#include "text/content_parts.h"

#include <utility>

#include <nlohmann/json.hpp>

namespace tonic {
namespace {

// Data sets may leave the type out, or spell it "input_text" and "output_text".
bool is_text_part(const Json& part) {
  if (!part.contains("text") || !part.at("text").is_string()) return false;
  const Json type = part.value("type", Json());
  return type.is_null() || type == "text" || type == "input_text" || type == "output_text";
}

}  // namespace

std::optional<std::string> join_text_parts(const Json& parts) {
  std::string text;
  for (const char* separator = ""; const Json& part : parts) {
    if (!is_text_part(part)) return std::nullopt;
    text += std::exchange(separator, "\n");
    text += part.at("text").get_ref<const std::string&>();
  }
  return text;
}

}  // namespace tonic
