#pragma once

#include <functional>

#include "runtime/device.h"

namespace tonic {

// Runs `body` on each of the ranks that the flags ask for, and returns its exit status. If they have yet to
// be started, this process starts them, and ends when they do.
int run_on_ranks(const DeviceOptions& flags, const std::function<int(const Ranks&)>& body);

}  // namespace tonic
