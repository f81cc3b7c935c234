#include "flags.h"

#include "bench/kernels.h"
#include "bench/rl.h"
#include "bench/train.h"
#include "checkpoint/presets.h"
#include "commands.h"
#include "core/console.h"
#include "train/run/settings.h"

namespace tonic {
namespace {

constexpr int kUsageStatus = 2;

constexpr const char* kExamples = R"(Examples:
  tonic train --config tiny --data stories.txt --output-dir runs/tiny
  tonic export --checkpoint runs/tiny --output-dir tiny-fp8 --quantize fp8
  tonic generate tiny-fp8 --prompt "Once upon a time"
  tonic serve tiny-fp8

`tonic COMMAND --help` describes a command.)";

constexpr const char* kTrainExamples = R"(Running the same command again resumes the run. Examples:
  tonic train --config tiny --data stories.txt --output-dir runs/tiny
  tonic train --config small --arch llama --data 'corpus/*.jsonl' --steps 2000 --output-dir runs/small
  tonic train --model runs/small --data notes/ --lr 1e-4 --output-dir runs/notes
  tonic train --model HuggingFaceTB/SmolLM2-135M-Instruct --lora 16 --data chats.jsonl --output-dir runs/chat
  tonic train --model runs/chat --objective grpo --reward number --data sums.jsonl --output-dir runs/sums)";

template <class Count>
CLI::Option* add_count(CLI::App& command, const char* flag, Count& value, const char* help,
                       Count most = ModelSpec::kMaxExtent) {
  return command.add_option(flag, value, help)
      ->check(CLI::Range(Count{1}, most).description(""))
      ->type_name("N");
}

void add_window_flags(CLI::App& command, EvalOptions& options) {
  add_count(command, "--limit", options.limit, "Take only this many documents of each source [all]");
  add_count(command, "--seq-len", options.seq_len, "Cut longer documents into windows of this [the context]");
}

// --data, how its sources are read, and how they are mixed.
void add_data_flags(CLI::App& command, DataSpec& data) {
  add_source_flags(command, data);
  add_list(command, "--weights", data.weights, "W,W,...",
           "Each source's share of the tokens [by their sizes]")
      ->delimiter(',');
}

void add_train(CLI::App& app, int& status) {
  const auto [command, options] =
      add_command<TrainOptions>(app, "train", "Train a model from scratch, fine-tune one, or post-train it",
                                [&status](const TrainOptions& chosen) { status = run_train(chosen); });
  add_text(command, "--config", options.config, "PRESET|FILE",
           "A YAML file, or start from scratch with one of " + preset_names());
  CLI::Option* arch = add_text(command, "--arch", options.arch, "FAMILY",
                               "A family, such as llama, olmo2 or mixtral [the preset's]");
  CLI::Option* tokenizer = add_text(command, "--tokenizer", options.tokenizer, "MODEL",
                                    "Use this model's tokenizer [train one on the data]");
  add_text(command, "--model", options.model, "MODEL",
           "Fine-tune this model: all its weights, or adapters with --lora")
      ->excludes(arch, tokenizer);
  add_text(command, "--teacher", options.teacher, "MODEL",
           "The model to learn from, with --objective distill");
  add_list(command, "--reward", options.rewards.built_in, "NAME",
           "With --objective grpo: exact, number, pattern=REGEX, json[=SCHEMA] or length[=TOKENS]. May be "
           "repeated");
  add_list(command, "--reward-command", options.rewards.commands, "COMMAND",
           "A program that reads a JSON line for each reply and writes its reward. May be repeated");
  add_data_flags(command, options.data);
  command.get_option("--data")->required(false);  // The YAML file may name it.
  command
      .add_option("--eval-data", options.data.eval_sources,
                  "Measure the held-out loss on this [a part of --data]")
      ->type_name("SOURCE");
  add_chat_template_flag(command, options.chat_template);
  add_text(command, "--output-dir", options.output_dir, "RUN", "The run's folder");
  add_device_flags(command, options.device);
  add_rank_flags(command, options.device, "--devices",
                 "Train on this many GPUs, or CPU processes [1, or as mpirun or srun started]");
  for (const Setting& setting : all_settings()) {
    const auto note = [&texts = options.settings, &setting](const std::string& text) {
      texts[std::string(setting.name)] = text;
    };
    const auto* choice = std::get_if<Setting::Choice>(&setting.value);
    command.add_option_function<std::string>(setting.flag(), note, std::string(setting.help))
        ->type_name(choice == nullptr         ? "N"
                    : choice->choices.empty() ? "TEXT"
                                              : std::string(choice->choices))
        ->group(setting.objectives.empty() ? "Settings" : "Post-training");
  }
  command.footer(kTrainExamples);
}

