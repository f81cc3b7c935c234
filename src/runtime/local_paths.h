#pragma once

// Keeps this machine's paths, which name its users and their other work, out of what is published.

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "core/json.h"

namespace tonic {

// Whether a model's name is a Hub id, and not a folder's path that looks like one.
bool names_hub_model(const std::string& name);

// What may be said of a path: its last name. A run's checkpoint goes by the run's, and a model in the Hub's
// cache by its id.
std::string public_name(const std::string& path);

// Gives files with a public_name() in place of each path. One that has no path keeps its bytes.
class PathRedactor {
 public:
  // A JSON file of settings, such as config.json. Tokens and templates stay as they are.
  std::string redact_settings(std::string_view text, std::string_view origin);

  // The metadata in a safetensors header. The header keeps its size, so that the tensors do not move.
  std::string redact_header(std::string_view header, std::string_view origin);

  // Prose, in which /v1/models is no path. So it loses only paths in the home folder, and those that the
  // files above had.
  std::string redact_prose(std::string text);

  // The paths met so far, with what took their places.
  const auto& replaced() const { return replaced_; }

 private:
  bool redact(Json& value, std::string_view key);
  std::string redact_words(std::string_view text, std::string_view prefix);
  const std::string& replace(const std::string& path);

  std::map<std::string, std::string, std::greater<>> replaced_;  // A path comes before its folders.
};

}  // namespace tonic
