#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_template.h"

namespace tonic {

struct ChatTokens {
  std::vector<int32_t> ids;
  std::vector<int32_t> targets;  // For each id but the last: the next, if it is trained, else kNoTarget.
};

// Takes a chat record's JSON through the template. The assistant's messages are trained, unless their
// `weight` is 0. Messages may be written as for the OpenAI API, with content in parts and arguments as
// strings.
ChatTokens encode_chat(const ChatTemplate& chat, const Tokenizer& tokenizer, std::string_view json);

// All that is said in a chat record, a line a message.
std::string chat_text(std::string_view json);

}  // namespace tonic
