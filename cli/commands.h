#pragma once

// The commands, apart from their flags. Each calls src/runtime and prints what it gives, and fails by
// throwing an Error.

#include <functional>
#include <string>

#include "runtime/export.h"
#include "runtime/prompts.h"
#include "runtime/train.h"
#include "server/api/api.h"

namespace tonic {

// Parses the arguments, runs the command and returns the exit status.
int run_command_line(int argc, char** argv);

// Runs `body` on each of the ranks that the flags ask for, and returns its exit status. If they have yet to
// be started, this process starts them, and ends when they do.
int run_on_ranks(const DeviceOptions& flags, const std::function<int(const Ranks&)>& body);

// Returns the exit status, which is that of a signal if one ended the run.
int run_train(const TrainOptions& options);

void run_export(const ExportOptions& options);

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
void run_serve(ServeOptions options);

struct GenerateOptions : PromptOptions {
  std::string model;
  DeviceOptions device;
  DraftOptions draft;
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

struct ChatCommandOptions {
  std::string model;
  DeviceOptions device;
  DraftOptions draft;
  std::string system;
  bool allow_special_tokens = false;
  int64_t max_tokens = 1024;
  int64_t context = 0;
  std::string generation_config = "auto";
  SamplingOverrides sampling;
};

// Takes each line of standard input as a user's turn, until it ends.
void run_chat(const ChatCommandOptions& options);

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

// Fails if a kernel is wrong, even one that another can replace.
void run_check(const std::string& device);

struct PushCommandOptions {
  std::string folder;
  std::string repo;
  std::string message = "Upload with Tonic";
  bool is_public = false;
  bool dry_run = false;
};

void run_push(const PushCommandOptions& options);

}  // namespace tonic
