#pragma once

// What this process may use of the machine, within its affinity mask and its container's limits.

#include <cstdint>

namespace tonic {

// Physical cores: a second hardware thread adds nothing to kernels that already fill a core.
int usable_cores();

int64_t available_host_bytes();

}  // namespace tonic
