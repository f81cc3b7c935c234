#include <algorithm>
#include <charconv>
#include <ranges>

#include "core/interruption.h"
#include "core/sizes.h"
#include "server/dialect/block_writer.h"
#include "server/dialect/responses.h"
#include "server/dialect/translation.h"
#include "server/request/request_body.h"

namespace tonic {
namespace {

constexpr int64_t kMaxRecalledBytes = 16 << 20;

// The members of a request that its response repeats, with what each is if the request leaves it out.
constexpr std::string_view kRepeatedSettings = R"({
  "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
  "previous_response_id": null, "reasoning": null, "store": true, "temperature": null,
  "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null
})";

ApiError forgotten(int status, std::string_view id, std::string parameter = {}, std::string code = {}) {
  return {status,
          fmt::format("'{:.128}' was not found: it was not stored, or has been deleted or forgotten", id),
          std::move(parameter), std::move(code)};
}

// Takes what one request refers to out of the store. A few ids may stand for a great deal of text.
class Recall {
 public:
  explicit Recall(ResponseStore& store) : store_(store) {}

  // The chat messages up to the end of that response.
  Json::array_t conversation(std::string id) {
    std::vector<std::shared_ptr<const StoredResponse>> latest_first;
    for (; !id.empty(); id = latest_first.back()->previous_id) {
      interruption_point();
      latest_first.push_back(store_.find(id));
      if (!latest_first.back())
        throw forgotten(400, id, "previous_response_id", "previous_response_not_found");
      count(latest_first.back()->messages);
    }
    std::string list = "[";
    for (const char* separator = ""; const auto& response : std::views::reverse(latest_first))
      list.append(std::exchange(separator, ",")).append(response->messages);
    return RequestBody(list + "]", /*may_list_tokens=*/false).json();
  }

  Json item(Parameters& reference) {
    const std::string id = reference.required_text("id");
    const size_t digits = id.find('_') + 1;
    const size_t number = id.rfind('_') + 1;
    const auto response = store_.find("resp_" + id.substr(digits, number - digits - 1));
    size_t index = SIZE_MAX;
    std::from_chars(id.data() + number, id.data() + id.size(), index);
    if (!response || index >= response->items.size()) throw forgotten(404, id, reference.path_of("id"));
    count(response->items[index]);
    return parse_json(response->items[index], "a stored item");
  }

 private:
  void count(const std::string& text) {
    bytes_ += std::ssize(text);
    require(bytes_ <= kMaxRecalledBytes, "the request refers to more than {} of stored responses",
            format_bytes(kMaxRecalledBytes));
  }

  ResponseStore& store_;
  int64_t bytes_ = 0;
};

std::string qualified_name(Parameters& call) {
  const std::optional<std::string> space = call.text("namespace");
  return (space ? *space + "." : "") + call.required_text("name");
}

void add_message_item(Parameters& item, Transcript& transcript) {
  const std::string role = item.required_text("role");
  if (item.find("content") == nullptr) item.refuse("content", "is required");
  if (role == "assistant") return transcript.add_text(text_in(item, "content"));
  if (role != "user" && role != "system" && role != "developer")
    item.refuse("role", "must be user, assistant, system or developer");
  transcript.add_message(role, text_in(item, "content"));
}

void add_item(Parameters& item, Recall& recall, Transcript& transcript) {
  const bool has_only_an_id = item.find("role") == nullptr && item.find("id") != nullptr;
  const std::string type = item.text("type").value_or(has_only_an_id ? "item_reference" : "message");
  if ((type == "message" || type == "reasoning") && transcript.has_spoken()) transcript.end_turn();
  if (type == "message") {
    add_message_item(item, transcript);
  } else if (type == "reasoning") {
    const std::string reasoning = text_in(item, "content");
    transcript.add_reasoning(reasoning.empty() ? text_in(item, "summary") : reasoning);
  } else if (type == "function_call") {
    transcript.add_call(item.required_text("call_id"), qualified_name(item), item.required_text("arguments"));
  } else if (type == "function_call_output") {
    transcript.add_result(item.required_text("call_id"), text_in(item, "output"));
  } else if (type == "item_reference") {
    const Json stored = recall.item(item);
    Parameters recalled(stored);
    add_item(recalled, recall, transcript);
  } else {
    item.refuse("type", "must be message, reasoning, function_call, function_call_output or item_reference");
  }
}

// The instructions hold for one response alone, so they are not stored with its input.
void translate_input(Parameters& request, ResponseStore& store, Translation& chat, ResponseTerms& terms) {
  Recall recall(store);
  terms.previous_id = request.text("previous_response_id").value_or("");
  Json::array_t messages = recall.conversation(terms.previous_id);

  Transcript transcript;
  if (const Json* input = request.find("input"); input != nullptr && input->is_string()) {
    transcript.add_message("user", *input);
  } else {
    for (Parameters& item : objects_in(request, "input")) add_item(item, recall, transcript);
  }
  Json input = std::move(transcript.messages());
  if (request.flag("store", true)) {
    terms.store = &store;
    terms.input = inside_of(input);
  }
  std::move(input.begin(), input.end(), std::back_inserter(messages));
  if (std::string instructions = request.text("instructions").value_or(""); !instructions.empty())
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", std::move(instructions)}});
  chat.set("messages", std::move(messages), "input");
}

