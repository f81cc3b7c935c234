#include "server/completion.h"

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "ops/records.h"
#include "server/api_error.h"
#include "server/parameters.h"

namespace tonic {
namespace {

constexpr int64_t kMaxChoicesPerPrompt = 128;
constexpr int64_t kMaxChoices = 2048;
constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 256;
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxAlternatives = SamplingControls::kMaxTopTokens;

// Several parameters take one item or a list of them.
std::span<const Json> one_or_many(const Json& value) {
  return value.is_array() ? std::span(value.get_ref<const Json::array_t&>()) : std::span(&value, 1);
}

void check_model_name(Parameters& parameters, const ServedModel& model) {
  const Json* name = parameters.find("model");
  if (name == nullptr || *name == model.name) return;
  if (!name->is_string()) refuse_parameter("model", "must be a string");
  throw ApiError(404, fmt::format("there is no model {}: this server has '{}'", name->dump(), model.name),
                 "model", "model_not_found");
}

Sampling read_sampling(Parameters& parameters) {
  constexpr double kMaxTemperature = 100;
  const Json* seed = parameters.find("seed");
  if (seed != nullptr && !seed->is_number_integer()) refuse_parameter("seed", "must be a 64-bit integer");
  const int64_t top_k = parameters.integer("top_k", -1, kMaxCount).value_or(0);
  return {.seed = seed != nullptr ? seed->get<uint64_t>() : fresh_seed(),
          .temperature = static_cast<float>(parameters.number("temperature", 0, kMaxTemperature).value_or(1)),
          .top_p = static_cast<float>(parameters.number("top_p", 0, 1).value_or(1)),
          .top_k = static_cast<int32_t>(std::max<int64_t>(top_k, 0))};
}

std::vector<std::string> read_stops(Parameters& parameters) {
  const Json* value = parameters.find("stop");
  if (value == nullptr) return {};
  std::vector<std::string> stops;
  for (const Json& stop : one_or_many(*value)) {
    if (!stop.is_string()) refuse_parameter("stop", "must be a string or a list of strings");
    const auto& text = stop.get_ref<const std::string&>();
    if (stops.size() == kMaxStops || text.size() > kMaxStopBytes) {
      refuse_parameter("stop",
                       fmt::format("takes up to {} strings of up to {} bytes", kMaxStops, kMaxStopBytes));
    }
    if (!text.empty()) stops.push_back(text);
  }
  return stops;
}

bool read_stream_usage(Parameters& parameters) {
  const Json* value = parameters.find("stream_options");
  if (value == nullptr) return false;
  if (!value->is_object()) refuse_parameter("stream_options", "must be an object");
  return Parameters(*value).flag("include_usage");
}

Prompt read_prompt(const Json& value, bool echo, const Tokenizer& tokenizer, const Limits& limits) {
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    return {tokenizer.encode(text), echo ? text : ""};
  }
  if (!value.is_array()) {
    refuse_parameter("prompt", "must be a string, a list of token ids, or a list of either");
  }
  Prompt prompt;
  for (const Json& id : value) {
    if (!is_integer_within(id, 0, limits.vocabulary - 1)) {
      refuse_parameter("prompt", fmt::format("holds {}, but the model's token ids are 0 to {}",
                                             id.is_number() ? id.dump() : "a value that is no number",
                                             limits.vocabulary - 1));
    }
    prompt.ids.push_back(id.get<int32_t>());
  }
  if (echo) prompt.echo = tokenizer.decode(prompt.ids);
  return prompt;
}

void read_text_request(Parameters& parameters, const ServedModel& model, const Limits& limits,
                       Completion& completion) {
  constexpr int64_t kDefaultMaxTokens = 16;
  const bool echo = parameters.flag("echo");
  const std::optional<int64_t> alternatives = parameters.integer("logprobs", 0, kMaxAlternatives);
  completion.logprobs = alternatives.has_value();
  completion.settings.alternatives = static_cast<int32_t>(alternatives.value_or(0));
  completion.settings.score_prompt = echo && completion.logprobs;
  completion.settings.max_tokens =
      parameters.integer("max_tokens", echo ? 0 : 1, kMaxCount).value_or(kDefaultMaxTokens);

  const Json* value = parameters.find("prompt");
  parameters.refuse_the_rest();
  if (value == nullptr) refuse_parameter("prompt", "is required");
  const bool one_list_of_ids = value->is_array() && (value->empty() || value->front().is_number());
  const std::span<const Json> prompts = one_list_of_ids ? std::span(value, 1) : one_or_many(*value);
  if (std::ssize(prompts) * completion.choices_per_prompt > kMaxChoices) {
    refuse_parameter("prompt", fmt::format("and 'n' ask for more than {} choices", kMaxChoices));
  }
  for (const Json& prompt : prompts) {
    completion.prompts.push_back(read_prompt(prompt, echo, model.tokenizer, limits));
  }
}

// Templates expect a string, so text parts are joined, by a new line as in vLLM.
std::string read_content(const Json& content, size_t message) {
  if (content.is_string()) return content;
  const std::string name = fmt::format("messages[{}].content", message);
  if (!content.is_array()) refuse_parameter(name, "must be a string or a list of text parts");
  std::string text;
  for (const char* separator = ""; const Json& part : content) {
    const bool is_text = part.contains("type") && part.at("type") == "text";
    if (!is_text || !part.contains("text") || !part.at("text").is_string()) {
      refuse_parameter(name, R"(may hold only parts like {"type": "text", "text": "..."})");
    }
    text += std::exchange(separator, "\n");
    text += part.at("text").get_ref<const std::string&>();
  }
  return text;
}

Json read_messages(const Json* value) {
  static constexpr std::array kRoles = {"system", "developer", "user", "assistant", "tool"};
  if (value == nullptr || !value->is_array() || value->empty()) {
    refuse_parameter("messages", "must be a list of at least one message");
  }
  Json messages = *value;
  for (size_t index = 0; index < messages.size(); ++index) {
    Json& message = messages[index];
    const auto is_its_role = [&](const char* role) { return message.at("role") == role; };
    if (!message.contains("role") || !std::ranges::any_of(kRoles, is_its_role)) {
      refuse_parameter(fmt::format("messages[{}].role", index),
                       "must be system, developer, user, assistant or tool");
    }
    const bool may_be_silent = is_its_role("assistant");
    Json& content = message["content"];
    content = may_be_silent && content.is_null() ? "" : read_content(content, index);
  }
  return messages;
}

void read_chat_request(Parameters& parameters, const ServedModel& model, Completion& completion) {
  completion.logprobs = parameters.flag("logprobs");
  completion.settings.alternatives =
      static_cast<int32_t>(parameters.integer("top_logprobs", 0, kMaxAlternatives).value_or(0));
  if (completion.settings.alternatives > 0 && !completion.logprobs) {
    refuse_parameter("top_logprobs", "needs 'logprobs' to be true");
  }
  const int64_t max_tokens = parameters.integer("max_tokens", 1, kMaxCount).value_or(kMaxCount);
  completion.settings.max_tokens =
      parameters.integer("max_completion_tokens", 1, kMaxCount).value_or(max_tokens);

  const Json* messages = parameters.find("messages");
  parameters.refuse_the_rest();
  require(model.chat_template.has_value(), "the model '{}' has no chat template: use /v1/completions",
          model.name);
  ChatPrompt prompt =
      model.chat_template->apply(read_messages(messages), {.allow_special = model.allow_special_tokens});
  completion.prompts.push_back({std::move(prompt.ids)});
}

}  // namespace