void add_export(CLI::App& app) {
  const auto [command, options] = add_command<ExportOptions>(
      app, "export", "Write a model in bf16, FP8 or integers, for transformers, vLLM or llama.cpp",
      run_export);
  add_text(command, "--checkpoint", options.checkpoint, "MODEL",
           "A model, an adapter to merge into its base, or a run: its best checkpoint if it has finished")
      ->required();
  add_text(command, "--output-dir", options.output_dir, "DIR", "A new or empty folder")->required();
  add_choice(command, "--format", options.format, {"safetensors", "gguf"},
             "A Hugging Face folder, or one GGUF file");
  std::vector<std::string> all = quantizations("safetensors");
  std::ranges::copy(quantizations("gguf"), std::back_inserter(all));
  add_choice(command, "--quantize", options.quantize, all,
             "Store the weights so. Those that begin with q are GGUF's");
  add_list(command, "--calibration", options.calibration.sources, "SOURCE",
           "Text from which to correct the rounding to integers [written by the model]");
  command
      .add_option("--max-shard-size", options.shard_bytes, "Split larger weights into files of this [5GB]")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(uint64_t{1}, uint64_t{1} << 50).description(""))
      ->type_name("SIZE");

  add_source_flags(command, options.scoring.data)
      ->required(false)
      ->description("Report the perplexity on this, before and after. As in `tonic eval`");
  add_window_flags(command, options.scoring);
  add_device_flags(command, options.scoring.device);
  command.remove_option(command.get_option("--dtype"));
  for (const char* flag : {"--text-field", "--columns", "--exclude", "--skip-bad-records", "--data-cache",
                           "--limit", "--seq-len"})
    command.get_option(flag)->needs("--data");
  command.footer(
      "Examples:\n  tonic export --checkpoint runs/tiny --output-dir tiny-bf16\n"
      "  tonic export --checkpoint runs/tiny --output-dir tiny-fp8 --quantize fp8 --data held-out.jsonl\n"
      "  tonic export --checkpoint runs/tiny --output-dir tiny-gguf --format gguf --quantize q4_k_m");
}

void add_show_data(CLI::App& app) {
  const auto [command, options] = add_command<ShowDataOptions>(
      app, "data", "Show documents as a model is trained on them, with the trained tokens marked",
      run_show_data);
  add_model_argument(command, options.model);
  add_data_flags(command, options.data);
  add_chat_template_flag(command, options.chat_template);
  add_count(command, "--limit", options.limit, "Documents to show of each source [5]");
  command.add_flag("--all", options.all, "Show every document")->excludes("--limit");
  add_count(command, "--seq-len", options.seq_len, "Tokens in a row, to which chats are split [the context]");
  CLI::Option* rows = add_count(command, "--rows", options.rows,
                                "Show a run's first rows instead, none held out", int64_t{1} << 40)
                          ->needs("--seq-len")
                          ->excludes("--limit", "--all");
  command.add_option("--seed", options.seed, "The run's seed [0]")->type_name("N");
  command.add_flag("--time", options.time, "Print how fast the rows come, and not the rows");
  for (const char* flag : {"--seed", "--weights", "--time"}) command.get_option(flag)->needs(rows);
  command.add_flag("--json", options.json, "Print token ids, a line for each document or row");
  command.footer("Example:\n  tonic data HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl");
}

