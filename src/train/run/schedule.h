#pragma once

#include <cstdint>
#include <string>

#include "train/run/settings.h"

namespace tonic {

// The learning rate of a step, counted from one. Extending a run changes no rate up to the step that it had
// reached. From there the rate climbs to that of a run that was planned at the new length, and follows it.
double learning_rate(const Settings& settings, int64_t step);

// A line for the user about the latest extension.
std::string describe_extension(const Settings& settings);

}  // namespace tonic