// A prompt's first choice takes the seed itself, so it is the same alone, in a batch and for any n.
Request Completion::request_for(int64_t choice) const {
  Request request = settings;
  request.prompt = prompt_of(choice).ids;
  const int64_t repeat = choice % choices_per_prompt;
  if (repeat > 0) request.sampling.seed = Random(settings.sampling.seed).bits(repeat);
  return request;
}

Completion parse_completion(Endpoint endpoint, std::string_view body, const ServedModel& model,
                            const Limits& limits) {
  const Json object = parse_json(body, "the request's body");
  Parameters parameters(object);
  check_model_name(parameters, model);

  Completion completion{.endpoint = endpoint};
  completion.choices_per_prompt = parameters.integer("n", 1, kMaxChoicesPerPrompt).value_or(1);
  completion.settings.sampling = read_sampling(parameters);
  if (!parameters.flag("ignore_eos")) completion.settings.stop_tokens = model.eos_ids;
  completion.stops = read_stops(parameters);
  completion.stream = parameters.flag("stream");
  completion.stream_usage = read_stream_usage(parameters);
  completion.return_token_ids = parameters.flag("return_token_ids");
  completion.tokens_as_ids = parameters.flag("return_tokens_as_token_ids");
  if (endpoint == Endpoint::chat) {
    read_chat_request(parameters, model, completion);
  } else {
    read_text_request(parameters, model, limits, completion);
  }

  for (int64_t choice = 0; choice < completion.choices(); choice += completion.choices_per_prompt) {
    const Request request = completion.request_for(choice);
    try {
      check(request, limits);
    } catch (const Error& error) {
      throw ApiError(400, error.what(), endpoint == Endpoint::chat ? "messages" : "prompt",
                     std::ssize(request.prompt) >= limits.context ? "context_length_exceeded" : "");
    }
  }
  return completion;
}

}  // namespace tonic
