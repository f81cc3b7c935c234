#pragma once

// Environment variables. One that is empty counts as unset.

#include <cstdlib>
#include <string>

#include "core/files.h"

namespace tonic {

inline std::string text_variable(const char* name, const std::string& if_unset = {}) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : if_unset;
}

inline Path path_variable(const char* name, const Path& if_unset) {
  const std::string path = text_variable(name, if_unset);
  return path.starts_with("~/") ? text_variable("HOME") + path.substr(1) : path;
}

inline Path user_cache_folder() { return path_variable("XDG_CACHE_HOME", "~/.cache"); }

}  // namespace tonic
