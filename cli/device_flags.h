#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace tonic {

// The flags of every command that runs a model.
struct DeviceFlags {
  std::string device = "auto";
  std::string dtype = "auto";
  int threads = 0;
};

// Opens the device and says on standard error which one it is.
std::unique_ptr<Backend> open_device(const DeviceFlags& flags);

}  // namespace tonic
