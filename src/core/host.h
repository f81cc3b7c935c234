#pragma once

// What this process may use of the machine, within its affinity mask, its cgroups' limits and its rlimits.

#include <cstdint>
#include <filesystem>

namespace tonic {

// Physical cores: a second hardware thread adds nothing to kernels that already fill a core.
int usable_cores();

int64_t available_host_bytes();

// What is left under `ulimit -v`, which counts mapped files too.
int64_t available_address_bytes();

// Under that limit, makes all threads share one heap, where each would otherwise reserve 64 MiB of it. Call
// this before starting any.
void conserve_address_space();

// The program or the shared library that this code is part of.
std::filesystem::path own_binary();

}  // namespace tonic
