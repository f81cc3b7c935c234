#pragma once

// A load generator: the speed of a server as its clients see it.

#include <string>

#include "engine/model_runner.h"
#include "runtime/device.h"

namespace tonic {

struct ServeBenchOptions {
  // Either a model or preset to serve for the occasion,
  std::string model = "small";
  std::string arch;
  DeviceOptions device;
  EngineOptions engine;
  DraftOptions draft;

  // or a server that is running.
  std::string url;
  std::string api_key;

  int64_t clients = 8;
  int64_t requests = 0;     // Zero is four for each client.
  double request_rate = 0;  // A second, at random times. At zero, a client asks again as soon as it can.
  int64_t prompt_tokens = 128;
  int64_t shared_tokens = 0;  // How many of them all prompts begin with.
  int64_t reply_tokens = 64;
  bool json = false;
};

void run_serve_bench(const ServeBenchOptions& options);

}  // namespace tonic