void add_eval(CLI::App& app) {
  const auto [command, options] =
      add_command<EvalCommand>(app, "eval", "Measure a model's loss on some documents", run_eval);
  add_model_argument(command, options.model);
  command.add_flag("--allow-preset", options.allow_preset, "Accept a preset, with random weights, as MODEL");
  CLI::Option* against = add_text(command, "--against", options.against, "MODEL",
                                  "Compare with this model: both losses, KL divergence and top-1 agreement");
  add_source_flags(command, options.data);
  add_chat_template_flag(command, options.chat_template);
  add_window_flags(command, options);
  command.add_flag("--json", options.json, "Print the result as JSON");
  command.add_flag("--logprobs", options.logprobs, "Print each document's ids and log-probabilities instead")
      ->excludes(against);
  add_device_flags(command, options.device);
  command.footer(
      "Examples:\n  tonic eval tiny-fp8 --data held-out.jsonl --json\n  tonic eval tiny-fp8 --data "
      "held-out.jsonl --against runs/tiny");
}

void add_tokenize(CLI::App& app) {
  const auto [command, options] = add_command<TokenizeOptions>(
      app, "tokenize", "Turn standard input into a JSON array of token ids", run_tokenize);
  add_model_argument(command, options.model);
  command.add_flag("--chat", options.chat,
                   "Read {messages, tools, add_generation_prompt} and print the prompt's {text, ids}");
  command.add_flag("--allow-special-tokens", options.allow_special,
                   "With --chat, let messages spell special tokens");
  command.footer("Example:\n  printf 'Hello, world' | tonic tokenize runs/tiny");
}

void add_inspect(CLI::App& app) {
  const auto [command, options] = add_command<InspectOptions>(
      app, "inspect", "Show a model's shape, the memory that it needs and its kernels", run_inspect);
  add_model_or_preset_argument(command, options.model, options.arch);
  add_choice(command, "--pass", options.pass, {"prefill", "decode", "train"},
             "The step whose ops are listed");
  add_count(command, "--batch", options.batch, "Sequences [1]");
  add_count(command, "--seq", options.seq, "Tokens in a sequence [the context, up to 1024]");
  add_device_flags(command, options.device);
  add_count(command, "--devices", options.devices, "Also show what each of this many devices holds and sends",
            Ranks::kMost);
  command.footer(
      "Examples:\n  tonic inspect medium --pass train --batch 8 --seq 2048\n  tonic inspect xlarge --devices "
      "8");
}

void add_check(CLI::App& app) {
  const auto [command, device] = add_command<std::string>(
      app, "check", "Test the device's kernels against a reference, and for equal bits", run_check);
  device = "auto";
  add_choice(command, "--device", device, {"auto", "cpu", "cuda", "hip"},
             "What to test; auto takes a GPU if there is one");
  command.footer("A GPU is also checked by itself, the first time that it meets this build.");
}

void add_pull(CLI::App& app) {
  const auto [command, repo] = add_command<std::string>(
      app, "pull", "Download a model from the Hugging Face Hub and print its folder",
      [](const std::string& name) { print_line(pull_with_progress(name, Needs::everything).string()); });
  add_text(command, "REPO", repo, "", "OWNER/NAME or OWNER/NAME@REVISION")->required();
  command.footer("Example:\n  tonic pull HuggingFaceTB/SmolLM2-135M-Instruct");
}

void add_push(CLI::App& app) {
  const auto [command, options] = add_command<PushCommandOptions>(
      app, "push", "Upload a model, an adapter or the built kernels to the Hugging Face Hub", run_push);
  add_text(command, "DIR", options.folder, "",
           "A model's or an adapter's folder, a training run, or build/hf-kernels")
      ->required();
  add_text(command, "REPO", options.repo, "", "OWNER/NAME or OWNER/NAME@BRANCH, which is created if need be")
      ->required();
  command.add_flag("--public", options.is_public, "Create a public repository, or push to one");
  add_text(command, "--message", options.message, "TEXT", "The commit's title");
  command.add_flag("--dry-run", options.dry_run,
                   "List the files and show the model card, with no request to the Hub");
  command.footer("HF_TOKEN must allow writing. Example:\n  tonic push tiny-fp8 my-name/tiny-fp8");
}

