#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "ops/backend.h"
#include "program/program.h"

namespace tonic {

enum class Recompute : uint8_t {
  none,
  full,  // Keep only each segment's inputs, and run the segment again just ahead of its backward ops.
};

// The gradient of each value, which is known by its Storage.
using Gradients = std::unordered_map<const Storage*, Tensor>;

// Appends the backward pass of the program's segments. `gradients` holds the accumulator of every parameter
// that is trained, and the gradient of each value that the loss takes from them. Other parameters are frozen.
// It leaves ops for drop_unused_ops() to remove.
void append_backward(Program& program, Gradients gradients, Recompute recompute, const DeviceInfo& device);

// Calls emit() with wide copies in place of the accumulators of `parameters` that are bf16, and rounds them
// back afterwards. So few kernels need a form that adds to bf16.
void with_wide_gradients(Program& program, Gradients& gradients, const std::vector<Tensor>& parameters,
                         const std::function<void()>& emit);

}  // namespace tonic
