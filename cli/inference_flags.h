#pragma once

#include "flags.h"

namespace tonic {

// serve, generate and chat, and bench's prefill, decode, serve and masks.
void add_inference_commands(CLI::App& app, CLI::App& bench);

}  // namespace tonic
