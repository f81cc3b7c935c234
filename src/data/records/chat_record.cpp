#include "data/records/chat_record.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "chat/conversation.h"
#include "data/files/data_file.h"
#include "data/formats/python_literal.h"

namespace tonic {
namespace {

// Null if absent.
Json take_field(Json& object, const char* name) {
  return object.contains(name) ? std::move(object[name]) : Json();
}

bool is_blank(const Json& value) {
  if (!value.is_string()) return value.empty();
  return value.get_ref<const std::string&>().find_first_not_of(" \t\r\n") == std::string::npos;
}

// A table cannot hold values of different shapes in one column, so data sets keep them as text.
Json unquoted(Json value, std::string_view name) {
  if (!value.is_string()) return value;
  if (is_blank(value)) return nullptr;
  return parse_json(python_to_json(value.get_ref<const std::string&>()), fmt::format(R"("{}")", name));
}

Json::array_t list_of(Json value, std::string_view name) {
  value = unquoted(std::move(value), name);
  if (value.is_null()) return {};
  Json::array_t items =
      value.is_array() ? std::move(value.get_ref<Json::array_t&>()) : Json::array_t{std::move(value)};
  for (Json& item : items) item = unquoted(std::move(item), name);
  return items;
}

bool holds_messages(const Json& value) {
  if (value.is_string()) return spells_messages(value.get_ref<const std::string&>());
  if (value.is_object()) return value.contains("role") || value.contains("from");
  return value.is_array() && !value.empty() && value.front().is_object() && !value.front().contains("text");
}

// A number or an object is written as JSON, and a list of strings a line each.
std::string text_of(const Json& value) {
  if (value.is_null()) return {};
  if (value.is_string()) return value;
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) return value.dump();
  return fmt::to_string(fmt::join(value.get<std::vector<std::string>>(), "\n"));
}

// A spreadsheet writes FALSE.
bool is_false(const Json& value) {
  return value == false || (value.is_string() && lower_case(value) == "false");
}

std::string api_role(const Json& given, size_t number) {
  static const std::map<std::string, std::string> kRoles = {
      {"system", "system"},     {"developer", "system"},    {"user", "user"},
      {"human", "user"},        {"assistant", "assistant"}, {"gpt", "assistant"},
      {"chatgpt", "assistant"}, {"model", "assistant"},     {"bot", "assistant"},
      {"bard", "assistant"},    {"bing", "assistant"},      {"function_call", "call"},
      {"tool_call", "call"},    {"tool", "tool"},           {"ipython", "tool"},
      {"function", "tool"},     {"observation", "tool"},    {"function_response", "tool"},
      {"tool_response", "tool"}};
  require(given.is_string(), R"(message {} has no "role")", number);
  std::string name = lower_case(given);
  std::erase(name, ' ');
  // Most templates write any role, so an answer under another name would silently go untrained.
  require(kRoles.contains(name),
          "message {} has the role {}, which is none of system, user, assistant and tool", number,
          given.dump());
  return kRoles.at(name);
}

// Data sets often leave out the {"type": "function", "function": ...} around a tool or a call.
Json::array_t wrapped_functions(Json value, std::string_view name) {
  Json::array_t items = list_of(std::move(value), name);
  for (Json& item : items) {
    if (!item.is_object() || !item.value("function", Json()).is_null()) continue;
    Json wrapper = {{"type", "function"}};
    if (item.contains("id")) wrapper["id"] = item["id"];
    for (const char* outer : {"function", "type", "id"}) item.erase(outer);
    wrapper["function"] = std::move(item);
    item = std::move(wrapper);
  }
  return items;
}

Json said_by(const char* role, Json content) { return {{"role", role}, {"content", std::move(content)}}; }

class MessageList {
 public:
  explicit MessageList(ChatRecord& record) : record_(record) {}

  Json::array_t& messages() { return messages_; }

  void add(Json message, bool is_trained) {
    messages_.push_back(std::move(message));
    record_.is_trained.push_back(is_trained);
  }

  void add_all(Json::array_t given, bool are_trained) {
    for (Json& message : given) add_given(std::move(message), are_trained);
  }