// Other types of tool run on OpenAI's servers, or are called in ways that only its models know.
void translate_response_tools(Parameters& request, Translation& chat, ResponseTerms& terms) {
  constexpr size_t kMaxNamespaceBytes = 64;
  const auto is_function = [](Parameters& tool) { return tool.required_text("type") == "function"; };
  for (Parameters& tool : objects_in(request, "tools")) {
    if (is_function(tool)) chat.add_tool(tool.required_text("name"), tool, "parameters");
    if (tool.text("type") != "namespace") continue;
    const std::string space = tool.required_text("name");
    if (space.size() > kMaxNamespaceBytes)
      tool.refuse("name", fmt::format("takes up to {} bytes", kMaxNamespaceBytes));
    for (Parameters& member : objects_in(tool, "tools")) {
      if (!is_function(member)) continue;
      chat.add_tool(space + "." + member.required_text("name"), member, "parameters");
      terms.namespaces.insert(space);
    }
  }

  chat.copy("parallel_tool_calls", request, "parallel_tool_calls");
  const Json* choice = request.find("tool_choice");
  if (choice == nullptr || !choice->is_object()) return chat.copy("tool_choice", request, "tool_choice");
  Parameters function = request.required_object("tool_choice");
  if (function.required_text("type") != "function") function.refuse("type", "must be 'function'");
  chat.force_call(qualified_name(function));
}

void translate_text(Parameters& request, Translation& chat) {
  std::optional<Parameters> text = request.object("text");
  std::optional<Parameters> format = text ? text->object("format") : std::nullopt;
  if (!format) return;
  if (format->required_text("type") == "json_schema") return chat.set_schema(*format, format->flag("strict"));
  chat.copy("response_format", *text, "format");
}

void refuse_what_is_lacking(Parameters& request) {
  if (request.flag("background")) request.refuse("background", "is not supported");
  constexpr const char* kNoLogprobs = "asks for log-probabilities, which only /v1/chat/completions gives";
  if (request.integer("top_logprobs", 0, kMaxCount) > 0) request.refuse("top_logprobs", kNoLogprobs);
  for (const Json& extra : request.list("include")) {
    if (extra == "message.output_text.logprobs") request.refuse("include", kNoLogprobs);
  }
  pass_over(request, {"client_metadata", "context_management", "max_tool_calls", "prompt_cache_options",
                      "stream_options", "truncation"});
  request.refuse_the_rest();
}

std::string repeated_settings(Parameters& request) {
  static const Json defaults = parse_json(kRepeatedSettings, "the table of repeated settings");
  Json settings;
  for (const auto& [name, if_absent] : defaults.get_ref<const Json::object_t&>()) {
    const Json* given = request.find(name);
    settings[name] = given != nullptr ? *given : if_absent;
  }
  return inside_of(settings);
}

Translation translate_response_request(std::string_view body, ResponseStore& store, ResponseTerms& terms) {
  const RequestBody object(body, /*may_list_tokens=*/false);
  Parameters request(object.json());
  Translation chat(request);
  translate_input(request, store, chat, terms);
  translate_response_tools(request, chat, terms);
  translate_text(request, chat);
  if (auto reasoning = request.object("reasoning")) chat.copy("reasoning_effort", *reasoning, "effort");
  chat.copy("max_tokens", request, "max_output_tokens");
  chat.copy("stop", request, "stop");
  refuse_what_is_lacking(request);
  terms.settings = repeated_settings(request);
  return chat;
}

}  // namespace

JobSpec parse_response_request(std::string_view body, const ServedModel& model, const Limits& limits,
                               ResponseStore& store) {
  const auto terms = std::make_shared<ResponseTerms>();
  return {translate_response_request(body, store, *terms).completion(model, limits),
          [terms](const ReplyContext& context) { return make_response_writer(context, terms); }};
}

HttpResponse count_response_tokens(std::string_view body, const ServedModel& model, ResponseStore& store) {
  ResponseTerms unused;
  const int64_t count = translate_response_request(body, store, unused).count_tokens(model);
  return json_response({{"object", "response.input_tokens"}, {"input_tokens", count}});
}

HttpResponse retrieve_response(const std::string& id, ResponseStore& store) {
  const std::shared_ptr<const StoredResponse> response = store.find(id);
  if (!response) throw forgotten(404, id);
  return {.content_type = "application/json", .body = response->body};
}

HttpResponse delete_response(const std::string& id, ResponseStore& store) {
  if (!store.erase(id)) throw forgotten(404, id);
  return json_response({{"id", id}, {"object", "response.deleted"}, {"deleted", true}});
}

}  // namespace tonic
