#pragma once

#include <memory>

#include "ops/backend.h"

namespace tonic {

// Whether the driver reports any NVIDIA GPU. False on a machine without the driver.
bool cuda_device_present();

// This thread's current GPU, which must be a Hopper.
std::unique_ptr<Backend> open_cuda_backend();

}  // namespace tonic
