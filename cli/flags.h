#pragma once

// What the commands' flags share. CLI11 is slow to compile, so only the files that declare flags include
// this. A subcommand runs from its callback.

#include <memory>
#include <string>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "data/data_spec.h"
#include "runtime/device.h"

namespace tonic {

// Declares a subcommand that calls run(options), and returns both, so that flags can be bound to the options.
template <class Options, class Run>
std::pair<CLI::App&, Options&> add_command(CLI::App& parent, const char* name, const char* help, Run run) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = parent.add_subcommand(name, help)->callback([options, run] { run(*options); });
  return {*command, *options};
}

inline CLI::Option* add_text(CLI::App& command, const char* flag, std::string& value, const char* type_name,
                             const std::string& help) {
  return command.add_option(flag, value, help)->type_name(type_name);
}

// A flag that takes one word each time, and may be repeated.
CLI::Option* add_list(CLI::App& command, const char* flag, auto& values, const char* type_name,
                      const char* help) {
  return command.add_option(flag, values, help)->type_name(type_name)->allow_extra_args(false);
}

inline void add_choice(CLI::App& command, const char* flag, std::string& value,
                       const std::vector<std::string>& choices, const char* help) {
  const CLI::Validator listed = CLI::IsMember(choices).description("");
  command.add_option(flag, value, help)
      ->check(listed)
      ->type_name(fmt::to_string(fmt::join(choices, "|")))
      ->capture_default_str();
}

std::vector<std::string> dtype_names();

// --device, --dtype and --threads.
void add_device_flags(CLI::App& command, DeviceOptions& flags);

// The flag that counts the ranks, and --collectives.
void add_rank_flags(CLI::App& command, DeviceOptions& flags, const char* count_flag, const char* help);

// A flag that names sources, such as --data, and the flags for how they are read.
CLI::Option* add_source_flags(CLI::App& command, DataSpec& data, const char* flag = "--data");

void add_chat_template_flag(CLI::App& command, std::string& file);

// The positional MODEL, for ModelSource::open().
void add_model_argument(CLI::App& command, std::string& model);

// The positional MODEL|PRESET and --arch, for ModelSource::open_or_preset(). Any `model` is the default.
void add_model_or_preset_argument(CLI::App& command, std::string& model, std::string& arch);

// serve, generate and chat, and bench's prefill, decode, serve and masks.
void add_inference_commands(CLI::App& app, CLI::App& bench);

}  // namespace tonic
