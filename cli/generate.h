#pragma once

#include <string>

#include "runtime/prompts.h"

namespace tonic {

struct GenerateOptions : PromptOptions {
  std::string model;
  DeviceOptions device;
  std::string chat_template;  // A file.
};

void run_generate(const GenerateOptions& options);

struct PrintedReply {
  std::string content;
  Finish finish = Finish::none;
};

// Streams the content of a reply to standard output, and ends the line. Any reasoning goes to standard error.
PrintedReply print_reply(Generator& generator, const Completion& completion, const Tokenizer& tokenizer,
                         const std::function<bool()>& is_interrupted);

}  // namespace tonic
