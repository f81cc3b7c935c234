#include "server/request/answer_format.h"

#include <algorithm>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace tonic {
namespace {

using Kind = AnswerFormat::Kind;

void read_response_format(Parameters format, std::vector<AnswerFormat>& found) {
  const std::string type = format.required_text("type");
  if (type == "json_object") {
    found.push_back({Kind::json, "response_format", nullptr});
  } else if (type == "json_schema") {
    Parameters wrapper = format.required_object("json_schema");
    const Json* schema = wrapper.find("schema");
    if (schema == nullptr) wrapper.refuse("schema", "is required");
    const Strictness strictness = wrapper.flag("strict") ? Strictness::strict : Strictness::loose;
    found.push_back({Kind::json, "response_format", schema, strictness});
  } else if (type != "text") {
    format.refuse("type", "must be 'text', 'json_object' or 'json_schema'");
  }
  format.refuse_the_rest();
}

// vLLM has had two spellings of the same three parameters.
void read_guides(Parameters& from, const char* json, const char* regex, const char* choice,
                 std::vector<AnswerFormat>& found) {
  if (const Json* schema = from.find(json)) found.push_back({Kind::json, from.path_of(json), schema});
  if (from.text(regex)) found.push_back({Kind::regex, from.path_of(regex), from.find(regex)});
  if (const Json* texts = from.find(choice)) {
    if (texts->empty() || !std::ranges::all_of(from.list(choice), &Json::is_string)) {
      from.refuse(choice, "must be a list of at least one string");
    }
    found.push_back({Kind::choice, from.path_of(choice), texts});
  }
}

}  // namespace

std::optional<AnswerFormat> read_answer_format(Parameters& parameters) {
  std::vector<AnswerFormat> found;
  if (auto format = parameters.object("response_format")) read_response_format(std::move(*format), found);
  read_guides(parameters, "guided_json", "guided_regex", "guided_choice", found);
  if (auto outputs = parameters.object("structured_outputs")) {
    read_guides(*outputs, "json", "regex", "choice", found);
    if (outputs->flag("json_object")) found.push_back({Kind::json, outputs->path_of("json_object"), nullptr});
    outputs->refuse_the_rest();
  }
  if (found.empty()) return std::nullopt;
  if (found.size() > 1)
    refuse_parameter(found[1].parameter, fmt::format("cannot go with '{}'", found[0].parameter));
  return found.front();
}

}  // namespace tonic
