#pragma once

#include <future>

#include "checkpoint/safetensors.h"

namespace tonic {

// Looks for NaNs in the tensors of 16 or 32 bits, on other threads. get() throws an Error that names one.
//
// One cannot count on a NaN to reach the logits: FP8 codes, clamps and routers may turn it into a number.
std::future<void> begin_nan_check(const TensorFiles& files);

// For values on their way into a file, of which the first is the tensor's element `first`.
void require_finite(std::span<const float> values, const std::string& tensor, int64_t first);

}  // namespace tonic
