#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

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
};

struct ChatPrompt {
  std::string text;
  std::vector<int32_t> ids;
};

// A conversation to learn from.
struct ChatExample {
  // The tokens [begin, end) that a model writes for a message: all after its prompt, through its end of turn.
  struct Answer {
    int64_t message;
    int64_t begin;
    int64_t end;
  };

  std::vector<int32_t> ids;
  std::vector<Answer> answers;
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

  // A finished conversation, with an answer for each of the assistant's messages. The template always sees
  // the same date, so that the result does not change overnight. If it does not end the last answer with a
  // special token, EOS is added.
  ChatExample example(const Json& messages, const Json* tools = nullptr) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace tonic
