#pragma once

// Where a step is a single pass, a gradient need not be added to. That saves reading it, and until it is
// written its memory can hold activations, which are at their peak just then.

#include <vector>

#include "program/program.h"

namespace tonic {

// For a program whose gradients start as zeros: each product that is the first to touch one overwrites it.
Program overwriting_gradients(Program program);

// A tensor that is not a temporary, but whose contents do not matter before an op overwrites them.
struct IdleTensor {
  Tensor tensor;
  size_t until;  // That op's index.
};

// `ops` are the program's, fused or not.
std::vector<IdleTensor> idle_tensors(const Program& program, const std::vector<Op>& ops);

}  // namespace tonic
