#include <iostream>
#include <sstream>

#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "checkpoint/config_reader.h"
#include "commands.h"
#include "core/console.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kInput = "standard input";

std::string read_input() {
  std::ostringstream text;
  text << std::cin.rdbuf();
  return std::move(text).str();
}

void print_chat_prompt(const ChatTemplate& chat, const Json& request, bool allow_special) {
  ConfigReader fields(request, kInput);
  for (const std::string& key : fields.keys()) {
    require(key == "messages" || key == "tools" || key == "add_generation_prompt",
            "{}: \"{}\" is not one of messages, tools and add_generation_prompt", kInput, key);
  }
  require(fields.has("messages") && request["messages"].is_array(), "{}: messages must be an array", kInput);
  const ChatPrompt prompt =
      chat.apply(request["messages"], {.tools = fields.has("tools") ? &request["tools"] : nullptr,
                                       .add_generation_prompt = fields.flag("add_generation_prompt", true),
                                       .allow_special = allow_special});
  print_json({{"text", prompt.text}, {"ids", prompt.ids}});
}

}  // namespace

void run_tokenize(const TokenizeOptions& options) {
  const Tokenizer tokenizer = load_tokenizer(options.model);
  if (!options.chat) return print_json(tokenizer.encode(read_input()));
  const std::optional<ChatTemplate> chat = ChatTemplate::of(tokenizer);
  require(chat.has_value(), "{} has no chat template", options.model);
  print_chat_prompt(*chat, parse_json(read_input(), kInput), options.allow_special);
}

}  // namespace tonic
