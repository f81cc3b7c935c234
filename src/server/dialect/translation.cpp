#include "server/dialect/translation.h"

#include <algorithm>
#include <array>
#include <ranges>

#include <boost/algorithm/string/replace.hpp>

#include "core/interruption.h"
#include "server/dialect/api_error.h"
#include "server/dialect/tokenization.h"

namespace tonic {
namespace {

constexpr auto kCommonParameters = std::to_array<const char*>(
    {"model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty",
     "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens", "ignore_eos", "cache_salt"});

constexpr auto kTextParts =
    std::to_array<std::string_view>({"text", "input_text", "output_text", "reasoning_text", "summary_text"});

}  // namespace

std::vector<Parameters> objects_in(Parameters& owner, std::string_view list) {
  std::vector<Parameters> objects;
  for (const Json& object : owner.list(list)) {
    interruption_point();
    objects.emplace_back(object, fmt::format("{}[{}]", owner.path_of(list), objects.size()));
  }
  return objects;
}

std::string text_of_part(Parameters& part) {
  const std::string type = part.required_text("type");
  if (type == "refusal") return part.required_text("refusal");
  if (std::ranges::count(kTextParts, type) == 0)
    part.refuse("type", fmt::format("is '{:.64}', but the model takes only text", type));
  return part.required_text("text");
}

std::string text_in(Parameters& owner, std::string_view member) {
  const Json* value = owner.find(member);
  if (value != nullptr && value->is_string()) return *value;
  if (value != nullptr && !value->is_array()) owner.refuse(member, "must be a string or a list");
  std::string text;
  for (const char* separator = ""; Parameters & part : objects_in(owner, member))
    text.append(std::exchange(separator, "\n")).append(text_of_part(part));
  return text;
}

void pass_over(Parameters& owner, std::initializer_list<std::string_view> members) {
  for (const std::string_view member : members) owner.find(member);
}

Translation::Translation(Parameters& request) {
  for (const char* name : kCommonParameters) copy(name, request, name);
  if (request.object("chat_template_kwargs")) copy("chat_template_kwargs", request, "chat_template_kwargs");
}

void Translation::set(const char* name, Json value, std::string origin) {
  chat_[name] = std::move(value);
  origins_.emplace_back(name, std::move(origin));
}

void Translation::copy(const char* name, Parameters& owner, std::string_view member) {
  if (const Json* value = owner.find(member)) set(name, *value, owner.path_of(member));
}

void Translation::set_template_variable(const char* name, Json value) {
  chat_["chat_template_kwargs"].emplace(name, std::move(value));
}

void Translation::set_schema(Parameters& format, bool strict) {
  const Json* schema = format.find("schema");
  if (schema == nullptr) format.refuse("schema", "is required");
  set("response_format",
      {{"type", "json_schema"}, {"json_schema", {{"schema", *schema}, {"strict", strict}}}},
      format.path_of("schema"));
}

// The model sees the members in this order, which is the usual one in Chat Completions.
void Translation::add_tool(const std::string& name, Parameters& tool, std::string_view schema_member) {
  interruption_point();
  Json& tools = chat_["tools"];
  Json function = {{"name", name}};
  const auto carry = [&](const char* to, std::string_view from) {
    if (const Json* value = tool.find(from)) function.emplace(to, Json(*value));
    origins_.emplace_back(fmt::format("tools[{}].function.{}", tools.size(), to), tool.path_of(from));
  };
  carry("name", "name");
  carry("description", "description");
  carry("parameters", schema_member);
  carry("strict", "strict");
  tools.push_back({{"type", "function"}, {"function", std::move(function)}});
}

void Translation::force_call(const std::string& name) {
  chat_["tool_choice"] = {{"type", "function"}, {"function", {{"name", name}}}};
}

Completion Translation::completion(const ServedModel& model, const Limits& limits) const try {
  return read_completion(Endpoint::chat, chat_, model, limits);
} catch (const Error&) {
  rethrow_in_own_words();
}

int64_t Translation::count_tokens(const ServedModel& model) const try {
  Parameters parameters(chat_);
  return std::ssize(read_tokens(parameters, model));
} catch (const Error&) {
  rethrow_in_own_words();
}

void Translation::rethrow_in_own_words() const {
  const ApiError error = as_refusal(std::current_exception());
  for (const auto& [path, origin] : std::views::reverse(origins_)) {
    if (!error.param.starts_with(path)) continue;
    throw ApiError(error.status,
                   boost::replace_first_copy(std::string(error.what()), "'" + path, "'" + origin),
                   origin + error.param.substr(path.size()), error.code);
  }
  throw;
}

}  // namespace tonic
