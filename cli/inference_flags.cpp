#include <map>
#include <ranges>

#include "bench/inference.h"
#include "bench/masks.h"
#include "bench/serve.h"
#include "commands.h"
#include "flags.h"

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
  constexpr bool kIsWhole = std::is_integral_v<Number> || std::is_same_v<Number, std::optional<int32_t>>;
  command.add_option(flag, value, help)->check(objection)->type_name(kIsWhole ? "N" : "X");
}

void add_context_flag(CLI::App& command, int64_t& context) {
  add_number(command, "--max-model-len", context, "Longest prompt and reply together [the model's context]");
}

void add_step_tokens_flag(CLI::App& command, int64_t& step_tokens) {
  add_number(command, "--max-num-batched-tokens", step_tokens, "Tokens in a step [8192, or 512 on a CPU]");
}

void add_tensor_parallel_flags(CLI::App& command, DeviceOptions& flags) {
  add_rank_flags(command, flags, "--tensor-parallel-size",
                 "Divide the model among this many GPUs, or CPU processes [1]");
}

void add_special_tokens_flag(CLI::App& command, bool& allow) {
  command.add_flag("--allow-special-tokens", allow,
                   "Let messages spell special tokens, as transformers does");
}

void add_generation_config_flag(CLI::App& command, std::string& choice) {
  add_text(command, "--generation-config", choice, "NAME",
           "Sampling defaults: the model's, or with vllm none [auto]")
      ->check(CLI::IsMember({"auto", "vllm"}));
}

void add_sampling_flags(CLI::App& command, SamplingOverrides& flags,
                        const char* temperature = "the model's, or 1") {
  const std::string help = fmt::format("0 takes the likeliest token [{}]", temperature);
  add_number(command, "--temperature", flags.temperature, help.c_str(), 0, 100);
  add_number(command, "--top-p", flags.top_p, "Draw from the likeliest tokens with this much probability", 0,
             1);
  add_number(command, "--top-k", flags.top_k, "Draw from this many of the likeliest tokens", 0);
  add_number(command, "--min-p", flags.min_p,
             "Drop tokens with less than this share of the best one's probability", 0, 1);
  add_number(command, "--repetition-penalty", flags.repetition_penalty,
             "Above 1, discourages tokens already seen", 0.01, 100);
  command.add_option("--seed", flags.seed, "Make the draws repeatable")->type_name("N");
}

void add_access_flags(CLI::App& command, Access& access) {
  // No header can end in white space, such as the carriage return of a key that was read from a file.
  const auto set_keys = [&access](const std::vector<std::string>& values) {
    for (const std::string& value : values) {
      const size_t before = access.api_keys.size();
      for (std::string& line : CLI::detail::split(value, '\n')) {
        if (!CLI::detail::trim(line).empty()) access.api_keys.push_back(line);
      }
      require(access.api_keys.size() > before, "--api-key is empty");
    }
  };
  command
      .add_option_function<std::vector<std::string>>("--api-key", set_keys,
                                                     "Require this key. May be repeated, or hold one a line")
      ->type_name("KEY")
      ->allow_extra_args(false)
      ->envname("TONIC_API_KEY");
  command.add_flag("--allow-unauthenticated", access.allow_unauthenticated,
                   "Listen beyond loopback with no key");
  add_list(command, "--allowed-host", access.allowed_hosts, "NAME",
           "A name that a keyless server answers to. May be repeated");

  // CLI11 splits vLLM's JSON list, but leaves the quotes.
  const auto unquote = [](std::string origin) {
    return CLI::detail::remove_quotes(CLI::detail::trim(origin));
  };
  command
      .add_option("--allowed-origins", access.allowed_origins,
                  "A site whose pages may call the server. May be repeated")
      ->type_name("ORIGIN")
      ->allow_extra_args(true)
      ->transform(unquote);
}

void add_chat_format_flags(CLI::App& command, ServeOptions& options) {
  static const std::map<std::string, CallFormat> kParsers = {
      {"hermes", hermes_calls()}, {"llama3_json", llama_calls()}, {"openai", harmony_calls()}};
  const auto set_format = [&options](const std::string& name) { options.text.calls = kParsers.at(name); };
  add_chat_template_flag(command, options.chat_template);
  command
      .add_option_function<std::string>("--tool-call-parser", set_format,
                                        "How the model calls tools [as its template does]")
      ->check(CLI::IsMember(kParsers))
      ->type_name("NAME");
  add_generation_config_flag(command, options.generation_config);
  add_special_tokens_flag(command, options.text.allow_special_tokens);
}

void add_operation_flags(CLI::App& command, ServeOptions& options) {
  add_number(command, "--max-queue", options.api.queue.choices, "Choices running or waiting at once [4096]");
  const auto set_grace = [&options](int seconds) { options.http.grace = std::chrono::seconds(seconds); };
  command
      .add_option_function<int>("--shutdown-timeout", set_grace,
                                "Seconds that SIGTERM waits for replies [30]")
      ->check(CLI::Range(0, 86400).description(""))
      ->type_name("N");
  command.add_flag_callback(
      "--disable-log-requests", [&options] { options.api.log_requests = false; },
      "Log no line for each request");
  command.add_flag_callback(
      "--disable-log-stats", [&options] { options.api.log_activity = false; }, "Log no throughput");
}

