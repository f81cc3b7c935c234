#include "checkpoint/config_reader.h"

#include <algorithm>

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
    : object_(&object), origin_(std::move(origin)), notes_(std::make_unique<Json>(Json::object())) {
  require(object.is_object(), "{} must hold a JSON object", origin_);
}

ConfigReader::ConfigReader(ConfigReader&&) noexcept = default;
ConfigReader::~ConfigReader() = default;

std::vector<std::string> ConfigReader::keys() const {
  std::vector<std::string> keys;
  for (const auto& member : object_->items()) keys.push_back(member.key());
  return keys;
}

bool ConfigReader::is_absent(std::string_view key) const { return !object_->contains(std::string(key)); }

template <class T>
T ConfigReader::noted(std::string_view key, T value) {
  (*notes_)[std::string(key)] = value;
  return value;
}

int64_t ConfigReader::size(std::string_view key, int64_t limit, std::optional<int64_t> fallback) {
  const Json* value = read(key);
  if (value == nullptr && fallback) return noted(key, *fallback);
  const int64_t size = value != nullptr && value->is_number_integer() ? value->get<int64_t>() : 0;
  if (size < 1 || size > limit) reject(key, fmt::format("a whole number from 1 to {}", limit));
  return noted(key, size);
}

int64_t ConfigReader::integer(std::string_view key, int64_t fallback) {
  const Json* value = read(key);
  if (value != nullptr && !value->is_number_integer()) reject(key, "a whole number");
  return noted(key, value != nullptr ? value->get<int64_t>() : fallback);
}

double ConfigReader::number(std::string_view key, std::optional<double> fallback) {
  const Json* value = read(key);
  if (value != nullptr ? !value->is_number() : !fallback) reject(key, "a number");
  return noted(key, value != nullptr ? value->get<double>() : *fallback);
}

bool ConfigReader::flag(std::string_view key, bool fallback) {
  const Json* value = read(key);
  if (value != nullptr && !value->is_boolean()) reject(key, "true or false");
  return noted(key, value != nullptr ? value->get<bool>() : fallback);
}

std::string ConfigReader::text(std::string_view key, std::optional<std::string_view> fallback) {
  const Json* value = read(key);
  if (value != nullptr ? !value->is_string() : !fallback) reject(key, "a string");
  return noted(key, value != nullptr ? value->get<std::string>() : std::string(*fallback));
}

std::vector<int64_t> ConfigReader::integers(std::string_view key) {
  const Json* list = read(key);
  if (list == nullptr) return {};
  std::vector<int64_t> values;
  for (const Json& value : *list) {  // A number iterates as a list of itself.
    if (list->is_object() || !value.is_number_integer()) reject(key, "a list of whole numbers");
    values.push_back(value.get<int64_t>());
  }
  return noted(key, values);
}

template <class T>
std::vector<T> ConfigReader::list(std::string_view key, bool (*is_item)(const Json&),
                                  std::string_view expected) {
  const Json* items = read(key);
  if (items == nullptr) return {};
  if (!items->is_array() || !std::all_of(items->begin(), items->end(), is_item)) reject(key, expected);
  return noted(key, items->get<std::vector<T>>());
}

std::vector<double> ConfigReader::numbers(std::string_view key) {
  return list<double>(
      key, [](const Json& item) { return item.is_number(); }, "a list of numbers");
}

std::vector<std::string> ConfigReader::texts(std::string_view key) {
  return list<std::string>(
      key, [](const Json& item) { return item.is_string(); }, "a list of strings");
}

void ConfigReader::keep(std::string_view key) {
  if (const Json* value = read(key)) noted(key, *value);
}

ConfigReader ConfigReader::section(std::string_view key) {
  static const Json kEmpty = Json::object();
  const Json* value = read(key);
  if (value != nullptr && !value->is_object()) reject(key, "an object");
  ConfigReader nested(value != nullptr ? *value : kEmpty, origin_);
  nested.prefix_ = fmt::format("{}{}.", prefix_, key);
  return nested;
}

void ConfigReader::support_only(std::string_view key, std::string_view supported) {
  const Json* value = read(key);
  if (value == nullptr) return;
  const Json choices = parse_json(fmt::format("[{}]", supported), key);
  require(std::find(choices.begin(), choices.end(), *value) != choices.end(),
          "{}: {}{} is {}, but Tonic supports only {}", origin_, prefix_, key, abridged(*value), supported);
}

const Json* ConfigReader::find(std::string_view key) const {
  auto found = object_->find(std::string(key));
  if (const auto alias = aliases_.find(key); found == object_->end() && alias != aliases_.end()) {
    found = object_->find(alias->second);
  }
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json* ConfigReader::read(std::string_view key) {
  read_.emplace(key);
  if (const auto alias = aliases_.find(key); alias != aliases_.end()) read_.insert(alias->second);
  return find(key);
}

void ConfigReader::reject(std::string_view key, std::string_view expected) const {
  const Json* value = find(key);
  fail("{}: {}{} must be {}, but is {}", origin_, prefix_, key, expected,
       value != nullptr ? abridged(*value) : "missing");
}

}  // namespace tonic
