#pragma once

// The GPU back end of this build, if TONIC_WITH_CUDA or TONIC_WITH_HIP says that there is one.

#include <memory>

#include "ops/backend.h"

namespace tonic {

// Whether the vendor's driver reports any GPU. False on a machine without the driver.
bool gpu_present();

// This thread's current GPU, which must be a Hopper or a gfx942.
std::unique_ptr<Backend> open_gpu_backend();

}  // namespace tonic
