#include "server/request/completion.h"

#include <algorithm>
#include <span>

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "ops/records.h"
#include "server/dialect/api_error.h"
#include "server/request/conversation.h"
#include "server/request/reply_grammar.h"
#include "server/request/request_body.h"
#include "server/request/settings.h"

namespace tonic {
namespace {

constexpr int64_t kMaxChoicesPerPrompt = 128;
constexpr int64_t kMaxChoices = 2048;
constexpr int64_t kMaxPromptTokens = 1 << 24;  // Over all choices.
constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 256;
constexpr int64_t kMaxAlternatives = SamplingControls::kMaxTopTokens;

// Several parameters take one item or a list of them.
std::span<const Json> one_or_many(const Json& value) {
  return value.is_array() ? std::span(value.get_ref<const Json::array_t&>()) : std::span(&value, 1);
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

int64_t read_max_tokens(Parameters& parameters, int64_t lowest, int64_t if_absent) {
  const int64_t by_old_name = parameters.integer("max_tokens", lowest, kMaxCount).value_or(if_absent);
  return parameters.integer("max_completion_tokens", lowest, kMaxCount).value_or(by_old_name);
}

void read_reply_options(Parameters& parameters, Completion& completion) {
  completion.choices_per_prompt = parameters.integer("n", 1, kMaxChoicesPerPrompt).value_or(1);
  if (const Json* best_of = parameters.find("best_of");
      best_of && *best_of != completion.choices_per_prompt) {
    refuse_parameter("best_of", "is not supported, except as equal to 'n'");
  }
  completion.stops = read_stops(parameters);
  completion.keep_stop = parameters.flag("include_stop_str_in_output");
  completion.skip_special = parameters.flag("skip_special_tokens", true);
  completion.return_token_ids = parameters.flag("return_token_ids");
  completion.tokens_as_ids = parameters.flag("return_tokens_as_token_ids");

  completion.stream = parameters.flag("stream");
  if (auto options = parameters.object("stream_options")) {
    completion.stream_usage = options->flag("include_usage");
    completion.running_usage = completion.stream_usage && options->flag("continuous_usage_stats");
    completion.draft_usage = options->flag("include_draft_usage");
  }
  completion.prompt_alternatives = parameters.integer("prompt_logprobs", 0, kMaxAlternatives);
  if (completion.prompt_alternatives && completion.stream)
    refuse_parameter("prompt_logprobs", "cannot be streamed");
}

// A prompt that is a little too long is told by how much. Tokenizing stops soon after.
int64_t most_counted(const Limits& limits) { return limits.context + (1 << 16); }

const char* prompt_parameter(Endpoint endpoint) { return endpoint == Endpoint::chat ? "messages" : "prompt"; }

// Clients such as LiteLLM know this error by its second sentence.
[[noreturn]] void refuse_long_prompt(Endpoint endpoint, const Limits& limits, std::string_view length) {
  throw ApiError(400,
                 fmt::format("The prompt has {}. This model's maximum context length is {} tokens.", length,
                             limits.context),
                 prompt_parameter(endpoint), "context_length_exceeded");
}

// Each is checked before the next is tokenized.
void add_prompt(Completion& completion, Prompt prompt, const Limits& limits) {
  const int64_t length = std::ssize(prompt.ids);
  if (length == 0) throw ApiError(400, "the prompt is empty", prompt_parameter(completion.endpoint));
  if (length + std::min<int64_t>(completion.settings.max_tokens, 1) > limits.context) {
    refuse_long_prompt(completion.endpoint, limits,
                       fmt::format("{} tokens{}", length,
                                   length == limits.context ? ", which leaves no room for a reply" : ""));
  }
  completion.prompts.push_back(std::move(prompt));
  int64_t tokens = 0;
  for (const Prompt& one : completion.prompts) tokens += std::ssize(one.ids) * completion.choices_per_prompt;
  if (tokens > kMaxPromptTokens) {
    refuse_parameter(prompt_parameter(completion.endpoint),
                     fmt::format("and 'n' come to more than {} tokens over all choices", kMaxPromptTokens));
  }
}

Prompt read_prompt(const Json& value, bool echo, bool add_special, const Tokenizer& tokenizer,
                   const Limits& limits) {
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    return {tokenizer.encode(text, {.add_special = add_special, .max_tokens = most_counted(limits)}),
            echo ? text : ""};
  }
  if (!value.is_array()) {
    refuse_parameter("prompt", "must be a string, a list of token ids, or a list of either");
  }
  Prompt prompt{read_token_ids(value.get_ref<const Json::array_t&>(), "prompt", limits.vocabulary)};

  // One that is too long is about to be refused, and may stand for a great deal of text.
  if (echo && std::ssize(prompt.ids) <= limits.context) prompt.echo = tokenizer.decode(prompt.ids);
  return prompt;
}

void read_text_request(Parameters& parameters, const ServedModel& model, const Limits& limits,
                       Completion& completion) {
  constexpr int64_t kDefaultMaxTokens = 16;
  const bool echo = parameters.flag("echo");
  const std::optional<int64_t> alternatives = parameters.integer("logprobs", 0, kMaxAlternatives);
  completion.logprobs = alternatives.has_value();
  completion.alternatives = static_cast<int32_t>(alternatives.value_or(0));
  completion.echo_logprobs = echo && completion.logprobs;
  completion.settings.max_tokens = read_max_tokens(parameters, echo ? 0 : 1, kDefaultMaxTokens);

  const std::optional<AnswerFormat> format = read_answer_format(parameters);
  const bool add_special = parameters.flag("add_special_tokens", true);
  const Json* value = parameters.find("prompt");
  parameters.refuse_the_rest();
  if (value == nullptr) refuse_parameter("prompt", "is required");
  const bool one_list_of_ids = value->is_array() && (value->empty() || value->front().is_number());
  const std::span<const Json> prompts = one_list_of_ids ? std::span(value, 1) : one_or_many(*value);
  if (std::ssize(prompts) * completion.choices_per_prompt > kMaxChoices) {
    refuse_parameter("prompt", fmt::format("and 'n' ask for more than {} choices", kMaxChoices));
  }
  for (const Json& prompt : prompts) {
    add_prompt(completion, read_prompt(prompt, echo, add_special, model.tokenizer, limits), limits);
  }
  if (format) completion.settings.grammar = text_grammar(*format, model, limits);
}

CallableTool callable_tool(const Tool& tool, const CallFormat& format) {
  CallableTool callable{tool.name};
  if (format.syntax != CallFormat::Syntax::tagged || tool.schema == nullptr) return callable;
  const Json* referent = referent_of(*tool.schema, *tool.schema);
  const Json& object = referent != nullptr ? *referent : *tool.schema;
  if (!object.contains("properties")) return callable;
  for (const auto& [key, property] : object["properties"].items())
    callable.arguments.emplace(key, ValueTypes::of(property, *tool.schema));
  return callable;
}

ReplyForm reply_form(const ToolOffer& offer, const RenderedChat& chat, const Markup& markup) {
  const ReasoningTags& tags = markup.reasoning;
  ReplyForm form{.markup = markup,
                 .reasoning = chat.continued ? tags.within(*chat.continued) : tags.after(chat.prompt.text),
                 .parallel_calls = offer.parallel,
                 .continues = chat.continued.has_value()};
  for (const Tool& tool : offer.callable) form.tools.push_back(callable_tool(tool, markup.calls));
  return form;
}

void read_chat_request(Parameters& parameters, const ServedModel& model, const Limits& limits,
                       Completion& completion) {
  completion.logprobs = parameters.flag("logprobs");
  completion.alternatives =
      static_cast<int32_t>(parameters.integer("top_logprobs", 0, kMaxAlternatives).value_or(0));
  if (completion.alternatives > 0 && !completion.logprobs) {
    refuse_parameter("top_logprobs", "needs 'logprobs' to be true");
  }
  completion.settings.max_tokens = read_max_tokens(parameters, 1, kMaxCount);

  const std::optional<AnswerFormat> format = read_answer_format(parameters);
  const ToolOffer offer = read_tool_offer(parameters);
  RenderedChat chat = render_conversation(parameters, model, most_counted(limits));
  parameters.refuse_the_rest();
  add_prompt(completion, {std::move(chat.prompt.ids)}, limits);
  completion.form = reply_form(offer, chat, model.traits.markup);
  completion.settings.grammar = chat_grammar(format, offer, *completion.form, model, limits);
}

}  // namespace

// A prompt's first choice takes the seed itself, so it is the same alone, in a batch and for any n. It alone
// scores the prompt, which the others then find in the prefix cache.
Request Completion::request_for(int64_t choice) const {
  Request request = settings;
  request.prompt = prompt_of(choice).ids;
  const int64_t repeat = choice % choices_per_prompt;
  if (repeat > 0) {
    request.sampling.seed = Random(settings.sampling.seed).bits(repeat);
    request.score_prompt = false;
    request.alternatives = alternatives;
  }
  return request;
}

void check_model_name(const std::optional<std::string>& name, const ServedModel& model) {
  if (!name || name->empty() || *name == model.name) return;
  throw ApiError(404, fmt::format("there is no model '{}': this server has '{}'", *name, model.name), "model",
                 "model_not_found");
}

Completion parse_completion(Endpoint endpoint, std::string_view body, const ServedModel& model,
                            const Limits& limits) {
  const RequestBody object(body, /*may_list_tokens=*/endpoint == Endpoint::text);
  return read_completion(endpoint, object.json(), model, limits);
}

Completion read_completion(Endpoint endpoint, const Json& body, const ServedModel& model,
                           const Limits& limits) {
  Parameters parameters(body);
  check_model_name(parameters.text("model"), model);

  Completion completion{.endpoint = endpoint, .settings = read_settings(parameters, model, limits)};
  read_reply_options(parameters, completion);
  try {
    (endpoint == Endpoint::chat ? read_chat_request : read_text_request)(parameters, model, limits,
                                                                         completion);
  } catch (const TooManyTokens&) {
    refuse_long_prompt(endpoint, limits, fmt::format("more than {} tokens", most_counted(limits)));
  }

  Request& settings = completion.settings;
  settings.score_prompt = completion.echo_logprobs || completion.prompt_alternatives;
  settings.alternatives = std::max(completion.alternatives, completion.prompt_alternatives.value_or(0));
  if (settings.min_tokens > settings.max_tokens) refuse_parameter("min_tokens", "is more than 'max_tokens'");
  for (int64_t choice = 0; choice < completion.choices(); choice += completion.choices_per_prompt)
    check(completion.request_for(choice), limits);
  return completion;
}

}  // namespace tonic
