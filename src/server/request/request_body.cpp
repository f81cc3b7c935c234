#include "server/request/request_body.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

constexpr int64_t kMaxBodyValues = 1 << 19;
constexpr int64_t kMaxListedTokens = 1 << 22;

// Members whose string may be parsed as JSON in its turn.
constexpr auto kEmbeddingKeys = std::to_array<std::string_view>({"arguments", "guided_json", "json"});

// Keys count as values. The text need not be valid.
struct ValueCount {
  void add(std::string_view text) {
    bool in_word = false;
    for (size_t at = 0; at < text.size(); ++at) {
      const char byte = text[at];
      const bool is_word = byte > ' ' && byte != ',' && byte != ':' && byte != '"' && byte != '[' &&
                           byte != ']' && byte != '{' && byte != '}';
      words += is_word && !in_word;
      in_word = is_word;
      others += byte == '[' || byte == '{' || byte == '"';
      if (byte != '"') continue;
      for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\';
    }
  }

  void add_embedded(const Json& value) {
    if (value.is_array()) {
      for (const Json& item : value) add_embedded(item);
    } else if (value.is_object()) {
      for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
        const bool is_text = member.is_string() && std::ranges::count(kEmbeddingKeys, key) > 0;
        is_text ? add(member.get_ref<const std::string&>()) : add_embedded(member);
      }
    }
  }

  void check(bool may_list_tokens) const {
    require(others + (may_list_tokens ? 0 : words) <= kMaxBodyValues,
            "the request's body holds more than {} JSON values", kMaxBodyValues);
    require(words <= kMaxListedTokens, "the request's body holds more than {} numbers", kMaxListedTokens);
  }

  int64_t words = 0;  // Numbers, true, false and null.
  int64_t others = 0;
};

void empty_out(Json& value) {
  if (!value.is_structured()) return;
  for (Json& item : value) empty_out(item);
  value.clear();
}

}  // namespace

RequestBody::RequestBody(std::string_view text, bool may_list_tokens) {
  ValueCount count;
  count.add(text);
  count.check(may_list_tokens);
  json_.reset(new Json(parse_json(text, "the request's body")));
  count.add_embedded(*json_);
  count.check(may_list_tokens);
}

// The library's destructor allocates a list of a container's items, and ends the process if it cannot.
void RequestBody::Dismantler::operator()(Json* value) const {
  empty_out(*value);
  delete value;
}

}  // namespace tonic
