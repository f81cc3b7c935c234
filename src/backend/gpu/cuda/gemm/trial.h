#pragma once

// Tries whether two kernels sum a product in the same order, by running both on random numbers.

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// A small product with the depth, dtypes, scales and bias of a dense one. Its tensors have no memory.
Linear trial_like(const Linear& op);

// Both kernels are bound to the trial, which has memory only during the call. It waits for the device.
bool give_same_bits(const Device& device, const Linear& trial, const Kernel& first, const Kernel& second);

}  // namespace tonic::gpu
