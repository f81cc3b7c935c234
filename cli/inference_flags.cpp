#include "inference_flags.h"

#include <memory>

#include <CLI/CLI.hpp>

#include "bench_inference.h"
#include "chat.h"
#include "generate.h"
#include "serve.h"

namespace tonic {
namespace {

// CLI::Range would let NaN through.
template <class Number>
void add_number(CLI::App& command, const char* flag, Number& value, const char* help, double lowest = 1,
                double highest = ModelSpec::kMaxExtent) {
  const auto objection = [=](const std::string& text) {
    const double number = std::strtod(text.c_str(), nullptr);
    return number >= lowest && number <= highest
               ? ""
               : fmt::format("{} is not from {} to {}", text, lowest, highest);
  };
  command.add_option(flag, value, help)->check(objection)->type_name(std::is_integral_v<Number> ? "N" : "X");
}

void add_context_flag(CLI::App& command, int64_t& context) {
  add_number(command, "--max-model-len", context, "Longest prompt and reply together [the model's context]");
}

void add_step_tokens_flag(CLI::App& command, int64_t& step_tokens) {
  add_number(command, "--max-num-batched-tokens", step_tokens, "Tokens in a step [8192, or 512 on a CPU]");
}

void add_special_tokens_flag(CLI::App& command, bool& allow) {
  command.add_flag("--allow-special-tokens", allow,
                   "Let messages spell special tokens, as transformers does");
}

void add_sampling_flags(CLI::App& command, SamplingFlags& flags) {
  const std::string help = fmt::format("0 takes the likeliest token [{}]", flags.temperature);
  add_number(command, "--temperature", flags.temperature, help.c_str(), 0, 100);
  add_number(command, "--top-p", flags.top_p, "Draw from the likeliest tokens with this much probability", 0,
             1);
  add_number(command, "--top-k", flags.top_k, "Draw from this many of the likeliest tokens", 0);
  add_number(command, "--min-p", flags.min_p,
             "Drop tokens with less than this share of the best one's probability", 0, 1);
  add_number(command, "--repetition-penalty", flags.repetition_penalty,
             "Above 1, discourages tokens already seen [1]", 0.01, 100);
  command.add_option("--seed", flags.seed, "Make the draws repeatable")->type_name("N");
}

void add_access_flags(CLI::App& command, Access& access) {
  const auto set_key = [&access](const std::string& key) { access.api_key = key; };
  command.add_option_function<std::string>("--api-key", set_key, "Require this bearer token")
      ->type_name("KEY")
      ->envname("TONIC_API_KEY");
  command.add_flag("--allow-unauthenticated", access.allow_unauthenticated,
                   "Listen beyond loopback with no key");
  command
      .add_option("--allowed-host", access.allowed_hosts,
                  "A name that a keyless server answers to. May be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
}

void add_engine_flags(CLI::App& command, EngineOptions& engine) {
  add_number(command, "--max-num-seqs", engine.max_sequences, "Sequences in a step [256, or 64 on a CPU]", 1,
             1 << 16);
  add_step_tokens_flag(command, engine.step_tokens);
  add_number(command, "--kv-cache-tokens", engine.cache_tokens, "Size of the KV cache [to suit the memory]",
             1, 1 << 30);
  add_number(command, "--gpu-memory-utilization", engine.gpu_memory_utilization,
             "Share of the GPU's free memory to fill [0.9]", 0, 1);
  const auto set_dtype = [&engine](const std::string& name) { engine.fp8_cache = name != "auto"; };
  command
      .add_option_function<std::string>("--kv-cache-dtype", set_dtype,
                                        "fp8 halves the cache, and changes replies a little [auto]")
      ->check(CLI::IsMember({"auto", "fp8", "fp8_e4m3"}));
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching", engine.prefix_cache,
                   "Reuse what earlier prompts had in common with a new one [on]");
}

void add_serve(CLI::App& app) {
  const auto options = std::make_shared<ServeOptions>();
  CLI::App& command = *app.add_subcommand("serve", "Serve a model over the OpenAI API");
  add_model_argument(command, options->model);
  command.add_option("--host", options->host, "The address to listen on [127.0.0.1]")->type_name("IP");
  add_number(command, "--port", options->port, "0 takes a free one [8000]", 0, 65535);
  add_access_flags(command, options->api.access);
  command.add_option("--served-model-name", options->served_name, "[the folder's name or the Hub id]")
      ->type_name("NAME");
  add_special_tokens_flag(command, options->allow_special_tokens);
  add_context_flag(command, options->context);
  add_engine_flags(command, options->engine);
  add_number(command, "--max-queue", options->api.max_queue, "Choices running or waiting at once [4096]");
  add_device_flags(command, options->device);
  command.footer("Example:\n  tonic serve tiny-fp8 --port 8000");
  command.callback([options] { run_serve(*options); });
}

void add_generate(CLI::App& app) {
  const auto options = std::make_shared<GenerateOptions>();
  CLI::App& command = *app.add_subcommand("generate", "Continue a text");
  add_model_argument(command, options->model);
  command.add_option("--prompt", options->prompt, "The text to continue")->required();
  add_number(command, "--max-tokens", options->max_tokens, "Longest continuation [256]");
  command.add_option("--json-schema", options->json_schema, "Write JSON that is valid under this schema")
      ->type_name("FILE");
  add_sampling_flags(command, options->sampling);
  add_device_flags(command, options->device);
  command.footer("Example:\n  tonic generate tiny-fp8 --prompt 'Once upon a time' --temperature 0.7");
  command.callback([options] { run_generate(*options); });
}

void add_chat(CLI::App& app) {
  const auto options = std::make_shared<ChatCommandOptions>();
  CLI::App& command = *app.add_subcommand("chat", "Talk to a model in the terminal");
  add_model_argument(command, options->model);
  command.add_option("--system", options->system, "The system message");
  add_special_tokens_flag(command, options->allow_special_tokens);
  add_number(command, "--max-tokens", options->max_tokens, "Longest reply [1024]");
  add_context_flag(command, options->context);
  add_sampling_flags(command, options->sampling);
  add_device_flags(command, options->device);
  command.footer("Example:\n  tonic chat tiny-fp8 --system 'Answer in one line.'");
  command.callback([options] { run_chat(*options); });
}

void add_bench_flags(CLI::App& command, InferenceBenchOptions& options) {
  add_model_or_preset_argument(command, options.model, options.arch);
  add_number(command, "--batch", options.batch, "Sequences [1]", 1, 4096);
  command.add_flag("--json", options.json, "Print the result as JSON");
  command.add_flag("--profile", options.profile, "Also time each op");
  add_device_flags(command, options.device);
}

void add_prefill_bench(CLI::App& bench) {
  const auto options = std::make_shared<InferenceBenchOptions>();
  CLI::App& command = *bench.add_subcommand("prefill", "Time prompts, up to their first token");
  add_bench_flags(command, *options);
  add_number(command, "--seq", options->length, "Tokens in each prompt [512]");
  add_step_tokens_flag(command, options->step_tokens);
  command.footer("Example:\n  tonic bench prefill llama-8b --seq 2048");
  command.callback([options] { run_prefill_bench(*options); });
}

void add_decode_bench(CLI::App& bench) {
  const auto options = std::make_shared<InferenceBenchOptions>();
  CLI::App& command = *bench.add_subcommand("decode", "Time a decode step");
  add_bench_flags(command, *options);
  add_number(command, "--context", options->length, "Tokens already in each sequence [512]");
  add_sampling_flags(command, options->sampling);
  command.footer("Example:\n  tonic bench decode llama-8b --dtype fp8 --batch 64 --profile");
  command.callback([options] { run_decode_bench(*options); });
}

}  // namespace

void add_inference_commands(CLI::App& app, CLI::App& bench) {
  add_serve(app);
  add_generate(app);
  add_chat(app);
  add_prefill_bench(bench);
  add_decode_bench(bench);
}

}  // namespace tonic
