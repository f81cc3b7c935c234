#include "server/dialect/messages.h"
#include "server/dialect/translation.h"
#include "server/request/request_body.h"

namespace tonic {
namespace {

// Claude Code begins with a line that is meant for Anthropic's accounts and differs in every request. Left
// in, it would make every turn miss the prefix cache.
std::string without_billing_line(std::string system) {
  if (system.starts_with("x-anthropic-billing-header"))
    system.erase(0, std::min(system.find('\n'), system.size() - 1) + 1);
  return system;
}

void add_assistant_blocks(Parameters& message, Transcript& transcript) {
  for (Parameters& block : objects_in(message, "content")) {
    const std::string type = block.required_text("type");
    if (type == "thinking") {
      transcript.add_reasoning(block.required_text("thinking"));
    } else if (type == "tool_use") {
      block.required_object("input");
      transcript.add_call(block.required_text("id"), block.required_text("name"),
                          block.find("input")->dump());
    } else if (type != "redacted_thinking") {
      transcript.add_text(text_of_part(block));
    }
  }
}

// The results come first, since they answer the turn before.
void add_user_blocks(Parameters& message, Transcript& transcript) {
  std::optional<std::string> text;
  for (Parameters& block : objects_in(message, "content")) {
    if (block.required_text("type") == "tool_result") {
      transcript.add_result(block.required_text("tool_use_id"), text_in(block, "content"));
    } else {
      (text ? text->append("\n") : text.emplace()).append(text_of_part(block));
    }
  }
  if (text) transcript.add_message("user", std::move(*text));
}

void add_turn(Parameters& message, Transcript& transcript) {
  const std::string role = message.required_text("role");
  const Json* content = message.find("content");
  if (content == nullptr) message.refuse("content", "is required");
  if (role == "assistant") {
    content->is_array() ? add_assistant_blocks(message, transcript)
                        : transcript.add_text(text_in(message, "content"));
    transcript.end_turn();
  } else if (role == "user" && content->is_array()) {
    add_user_blocks(message, transcript);
  } else if (role == "user" || role == "system") {
    transcript.add_message(role, text_in(message, "content"));
  } else {
    message.refuse("role", "must be user, assistant or system");
  }
}

// A last message of the assistant's is the beginning of the reply.
void translate_turns(Parameters& request, Translation& chat) {
  Transcript transcript;
  if (std::string system = without_billing_line(text_in(request, "system")); !system.empty())
    transcript.add_message("system", std::move(system));
  if (request.list("messages").empty()) request.refuse("messages", "must be a list of at least one message");
  for (Parameters& message : objects_in(request, "messages")) add_turn(message, transcript);

  Json::array_t& messages = transcript.messages();
  if (!messages.empty() && messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls"))
    chat.set("continue_final_message", true, "messages");
  chat.set("messages", std::move(messages), "messages");
}

// Tools with a type of their own run on Anthropic's servers, or have a schema that only its models know.
void translate_message_tools(Parameters& request, Translation& chat) {
  for (Parameters& tool : objects_in(request, "tools")) {
    if (tool.text("type").value_or("custom") == "custom")
      chat.add_tool(tool.required_text("name"), tool, "input_schema");
  }
  std::optional<Parameters> choice = request.object("tool_choice");
  if (!choice) return;
  chat.set("parallel_tool_calls", !choice->flag("disable_parallel_tool_use"), "tool_choice");
  const std::string type = choice->required_text("type");
  if (type == "tool") return chat.force_call(choice->required_text("name"));
  if (type != "auto" && type != "any" && type != "none")
    choice->refuse("type", "must be auto, any, tool or none");
  chat.set("tool_choice", type == "any" ? "required" : type, "tool_choice");
}

void translate_format(Parameters& owner, std::string_view member, Translation& chat) {
  std::optional<Parameters> format = owner.object(member);
  if (!format) return;
  if (format->required_text("type") != "json_schema") format->refuse("type", "must be 'json_schema'");
  chat.set_schema(*format, /*strict=*/true);
}

// A template may take any effort as leave to think, so thinking that is off overrules it.
void translate_output(Parameters& request, Translation& chat) {
  std::optional<Parameters> thinking = request.object("thinking");
  const bool may_think = !thinking || thinking->required_text("type") != "disabled";
  if (thinking) chat.set_template_variable("enable_thinking", may_think);
  translate_format(request, "output_format", chat);
  if (std::optional<Parameters> output = request.object("output_config")) {
    translate_format(*output, "format", chat);
    if (may_think) chat.copy("reasoning_effort", *output, "effort");
  }
}

Translation translate_message_request(std::string_view body) {
  const RequestBody object(body, /*may_list_tokens=*/false);
  Parameters request(object.json());
  if (request.find("thread") != nullptr) {  // On this code, Anthropic's tool runner goes on without one.
    throw ApiError(400, "'thread' is not supported: send the whole conversation", "thread",
                   "thread_unsupported_request");
  }
  Translation chat(request);
  translate_turns(request, chat);
  translate_message_tools(request, chat);
  translate_output(request, chat);
  chat.copy("max_tokens", request, "max_tokens");
  chat.copy("stop", request, "stop_sequences");
  pass_over(request, {"cache_control", "context_management", "diagnostics", "inference_geo", "speed"});
  request.refuse_the_rest();
  return chat;
}

}  // namespace

JobSpec parse_message_request(std::string_view body, const ServedModel& model, const Limits& limits) {
  return {translate_message_request(body).completion(model, limits), make_message_writer};
}

HttpResponse count_message_tokens(std::string_view body, const ServedModel& model) {
  return json_response({{"input_tokens", translate_message_request(body).count_tokens(model)}});
}

}  // namespace tonic
