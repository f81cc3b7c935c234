#include "runtime/local_paths.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "hub/hub.h"
#include "train/run/folder.h"

namespace tonic {
namespace {

Path without_last_slash(const Path& path) {
  const Path normal = path.lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

Path home_folder() {
  const char* home = std::getenv("HOME");
  return without_last_slash(home != nullptr && *home != '\0' ? home : "/home");
}

bool ends_with_any(std::string_view key, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return key.ends_with(ending); });
}

// These change what the model reads or writes, and may well begin with a slash.
bool holds_model_text(std::string_view key) {
  return ends_with_any(key, {"_token", "_tokens", "added_tokens_decoder", "_template", "stop_strings"});
}

// A word such as /think is none.
bool is_absolute_path(std::string_view text) {
  return (text.starts_with('/') || text.starts_with("~/")) && text.find('/', 1) != std::string_view::npos &&
         text.find_first_not_of("~/.") != std::string_view::npos;
}

// Only its key tells a relative path from other text.
bool is_path(const std::string& value, std::string_view key) {
  const bool is_remote = value.find("://") != std::string::npos && !value.starts_with("file:");
  if (is_remote || value.find_first_of("/\\") == std::string::npos ||
      value.find_first_not_of("~/.") == std::string::npos)
    return false;
  if (ends_with_any(key, {"name_or_path", "model"})) return !names_hub_model(value);
  return ends_with_any(key, {"path", "file", "dir", "folder"}) || is_absolute_path(value);
}

}  // namespace

bool names_hub_model(const std::string& name) {
  std::error_code unreadable;
  return is_model_id(name) && !exists(Path(name), unreadable);
}

std::string public_name(const std::string& path) {
  std::string slashed = path;
  std::ranges::replace(slashed, '\\', '/');
  const Path normal = without_last_slash(slashed);
  if (normal == home_folder()) return "~";

  // The cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
  constexpr std::string_view kCached = "models--";
  const Path parent = normal.parent_path();
  if (std::string repo = parent.parent_path().filename();
      parent.filename() == "snapshots" && repo.starts_with(kCached)) {
    const size_t dashes = repo.erase(0, kCached.size()).find("--");
    return dashes == std::string::npos ? repo : repo.replace(dashes, 2, "/");
  }
  std::error_code unreadable;
  const bool is_checkpoint = !parent.empty() && exists(parent / RunFolder::kRunFile, unreadable);
  return (is_checkpoint ? parent : normal).filename();
}

std::string PathRedactor::redact_settings(std::string_view text, std::string_view origin) {
  Json settings = parse_json(text, origin);
  return redact(settings, "") ? settings.dump(2) + "\n" : std::string(text);
}

std::string PathRedactor::redact_header(std::string_view header, std::string_view origin) {
  Json entries = parse_json(header, origin);
  if (!entries.contains("__metadata__") || !redact(entries["__metadata__"], "")) return std::string(header);
  std::string redacted = entries.dump();
  require(redacted.size() <= header.size(), "{} has a path in its metadata that cannot be taken out", origin);
  redacted.resize(header.size(), ' ');
  return redacted;
}

std::string PathRedactor::redact_prose(std::string text) {
  for (const auto& [path, name] : replaced_) {
    if (name == "~") continue;  // What lies below the home folder would then stay.
    for (size_t at = 0; (at = text.find(path, at)) != std::string::npos; ++at) {
      const bool is_a_tail = at > 0 && std::isalnum(static_cast<unsigned char>(text[at - 1])) != 0;
      if (!is_a_tail) text.replace(at, path.size(), name);
    }
  }
  return redact_words(text, home_folder().string() + "/");
}

// Returns whether it changed anything. The items of a list have the list's key.
bool PathRedactor::redact(Json& value, std::string_view key) {
  if (holds_model_text(key)) return false;
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    std::string redacted = is_path(text, key) ? replace(text) : redact_words(text, "");
    if (redacted == text) return false;
    value = std::move(redacted);
    return true;
  }
  if (!value.is_structured()) return false;
  bool changed = false;
  for (const auto& item : value.items())
    changed |= redact(item.value(), value.is_object() ? std::string_view(item.key()) : key);
  return changed;
}

// Replaces the words that are paths and begin with `prefix`, such as those of a recorded command line.
std::string PathRedactor::redact_words(std::string_view text, std::string_view prefix) {
  constexpr std::string_view kBreaks = " \t\r\n\"'`=,;()[]<>|";
  std::string redacted;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, std::max<size_t>(text.find_first_of(kBreaks), 1));
    const bool is_local = word.starts_with(prefix) && is_absolute_path(word);
    redacted += is_local ? std::string_view(replace(std::string(word))) : word;
    text.remove_prefix(word.size());
  }
  return redacted;
}

const std::string& PathRedactor::replace(const std::string& path) {
  return replaced_.try_emplace(path, public_name(path)).first->second;
}

}  // namespace tonic
