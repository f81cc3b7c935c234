#pragma once

// From one prompt, or a file of them, to completions that a Generator can run.

#include <string>
#include <vector>

#include "data/data_spec.h"
#include "runtime/generator.h"

namespace tonic {

struct PromptOptions {
  std::string prompt;
  DataSpec prompts{.use = DataUse::prompts};  // In place of that.
  bool chat = false;                          // A text is a user's message.
  std::string system;
  int64_t max_tokens = 256;
  std::string json_schema;  // A file.
  std::string generation_config = "auto";
  SamplingOverrides sampling;
};

struct Prompts {
  std::vector<Completion> completions;
  std::vector<std::string> originals;  // For each, as JSON: the text, or the messages.
};

// Each has the prompt that the server would build. A record's own answer is left out. Throws for the first
// that the model cannot take, so no time is spent on the others.
Prompts read_prompts(const PromptOptions& options, const ModelSource& source, const Tokenizer& tokenizer);

}  // namespace tonic
