#pragma once

#include <csignal>
#include <optional>
#include <string>

#include "data/data_spec.h"
#include "device_flags.h"
#include "engine/scheduler.h"
#include "server/choice.h"

namespace tonic {

struct SamplingFlags {
  std::optional<uint64_t> seed;
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int32_t> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;

  Sampling over(const Sampling& defaults) const;
};

struct GenerateOptions {
  std::string model;
  DeviceFlags device;
  std::string prompt;
  DataSpec prompts{.use = DataUse::prompts};  // In place of that.
  bool chat = false;                          // A text is a user's message.
  std::string system;
  std::string chat_template;  // A file.
  int64_t max_tokens = 256;
  std::string json_schema;  // A file.
  std::string generation_config = "auto";
  SamplingFlags sampling;
};

void run_generate(const GenerateOptions& options);

struct PrintedReply {
  std::string content;
  Finish finish = Finish::none;
};

// Writes the content of a completion's first choice to standard output as it comes, and ends the line. Any
// reasoning goes to standard error. It stops early once `interrupted`, if given, is set.
PrintedReply print_reply(Runner& runner, Scheduler& scheduler, const Completion& completion,
                         const Tokenizer& tokenizer, const volatile std::sig_atomic_t* interrupted = nullptr);

}  // namespace tonic
