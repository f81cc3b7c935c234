#pragma once

// The command line. CLI11 is slow to compile, so each command is a plain struct of options and a run function
// in a file of its own, and only the files that declare flags include the library. A subcommand runs from its
// callback, and fails by throwing an Error.

#include <string>

#include "data/data_spec.h"
#include "device_flags.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace tonic {

// Parses the arguments, runs the command and returns the exit status.
int run_command_line(int argc, char** argv);

// --device, --dtype and --threads.
void add_device_flags(CLI::App& command, DeviceFlags& flags);

// The flag that counts the ranks, and --collectives.
void add_rank_flags(CLI::App& command, DeviceFlags& flags, const char* count_flag, const char* help);

// A flag that names sources, such as --data, and the flags for how they are read.
CLI::Option* add_source_flags(CLI::App& command, DataSpec& data, const char* flag = "--data");

void add_chat_template_flag(CLI::App& command, std::string& file);

// The positional MODEL, for ModelSource::open().
void add_model_argument(CLI::App& command, std::string& model);

// The positional MODEL|PRESET and --arch, for ModelSource::open_or_preset(). A `model` that is not empty is
// the default.
void add_model_or_preset_argument(CLI::App& command, std::string& model, std::string& arch);

}  // namespace tonic
