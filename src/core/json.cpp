#include "core/json.h"

#include <string>
#include <unordered_map>
#include <vector>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/interruption.h"

namespace tonic {
namespace {

// Builds the value from the parser's events. The library's own builder searches an ordered object for each
// new key, which is quadratic, and has no limit on depth.
class JsonBuilder final : public Json::json_sax_t {
 public:
  explicit JsonBuilder(std::string_view origin) : origin_(origin) {}

  Json take() { return std::move(root_); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool start_array(size_t /*size*/) override { return open(); }
  bool start_object(size_t /*size*/) override { return open(); }

  bool key(std::string& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() override { return close(std::move(open_.back().values)); }

  // A repeated key keeps its first place and its last value, as in Python.
  bool end_object() override {
    auto& [keys, values] = open_.back();
    Json::object_t members;
    members.reserve(keys.size());
    std::unordered_map<std::string_view, Json*> seen;
    for (size_t i = 0; i < keys.size(); ++i) {
      Json*& member = seen[keys[i]];
      if (member == nullptr) member = &members.emplace_back(keys[i], nullptr).second;
      *member = std::move(values[i]);
    }
    return close(std::move(members));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);  // "[json.exception.parse_error.101] "
    fail("{} is not valid JSON: {}", origin_, cause.substr(0, cause.find("; last read")));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    interruption_point();
    (open_.empty() ? root_ : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  bool open() {
    require(open_.size() < kMaxJsonDepth, "{} nests deeper than {} levels", origin_, kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }

  bool close(Json container) {
    open_.pop_back();
    return add(std::move(container));
  }

  std::string_view origin_;
  std::vector<Container> open_;
  Json root_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  JsonBuilder builder(origin);
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json read_json(const Path& path) {
  const MappedFile file(path);
  require(!file.bytes().empty(), "{} is empty", path.string());
  return parse_json(file.bytes(), path.string());
}

void write_json(const Path& path, const Json& value) { write_file(path, value.dump(2) + "\n"); }

}  // namespace tonic
