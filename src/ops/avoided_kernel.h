#pragma once

#include "core/error.h"

namespace tonic {

// Backend::prepare() refuses an op, because its only kernel is one that it was told to avoid.
struct AvoidedKernel : Error {
  using Error::Error;
};

}  // namespace tonic