void add_bench_kernels(CLI::App& bench) {
  const auto [command, options] = add_command<BenchKernelsOptions>(
      bench, "kernels", "Time single ops, forward and backward", run_bench_kernels);
  add_text(command, "--only", options.only, "TEXT", "Only the ops whose names contain this");
  command.add_flag("--json", options.json, "Print the results as JSON");
  add_device_flags(command, options.device);
  command.footer("Example:\n  tonic bench kernels --only attention");
}

void add_bench_train(CLI::App& bench) {
  const auto [command, options] =
      add_command<BenchTrainOptions>(bench, "train", "Time an optimizer step", run_bench_train);
  add_model_or_preset_argument(command, options.model, options.arch);
  add_count(command, "--batch", options.batch, "Sequences in a step [to suit the model and the device]");
  add_count(command, "--seq", options.seq, "Tokens in a sequence [likewise]");
  add_count(command, "--micro-batch", options.micro_batch, "Sequences in one pass [as many as fit]");
  add_count(command, "--steps", options.steps, "Steps to take the median of [20, or 7 on a CPU]");
  add_count(command, "--lora", options.lora, "Train adapters of this rank, and leave the weights frozen",
            int64_t{1024});
  add_choice(command, "--recompute", options.recompute, {"auto", "none", "full"}, "As in `tonic train`");
  add_choice(command, "--optimizer", options.optimizer, {"adamw", "muon"}, "Likewise");
  add_choice(command, "--optimizer-state", options.optimizer_state, {"f32", "bf16"}, "Likewise");
  command.add_flag("--json", options.json, "Print the result as JSON");
  command.add_flag("--profile", options.profile, "Also time each op");
  add_device_flags(command, options.device);
  command.footer("Example:\n  tonic bench train small --arch llama --batch 64 --seq 1024 --profile");
}

void add_bench_rl(CLI::App& bench) {
  const auto [command, options] =
      add_command<BenchRlOptions>(bench, "rl", "Time a step of GRPO, sampling included", run_bench_rl);
  add_model_or_preset_argument(command, options.model, options.arch);
  add_count(command, "--batch", options.batch, "Replies in a step [64]");
  add_count(command, "--group-size", options.group_size, "Replies to each prompt [8]");
  add_count(command, "--seq", options.seq, "Tokens in a prompt [64]");
  add_count(command, "--max-tokens", options.max_tokens, "Tokens in every reply [64]");
  add_count(command, "--steps", options.steps, "Steps to take the median of [3]");
  command.add_flag("--json", options.json, "Print the result as JSON");
  add_device_flags(command, options.device);
  command.footer(
      "Example:\n  tonic bench rl qwen3-0.6b --batch 256 --group-size 8 --seq 256 --max-tokens 512");
}

}  // namespace

std::vector<std::string> dtype_names() {
  std::vector<std::string> dtypes = {"auto", "f32", "bf16"};
  for (const Encoding& encoding : kNamedEncodings) dtypes.emplace_back(encoding.name());
  return dtypes;
}

void add_device_flags(CLI::App& command, DeviceOptions& flags) {
  add_choice(command, "--device", flags.device, {"auto", "cpu", "cuda", "hip", "reference"},
             "Where to run; auto takes a GPU if there is one");
  add_choice(
      command, "--dtype", flags.dtype, dtype_names(),
      "Precision; auto is as the model is stored, with bf16 for floats, and FP8 to pretrain a wide one");
  add_count(command, "--threads", flags.threads, "Threads of the CPU back end [one a core]", 1024);
  command.add_flag("--enforce-eager", flags.enforce_eager,
                   "Launch a GPU's kernels one by one, without graphs");
}

void add_rank_flags(CLI::App& command, DeviceOptions& flags, const char* count_flag, const char* help) {
  add_count(command, count_flag, flags.ranks, help, Ranks::kMost);
  add_choice(command, "--collectives", flags.collectives, {"auto", "nccl", "mpi"},
             "What joins them; auto is NCCL or RCCL where each has its own GPU");
  command
      .add_option("--rank-timeout", flags.rank_timeout_s,
                  "End the job if one of them hangs for this long [1800]")
      ->check(CLI::Range(3, 10'000'000).description(""))
      ->type_name("SECONDS");
}

