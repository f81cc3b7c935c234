#pragma once

#include <memory>
#include <string>
#include <string_view>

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

// Throws unless the device has this much memory free. `purpose` begins the message.
void require_memory(const Backend& backend, int64_t bytes, std::string_view purpose);

}  // namespace tonic
