#pragma once

// The Responses and Messages APIs have no reader of their own below this: each request is put into the words
// of Chat Completions and read as that, so one conversation is the same tokens through all three.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "chat/parameters.h"
#include "server/dialect/transcript.h"
#include "server/request/completion.h"

namespace tonic {

std::vector<Parameters> objects_in(Parameters& owner, std::string_view list);

// The text of a content part. An image or the like is refused.
std::string text_of_part(Parameters& part);

// Of a member that is a string or a list of parts, which are joined by new lines. Empty if it is absent.
std::string text_in(Parameters& owner, std::string_view member);

// Notes that the members have been read.
void pass_over(Parameters& owner, std::initializer_list<std::string_view> members);

class Translation {
 public:
  // Takes the parameters that every API spells alike, and Tonic's extensions.
  explicit Translation(Parameters& request);

  // `origin` is the client's name for what the value came from, by which errors will call it.
  void set(const char* name, Json value, std::string origin);
  void copy(const char* name, Parameters& owner, std::string_view member);

  void set_template_variable(const char* name, Json value);
  void set_schema(Parameters& format, bool strict);
  void add_tool(const std::string& name, Parameters& tool, std::string_view schema_member);
  void force_call(const std::string& name);

  // Both throw as parse_completion() does.
  Completion completion(const ServedModel& model, const Limits& limits) const;
  int64_t count_tokens(const ServedModel& model) const;

 private:
  [[noreturn]] void rethrow_in_own_words() const;

  Json chat_ = Json::object();
  std::vector<std::pair<std::string, std::string>> origins_;  // Of paths in `chat_`. The last match holds.
};

}  // namespace tonic
