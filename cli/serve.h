#pragma once

#include <string>

#include "runtime/generator.h"
#include "server/api/api.h"

namespace tonic {

struct ServeOptions : GeneratorOptions {
  std::string model;
  bool allow_preset = false;
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string served_name;
  std::string chat_template;  // A file to use in place of the model's own.
  std::string generation_config = "auto";
  TextOptions text;
  HttpLimits http;
  ApiOptions api{.log_requests = true, .log_activity = true};
};

// Serves until SIGINT or SIGTERM.
void run_serve(const ServeOptions& options);

}  // namespace tonic
