#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/jinja/syntax.h"
#include "core/json.h"
#include "text/tokenizer.h"

namespace tonic {

struct ChatOptions {
  const Json* tools = nullptr;
  // An object of further variables for the template, such as {"enable_thinking": false}.
  const Json* variables = nullptr;
  // Ends the prompt with the opening of an assistant's turn.
  bool add_generation_prompt = true;
  // Lets messages and tools spell special tokens, as transformers does. Otherwise their text stays text.
  bool allow_special = false;
  // Ends the prompt where the last message's content does, so that the model goes on with it.
  bool continue_final_message = false;
  int64_t max_tokens = INT64_MAX;  // As in EncodeOptions.
};

struct ChatPrompt {
  std::string text;
  std::vector<int32_t> ids;
};

// A model's Jinja chat template. Copies are cheap, and any number of threads may use one at once.
class ChatTemplate {
 public:
  // The template among the tokenizer's files, if there is one: chat_template.jinja, else the one in
  // tokenizer_config.json. Tokenizer::save() carries it. Throws if it does not parse.
  static std::optional<ChatTemplate> of(const Tokenizer& tokenizer);

  // `messages` is an array of objects. The template alone writes special tokens, so BOS is never doubled.
  // Throws an Error with the template's own message if it refuses the conversation.
  ChatPrompt apply(const Json& messages, const ChatOptions& options = {}) const;

  // The two halves of that, for rendering a conversation many times. The variables are all but `messages` and
  // `add_generation_prompt`.
  jinja::Variables variables(const ChatOptions& options) const;
  jinja::Text render(jinja::List messages, bool add_generation_prompt, jinja::Variables variables) const;

  const Tokenizer& tokenizer() const { return tokenizer_; }

 private:
  explicit ChatTemplate(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  Tokenizer tokenizer_;
  std::shared_ptr<const jinja::Block> program_;
  std::shared_ptr<const jinja::Block> tool_program_;  // Null if there is none.
};

// The tokenizer with the template in that file in place of its own, or as it is if the path is empty.
Tokenizer with_chat_template(const Tokenizer& tokenizer, const Path& file);

// The texts of a tokenizer's chat templates, by name: "default", and perhaps "tool_use".
std::map<std::string, std::string> chat_template_texts(const Tokenizer& tokenizer);

}  // namespace tonic