CLI::Option* add_source_flags(CLI::App& command, DataSpec& data, const char* flag) {
  using Groups = std::vector<std::vector<std::string>>;
  const auto take_sources = [&command, &data](Groups groups) {
    // The flag takes every word that follows it, since the shell may have made many of a glob.
    CLI::Option* model = command.get_option_no_throw("MODEL");
    for (std::vector<std::string>& names : groups) {
      if (model != nullptr && model->empty() && names.size() > 1) {
        model->add_result(names.back())->run_callback();
        names.pop_back();
      }
      data.sources.insert(data.sources.end(), names.begin(), names.end());
      data.flag_sizes.push_back(std::ssize(names));
    }
  };
  CLI::Option* sources =
      command
          .add_option_function<Groups>(
              flag, take_sources,
              "Text, JSON, JSONL, CSV or Parquet: a file, a folder, a glob, "
              "hf://datasets/OWNER/NAME[/GLOB], oscar[:LANGUAGES], fineweb-edu or c4. May be repeated")
          ->type_name("SOURCE")
          ->required();
  add_list(command, "--text-field", data.fields, "NAME,...",
           "The field that holds the text, or one for each source [auto]")
      ->delimiter(',');
  add_list(command, "--columns", data.columns, "ROLE=FIELD,...",
           "What fields of other names are for, as in question=q,answer=a")
      ->delimiter(',');
  add_list(command, "--exclude", data.excluded, "GLOB",
           "Leave such files out of folders and globs. May be repeated");
  command.add_flag("--skip-bad-records", data.skip_bad_records,
                   "Report broken records and go on without them");
  command.add_option("--data-cache", data.cache_gib, "Disk space for what is streamed from the Hub [4]")
      ->type_name("GIB");
  add_text(command, "--chat-template-kwargs", data.template_variables, "JSON",
           R"(Variables for the chat template, such as {"enable_thinking": true})");
  CLI::Option* allow = command.add_flag_callback(
      "--allow-special-tokens", [&data] { data.special_tokens = SpecialTokens::allowed; },
      "Let any text or message spell special tokens [only a text that a chat template has written]");
  command
      .add_flag_callback(
          "--no-special-tokens", [&data] { data.special_tokens = SpecialTokens::plain; },
          "Let none spell them")
      ->excludes(allow);
  return sources;
}

void add_chat_template_flag(CLI::App& command, std::string& file) {
  add_text(command, "--chat-template", file, "FILE", "Use this template, not the model's");
}

void add_model_argument(CLI::App& command, std::string& model) {
  add_text(command, "MODEL", model, "", "A Hugging Face folder, a GGUF file, a Hub id or a training run")
      ->required();
}

void add_model_or_preset_argument(CLI::App& command, std::string& model, std::string& arch) {
  add_text(command, "MODEL", model, "",
           "A model, or random weights in the shape of a YAML configuration or of " + preset_names())
      ->required(model.empty())
      ->capture_default_str();
  add_text(command, "--arch", arch, "FAMILY", "A preset's family, such as llama, olmo2 or mixtral");
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Tonic trains, quantizes and serves language models.", "tonic");
  app.set_version_flag("--version", "tonic " TONIC_VERSION);
  app.require_subcommand(0, 1);

  int status = 0;
  add_train(app, status);
  add_export(app);
  add_eval(app);
  add_show_data(app);
  add_tokenize(app);
  add_inspect(app);
  add_check(app);
  add_pull(app);
  add_push(app);
  CLI::App& bench = *app.add_subcommand("bench", "Measure speed")->require_subcommand(1);
  add_bench_kernels(bench);
  add_bench_train(bench);
  add_bench_rl(bench);
  add_inference_commands(app, bench);
  app.footer(kExamples);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "tonic: {} (see --help)\n", error.what());
    return kUsageStatus;
  }
  if (!app.get_subcommands().empty()) return status;
  fmt::print(stderr, "{}", app.help());
  return kUsageStatus;
}

}  // namespace tonic
