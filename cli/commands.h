#pragma once

// The commands, apart from their flags. Each calls src/runtime and prints what it gives, and fails by
// throwing an Error.

#include <string>

#include "runtime/export.h"
#include "runtime/train.h"

namespace tonic {

// Parses the arguments, runs the command and returns the exit status.
int run_command_line(int argc, char** argv);

// Returns the exit status, which is that of a signal if one ended the run.
int run_train(const TrainOptions& options);

void run_export(const ExportOptions& options);

struct EvalCommand : EvalOptions {
  std::string model;
  std::string against;  // A model to compare it with.
  bool allow_preset = false;
  bool json = false;
  bool logprobs = false;
};

void run_eval(const EvalCommand& options);

struct ShowDataOptions {
  std::string model;
  DataSpec data;
  std::string chat_template;  // A file.
  int64_t limit = 5;
  bool all = false;
  int64_t rows = 0;     // Zero means documents.
  int64_t seq_len = 0;  // Zero means the model's context.
  uint64_t seed = 0;
  bool time = false;
  bool json = false;
};

void run_show_data(const ShowDataOptions& options);

struct TokenizeOptions {
  std::string model;
  bool chat = false;
  bool allow_special = false;
};

void run_tokenize(const TokenizeOptions& options);

struct InspectOptions {
  std::string model;
  std::string arch;
  std::string pass = "prefill";  // Or "decode" or "train".
  int64_t batch = 1;
  int64_t seq = 0;  // Zero means the model's context, up to 1,024.
  int devices = 1;
  DeviceOptions device;
};

// Plans everything and allocates nothing, so it works for models that do not fit.
void run_inspect(const InspectOptions& options);

struct PushCommandOptions {
  std::string folder;
  std::string repo;
  std::string message = "Upload with Tonic";
  bool is_public = false;
  bool dry_run = false;
};

void run_push(const PushCommandOptions& options);

}  // namespace tonic