  // Messages that have a system message of their own keep it.
  void add_system(Json content) {
    if (is_blank(content) || messages_.empty()) return;
    if (messages_.front()["role"] != "system") {
      messages_.insert(messages_.begin(), said_by("system", std::move(content)));
      record_.is_trained.insert(record_.is_trained.begin(), false);
    } else if (messages_.front()["content"] != content) {
      record_.left_out.insert("system");
    }
  }

 private:
  void add_given(Json given, bool is_trained) {
    const size_t number = messages_.size() + 1;
    require(given.is_object(), R"(message {} has no "role")", number);
    Json message = {{"role", nullptr}};
    std::string unknown_text;
    for (auto& [spelling, value] : given.get_ref<Json::object_t&>()) {
      if (value.is_null()) continue;
      std::string key = lower_case(spelling);
      key = key == "from" ? "role" : key == "value" ? "content" : key == "function_call" ? "tool_calls" : key;
      if (std::ranges::count(kMessageMembers, key) > 0) {
        message[key] = std::move(value);
      } else if (key == "weight" || key == "loss_weight" || key == "train" || key == "training" ||
                 key == "loss") {
        is_trained &= !is_false(value) && value != 0;
      } else if (!is_blank(value)) {
        record_.left_out.insert("messages[]." + spelling);
        if (!value.is_primitive() || value.is_string()) unknown_text = spelling;
      }
    }
    message["role"] = api_role(message["role"], number);
    if (message["role"] == "call")
      message = {{"role", "assistant"}, {"tool_calls", std::move(message["content"])}};
    if (message.contains("tool_calls"))
      message["tool_calls"] = wrapped_functions(std::move(message["tool_calls"]), "tool_calls");

    // A tool's result may be any value, and an answer a number.
    Json& content = message["content"];
    const bool is_in_parts = content.is_array() && (content.empty() || content.front().contains("text") ||
                                                    message["role"] != "tool");
    if (!content.is_null() && !content.is_string() && !is_in_parts) content = content.dump();
    for (Json& part : content) {
      if (part.contains("value") && !part.contains("text")) part["text"] = take_field(part, "value");
    }
    const bool is_silent = content.is_null() && message.value("tool_calls", Json()).empty();
    require(!is_silent || unknown_text.empty(), R"(message {} has no "content", and its "{}" is not read)",
            number, unknown_text);
    require(!is_silent || message["role"] == "assistant", R"(message {} has no text as its "content")",
            number);
    add(std::move(message), is_trained);
  }

  ChatRecord& record_;
  Json::array_t messages_;
};

// Alpaca's instruction and its input are one message. A prompt beside those is the same once more, formatted.
Json::array_t question_of(Json& fields, ChatRecord& record) {
  if (fields.contains("instruction") && !take_field(fields, "prompt").is_null())
    record.left_out.insert("prompt");
  if (fields.contains("messages")) return list_of(take_field(fields, "messages"), "messages");
  if (holds_messages(fields.value("prompt", Json()))) return list_of(take_field(fields, "prompt"), "prompt");
  std::string text;
  for (const char* name : {"instruction", "prompt", "question", "input"}) {
    if (const Json part = take_field(fields, name); !is_blank(part))
      text += (text.empty() ? "" : "\n\n") + text_of(part);
  }
  return {said_by("user", std::move(text))};
}

void add_exchange(Json& fields, MessageList& list, ChatRecord& record) {
  for (const Json& pair : list_of(take_field(fields, "history"), "history")) {
    require(pair.is_array() && pair.size() == 2, R"("history" should be a list of [question, answer] pairs)");
    list.add(said_by("user", text_of(pair[0])), false);
    list.add(said_by("assistant", text_of(pair[1])), true);
  }
  Json::array_t question = question_of(fields, record);
  Json answer;
  for (const char* name : {"output", "completion", "chosen"}) {
    if (!fields.contains(name)) continue;
    if (!answer.is_null()) record.left_out.insert(name);
    if (answer.is_null()) answer = take_field(fields, name);
  }
  if (!holds_messages(answer)) {
    list.add_all(std::move(question), false);
    if (is_blank(answer)) return;  // It would teach the model to say nothing.
    Json message = said_by("assistant", text_of(answer));
    if (fields.contains("reasoning")) message["reasoning"] = text_of(fields["reasoning"]);
    return list.add(std::move(message), true);
  }
  // Sets of preferences repeat the question in each answer's messages.
  Json::array_t turns = list_of(std::move(answer), "completion");
  const auto content_of = [](const Json& message) {
    return message.contains("content") ? message["content"] : Json();
  };
  const auto asks = [&](const Json& message) { return content_of(message) == content_of(question.back()); };
  if (turns.size() == 1 || std::ranges::none_of(turns.begin(), turns.end() - 1, asks))
    list.add_all(std::move(question), false);
  list.add_all(std::move(turns), true);
}

// With a prompt alone, as when generating, there is nothing to complete it with.
bool is_plain_completion(const Json& fields) {
  for (const char* name : {"messages", "instruction", "question", "input", "output"}) {
    if (fields.contains(name)) return false;
  }
  if (fields.contains("prompt") && holds_messages(fields["prompt"])) return false;
  return !fields.contains("completion") || fields["completion"].is_primitive();
}

}  // namespace