// vLLM's names for the dtypes, and those of its flags that ask for what the server does anyway.
void accept_vllm_flags(CLI::App& command) {
  constexpr const char* kGroup = "Accepted from vLLM's command lines, and never needed";
  const std::map<std::string, std::string> dtypes = {{"bfloat16", "bf16"}, {"float32", "f32"}};
  command.get_option("--dtype")->transform(CLI::Transformer(dtypes).description(""));
  for (const char* flag : {"--enable-auto-tool-choice", "--enable-chunked-prefill", "--enable-lora",
                           "--enable-prompt-tokens-details"}) {
    command.add_flag(flag)->group(kGroup);
  }
  command.add_option("--reasoning-parser")
      ->check(CLI::IsMember({"deepseek_r1", "openai_gptoss", "qwen3"}))
      ->group(kGroup);
}

void add_engine_flags(CLI::App& command, EngineOptions& engine) {
  add_number(command, "--max-num-seqs", engine.max_sequences, "Sequences in a step [512, or 64 on a CPU]", 1,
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

void add_draft_flags(CLI::App& command, DraftOptions& draft, bool is_benchmark = false) {
  draft = {.drafter = is_benchmark ? "none" : "auto", .allows_preset = is_benchmark};
  add_text(command, "--draft", draft.drafter, "NAME",
           is_benchmark ? "Speculate with block, a random DSpark drafter, or as `serve` does [none]"
                        : "Speculate with auto, none, ngram or a model. No reply changes [auto]");
  add_number(command, "--draft-tokens", draft.tokens, "Drafts in every round [as many as pay]", 1,
             kMostDrafts);
  add_text(command, "--draft-dtype", draft.dtype, "NAME", "The drafter's --dtype [the same]")
      ->check(CLI::IsMember(dtype_names()).description(""));
}

void add_adapter_flags(CLI::App& command, AdapterSetOptions& adapters) {
  command
      .add_option("--lora-modules", adapters.modules, "Adapters of MODEL to serve beside it, by these names")
      ->type_name("NAME=PATH")
      ->allow_extra_args(true);
  add_text(command, "--lora-dir", adapters.folder, "FOLDER", "Let clients load the adapters in this folder");
  add_number(command, "--max-loras", adapters.spare_slots, "How many of those at a time [8]", 1, 256);
  add_number(command, "--max-lora-rank", adapters.most_rank, "Their highest rank [16]", 1, 1024);
}

void add_serve(CLI::App& app) {
  const auto [command, options] =
      add_command<ServeOptions>(app, "serve", "Serve a model over the OpenAI API", run_serve);
  add_model_argument(command, options.model);
  command.add_flag("--allow-preset", options.allow_preset, "Accept a preset, with random weights, as MODEL");
  add_text(command, "--host", options.host, "IP", "The address to listen on [127.0.0.1]");
  add_number(command, "--port", options.port, "0 takes a free one [8000]", 0, 65535);
  add_access_flags(command, options.api.access);
  add_text(command, "--served-model-name", options.served_name, "NAME", "[the folder's name or the Hub id]");
  add_chat_format_flags(command, options);
  add_context_flag(command, options.context);
  add_engine_flags(command, options.engine);
  add_draft_flags(command, options.draft);
  add_adapter_flags(command, options.adapters);
  add_operation_flags(command, options);
  add_device_flags(command, options.device);
  add_tensor_parallel_flags(command, options.device);
  accept_vllm_flags(command);
  command.footer("Example:\n  tonic serve tiny-fp8 --port 8000");
}

void add_generate(CLI::App& app) {
  const auto options = std::make_shared<GenerateOptions>();
  CLI::App& command =
      *app.add_subcommand("generate", "Continue a text, or answer a message or a file of them");
  add_model_argument(command, options->model);
  CLI::Option* prompt = command.add_option("--prompt", options->prompt, "The text to continue");
  CLI::Option* prompts =
      add_source_flags(command, options->prompts, "--prompts")
          ->required(false)
          ->excludes(prompt)
          ->description("Answer each line or record of this, many at once, and print a JSON line for each");
  command.add_flag("--chat", options->chat, "Take each text as a user's message");
  add_text(command, "--system", options->system, "TEXT", "A system message, for chats that have none");
  add_chat_template_flag(command, options->chat_template);
  add_number(command, "--max-tokens", options->max_tokens, "Longest continuation [256]");
  add_text(command, "--json-schema", options->json_schema, "FILE",
           "Write JSON that is valid under this schema");
  add_sampling_flags(command, options->sampling);
  add_generation_config_flag(command, options->generation_config);
  add_draft_flags(command, options->draft);
  add_device_flags(command, options->device);
  add_tensor_parallel_flags(command, options->device);
  command.footer(
      "Examples:\n  tonic generate tiny-fp8 --prompt 'Once upon a time' --temperature 0.7\n"
      "  tonic generate runs/chat --chat --prompts questions.txt > answers.jsonl");
  command.callback([options, prompt, prompts] {
    if (prompt->empty() && prompts->empty()) throw CLI::RequiredError("--prompt or --prompts");
    run_generate(*options);
  });
}

void add_chat(CLI::App& app) {
  const auto [command, options] =
      add_command<ChatCommandOptions>(app, "chat", "Talk to a model in the terminal", run_chat);
  add_model_argument(command, options.model);
  command.add_option("--system", options.system, "The system message");
  add_special_tokens_flag(command, options.allow_special_tokens);
  add_number(command, "--max-tokens", options.max_tokens, "Longest reply [1024]");
  add_context_flag(command, options.context);
  add_sampling_flags(command, options.sampling);
  add_generation_config_flag(command, options.generation_config);
  add_draft_flags(command, options.draft);
  add_device_flags(command, options.device);
  command.footer("Example:\n  tonic chat tiny-fp8 --system 'Answer in one line.'");
}

void add_bench_flags(CLI::App& command, InferenceBenchOptions& options) {
  add_model_or_preset_argument(command, options.model, options.arch);
  add_number(command, "--batch", options.batch, "Sequences [1]", 1, 4096);
  command.add_flag("--json", options.json, "Print the result as JSON");
  command.add_flag("--profile", options.profile, "Also time each op");
  add_device_flags(command, options.device);
}

void add_prefill_bench(CLI::App& bench) {
  const auto [command, options] = add_command<InferenceBenchOptions>(
      bench, "prefill", "Time prompts, up to their first token", run_prefill_bench);
  add_bench_flags(command, options);
  add_number(command, "--seq", options.length, "Tokens in each prompt [512]");
  add_step_tokens_flag(command, options.step_tokens);
  command.footer("Example:\n  tonic bench prefill llama-8b --seq 2048");
}

void add_mask_bench(CLI::App& bench) {
  const auto [command, options] =
      add_command<MaskBenchOptions>(bench, "masks", "Time the token masks of a JSON schema", run_mask_bench);
  add_model_argument(command, options.model);
  add_text(command, "--json-schema", options.json_schema, "FILE", "A schema with examples to follow")
      ->required();
  command.add_flag("--json", options.json, "Print the result as JSON");
  command.footer("Example:\n  tonic bench masks tiny-fp8 --json-schema benchmarks/order.schema.json");
}

void add_decode_bench(CLI::App& bench) {
  const auto [command, options] =
      add_command<InferenceBenchOptions>(bench, "decode", "Time a decode step", run_decode_bench);
  add_bench_flags(command, options);
  add_number(command, "--context", options.length, "Tokens already in each sequence [512]");
  add_number(command, "--adapters", options.adapters, "The sequences take turns among so many adapters [0]",
             0, 256);
  add_number(command, "--lora", options.lora_rank, "The rank of those [16]", 1, 1024);
  add_sampling_flags(command, options.sampling, "0");
  add_draft_flags(command, options.draft, /*is_benchmark=*/true);
  command.footer("Example:\n  tonic bench decode llama-8b --dtype fp8 --batch 64 --profile");
}

void add_serve_bench(CLI::App& bench) {
  const auto [command, options] =
      add_command<ServeBenchOptions>(bench, "serve", "Time a server under load", run_serve_bench);
  add_model_or_preset_argument(command, options.model, options.arch);
  CLI::Option* url =
      add_text(command, "--url", options.url, "URL", "Load this running server instead of starting one")
          ->excludes("MODEL");
  add_text(command, "--api-key", options.api_key, "KEY", "That server's key")->needs(url);
  add_number(command, "--batch,--max-concurrency", options.clients, "Clients [8]", 1, 4096);
  add_number(command, "--requests,--num-prompts", options.requests, "Requests in all [4 for each client]");
  add_number(command, "--request-rate", options.request_rate,
             "Requests a second, at random times [no pauses]", 1e-3);
  add_number(command, "--seq,--context", options.prompt_tokens, "Tokens in each prompt [128]");
  add_number(command, "--shared-prefix", options.shared_tokens, "How many of them all prompts share [0]", 0);
  add_number(command, "--max-tokens", options.reply_tokens, "Tokens in each reply [64]");
  command.add_flag("--json", options.json, "Print the result as JSON");
  const size_t load_flags = command.get_options().size();
  add_engine_flags(command, options.engine);
  add_draft_flags(command, options.draft, /*is_benchmark=*/true);
  add_device_flags(command, options.device);
  for (CLI::Option* server_flag : command.get_options() | std::views::drop(load_flags))
    server_flag->excludes(url);
  command.footer(
      "Examples:\n  tonic bench serve llama-8b --batch 64 --seq 512\n  tonic bench serve --url "
      "http://127.0.0.1:8000 --request-rate 5");
}

}  // namespace

void add_inference_commands(CLI::App& app, CLI::App& bench) {
  add_serve(app);
  add_generate(app);
  add_chat(app);
  add_prefill_bench(bench);
  add_decode_bench(bench);
  add_serve_bench(bench);
  add_mask_bench(bench);
}

}  // namespace tonic
