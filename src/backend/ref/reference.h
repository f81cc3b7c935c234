#pragma once

#include <memory>

#include "ops/backend.h"

namespace tonic {

// The definition of every op, as plain loops in float64: the oracle for the other back ends. It takes tensors
// of any dtype, and rounds only when it stores.
std::unique_ptr<Backend> open_reference_backend();

}  // namespace tonic
