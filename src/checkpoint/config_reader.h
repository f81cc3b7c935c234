#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace tonic {

// Typed access to an object of a configuration file, with errors that name the file and the field. A field
// that is null or absent takes its fallback, and is an error if it has none.
//
// Each field that is read is noted with the value that took effect. The notes are the same configuration with
// every default spelled out and nothing else in it, so no family needs code to write one.
class ConfigReader {
 public:
  // The object must outlive the reader.
  ConfigReader(const Json& object, std::string origin);
  ConfigReader(ConfigReader&&) noexcept;
  ~ConfigReader();

  const std::string& origin() const { return origin_; }
  std::vector<std::string> keys() const;
  bool has(std::string_view key) const { return find(key) != nullptr; }
  bool is_absent(std::string_view key) const;  // Not even null.
  bool is_null(std::string_view key) const { return !has(key) && !is_absent(key); }

  // From now on `key`, where it is absent, is read from `other`.
  void alias(const std::string& key, const std::string& other) { aliases_[key] = other; }

  // From 1 to `limit`.
  int64_t size(std::string_view key, int64_t limit, std::optional<int64_t> fallback = {});
  int64_t integer(std::string_view key, int64_t fallback);
  double number(std::string_view key, std::optional<double> fallback = {});
  bool flag(std::string_view key, bool fallback);
  std::string text(std::string_view key, std::optional<std::string_view> fallback = {});

  // Lists, of which one number counts as one and null as empty.
  std::vector<int64_t> integers(std::string_view key);
  std::vector<double> numbers(std::string_view key);
  std::vector<std::string> texts(std::string_view key);

  // A nested object, with notes of its own. An absent one reads as empty.
  ConfigReader section(std::string_view key);

  // Refuses the field unless it is null, absent or one of `supported`, which is JSON with commas between.
  void support_only(std::string_view key, std::string_view supported);

  // Notes the field as it is, if it is there.
  void keep(std::string_view key);

  // Whether anything above has asked for the field.
  bool was_read(std::string_view key) const { return read_.contains(key); }

  Json& notes() { return *notes_; }

  [[noreturn]] void reject(std::string_view key, std::string_view expected) const;

 private:
  const Json* find(std::string_view key) const;
  const Json* read(std::string_view key);

  template <class T>
  T noted(std::string_view key, T value);

  template <class T>
  std::vector<T> list(std::string_view key, bool (*is_item)(const Json&), std::string_view expected);

  const Json* object_;
  std::string origin_;
  std::string prefix_;  // "rope_parameters."
  std::map<std::string, std::string, std::less<>> aliases_;
  std::set<std::string, std::less<>> read_;
  std::unique_ptr<Json> notes_;
};

}  // namespace tonic
