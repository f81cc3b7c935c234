#include "checkpoint/config_reader.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

std::string abridged(const Json& value) {
  constexpr size_t kMaxLength = 120;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

}  // namespace

ConfigReader::ConfigReader(const Json& object, std::string origin)
    : object_(&object), origin_(std::move(origin)) {
  require(object.is_object(), "{} must hold a JSON object", origin_);
}

std::vector<std::string> ConfigReader::keys() const {
  std::vector<std::string> keys;
  for (const auto& member : object_->items()) keys.push_back(member.key());
  return keys;
}

int64_t ConfigReader::size(std::string_view key, int64_t limit, std::optional<int64_t> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  const int64_t size = value != nullptr && value->is_number_integer() ? value->get<int64_t>() : 0;
  if (size < 1 || size > limit) reject(key, fmt::format("a whole number from 1 to {}", limit));
  return size;
}

double ConfigReader::number(std::string_view key, double fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_number()) reject(key, "a number");
  return value->get<double>();
}

bool ConfigReader::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) reject(key, "true or false");
  return value->get<bool>();
}

std::string ConfigReader::text(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_string()) reject(key, "a string");
  return value->get<std::string>();
}

std::vector<int32_t> ConfigReader::token_ids(std::string_view key, int64_t vocabulary) const {
  std::vector<int32_t> ids;
  const Json* value = find(key);
  if (value == nullptr) return ids;
  for (const Json& id : *value) {  // A number iterates as a list of itself.
    if (!id.is_number_integer()) reject(key, "a token id or a list of them");
    if (id >= 0 && id < vocabulary) ids.push_back(id.get<int32_t>());
  }
  return ids;
}

ConfigReader ConfigReader::section(std::string_view key) const {
  static const Json kEmpty = Json::object();
  const Json* value = find(key);
  if (value != nullptr && !value->is_object()) reject(key, "an object");
  ConfigReader nested(value != nullptr ? *value : kEmpty, origin_);
  nested.prefix_ = fmt::format("{}{}.", prefix_, key);
  return nested;
}

void ConfigReader::support_only(std::string_view key, std::string_view supported) const {
  const Json* value = find(key);
  if (value == nullptr || *value == parse_json(supported, key)) return;
  fail("{}: {}{} is {}, but only {} is supported", origin_, prefix_, key, abridged(*value), supported);
}

const Json* ConfigReader::find(std::string_view key) const {
  const auto found = object_->find(std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

void ConfigReader::reject(std::string_view key, std::string_view expected) const {
  const Json* value = find(key);
  fail("{}: {}{} must be {}, but is {}", origin_, prefix_, key, expected,
       value != nullptr ? abridged(*value) : "missing");
}

}  // namespace tonic
