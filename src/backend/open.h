#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ops/backend.h"

namespace tonic {

// "hip" in a build for AMD GPUs, and otherwise "cuda".
std::string gpu_kind();

// Opens the device that --device names: auto, cpu, cuda, hip or reference. "auto" takes a GPU if this build
// can use one that is present, and otherwise the CPU. Zero `threads` means one for each core.
std::unique_ptr<Backend> open_backend(std::string_view device, int threads = 0);

}  // namespace tonic
