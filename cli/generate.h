#pragma once

#include <csignal>
#include <optional>
#include <string>

#include "device_flags.h"
#include "engine/scheduler.h"
#include "text/tokenizer.h"

namespace tonic {

struct SamplingFlags {
  std::optional<uint64_t> seed;
  float temperature = 1;
  float top_p = 1;
  int32_t top_k = 0;
  float min_p = 0;
  float repetition_penalty = 1;

  Sampling sampling() const {
    return {seed.value_or(fresh_seed()), temperature, top_p, top_k, min_p, repetition_penalty};
  }
};

struct GenerateOptions {
  std::string model;
  DeviceFlags device;
  std::string prompt;
  int64_t max_tokens = 256;
  std::string json_schema;  // A file.
  SamplingFlags sampling;
};

void run_generate(const GenerateOptions& options);

// Writes a request's reply to standard output as it comes, ends the line, and returns the text. It stops
// early once `interrupted`, if given, is set.
std::string print_reply(Runner& runner, Scheduler& scheduler, Request request, StreamDecoder decoder,
                        const volatile std::sig_atomic_t* interrupted = nullptr);

}  // namespace tonic
