#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace tonic {

// Typed access to an object of a configuration file, with errors that name the file and the field. A field
// that is null counts as absent, and one that is absent needs a fallback.
class ConfigReader {
 public:
  // The object must outlive the reader.
  ConfigReader(const Json& object, std::string origin);

  const std::string& origin() const { return origin_; }
  bool has(std::string_view key) const { return find(key) != nullptr; }
  std::vector<std::string> keys() const;

  // From 1 to `limit`.
  int64_t size(std::string_view key, int64_t limit, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view key, double fallback) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key) const;

  // One token id or a list of them, less any that lie outside the vocabulary.
  std::vector<int32_t> token_ids(std::string_view key, int64_t vocabulary) const;

  // A nested object. An absent one reads as empty.
  ConfigReader section(std::string_view key) const;

  // Refuses the field unless it is absent or equals `supported`, which is JSON.
  void support_only(std::string_view key, std::string_view supported) const;

 private:
  const Json* find(std::string_view key) const;
  [[noreturn]] void reject(std::string_view key, std::string_view expected) const;

  const Json* object_;
  std::string origin_;
  std::string prefix_;  // "rope_parameters."
};

}  // namespace tonic