ChatRecord::ChatRecord(std::string_view json) : request(std::make_shared<Json>(Json::object())) {
  Json fields = parse_json(json, "the record");
  const Json label = fields.value("label", Json());
  const bool is_good = !is_false(label);  // Unpaired preferences mark their bad answers so.
  if (is_good && !is_blank(label) && label != true && lower_case(text_of(label)) != "true")
    left_out.insert("label");

  if (is_plain_completion(fields)) {
    const Json text = take_field(fields, "completion");
    completion = {text_of(take_field(fields, "prompt")), text_of(text), is_good && !is_blank(text)};
    for (const auto& [name, value] : fields.get_ref<const Json::object_t&>()) {
      if (name != "label" && !is_blank(value)) left_out.insert(name);
    }
    return;
  }

  MessageList list(*this);
  if (fields.contains("messages") && !fields.contains("output") && !fields.contains("chosen")) {
    list.add_all(list_of(std::move(fields["messages"]), "messages"), true);
  } else {
    add_exchange(fields, list, *this);
  }
  list.add_system(take_field(fields, "system"));
  if (!is_good) is_trained.assign(is_trained.size(), false);

  Json& out = *request;
  out["messages"] = std::move(list.messages());
  Json tools = take_field(fields, "tools");
  out["tools"] =
      wrapped_functions(is_blank(tools) ? take_field(fields, "functions") : std::move(tools), "tools");
  out["chat_template_kwargs"] = unquoted(take_field(fields, "chat_template_kwargs"), "chat_template_kwargs");
  for (const char* name : {"tool_choice", "reasoning_effort"}) {
    if (Json value = take_field(fields, name); !is_blank(value)) out[name] = std::move(value);
  }
}

Conversation ChatRecord::conversation(const TemplateTraits& traits) const {
  if (traits.efforts.empty() && !traits.reads_enable_thinking) request->erase("reasoning_effort");
  Parameters parameters(*request);
  return read_conversation(parameters, traits);
}

void add_template_variables(const std::string& variables, Json& request) {
  Json& own = request["chat_template_kwargs"];
  if (variables.empty() || !(own.is_null() || own.is_object())) return;
  const Json defaults = parse_json(variables, "--chat-template-kwargs");
  require(defaults.is_object(),
          R"(--chat-template-kwargs must be a JSON object, such as {{"enable_thinking": true}})");
  for (const auto& [name, value] : defaults.get_ref<const Json::object_t&>()) own.emplace(name, Json(value));
}

bool spells_messages(std::string_view text) {
  std::string start(text.substr(0, 64));
  std::erase_if(start, [](char c) { return c == ' ' || c == '\n' || c == '"' || c == '\''; });
  return std::ranges::any_of(std::initializer_list<const char*>{"role", "content", "from", "value"},
                             [&](const char* key) { return start.starts_with(fmt::format("[{{{}:", key)); });
}

std::string chat_text(std::string_view json) try {
  const ChatRecord record(json);
  if (record.completion) return record.completion->prompt + record.completion->text;
  std::string text;
  for (const Conversation chat = record.conversation({}); const Json& message : chat.messages)
    text += message["content"].get_ref<const std::string&>() + '\n';
  return text;
} catch (const Error&) {
  return {};
}

}  // namespace tonic
