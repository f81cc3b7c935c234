#pragma once

// A product with an epilogue is defined as the plain product followed by the ops that the epilogue stands
// for, and a Projection as its parts. That is also how a back end runs one for which it has no kernel.

#include "ops/backend.h"

namespace tonic {

bool has_epilogue(const Op& op);

// The back end's kernels for those ops in turn, with the plain product's result in the workspace.
Kernel prepare_unfused(Backend& backend, const Op& op);

}  // namespace tonic
