// The input is a template, which renders a fixed conversation.

#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "core/error.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  static const tonic::Json kMessages = tonic::parse_json(R"([
    {"role": "user", "content": " Hi, é😀\n"},
    {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": {"x": [1, 2.5]}}}]}
  ])",
                                                         "messages");
  const tonic::Tokenizer tokenizer({{"tokenizer.json", R"({"model": {"vocab": {"a": 0}, "merges": []}})"},
                                    {"chat_template.jinja", std::string(data, size)}});
  tonic::ChatTemplate::of(tokenizer)->apply(kMessages, {.tools = &kMessages});
  return 0;
} catch (const tonic::Error&) {
  return 0;
}
