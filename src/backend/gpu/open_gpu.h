#pragma once

// The GPU back end of this build, if TONIC_WITH_CUDA or TONIC_WITH_HIP says that there is one.

#include <array>
#include <memory>

#include "ops/backend.h"

namespace tonic {

// Whether the vendor's driver reports any GPU. False on a machine without the driver.
bool gpu_present();

// Makes a GPU this thread's current one, counting round and round those that are visible.
void select_gpu(int index);

// The current one's place on the PCI bus, which tells it from the machine's other GPUs.
std::array<char, 32> gpu_bus_address();

// This thread's current GPU, which must have compute capability 8.0 or later, or be a gfx942.
std::unique_ptr<Backend> open_gpu_backend();

// Whether a GPU's back end replays graphs: yes, unless told not to or its runtime is known to corrupt them.
bool uses_graphs(const Backend& backend);
void forgo_graphs(Backend& backend);

}  // namespace tonic
