#pragma once

#include <functional>

#include "engine/runner.h"
#include "parallel/ranks.h"

namespace tonic {

// For a model that is divided among ranks, each of which calls this with its own runner. The leader calls
// use() with a runner whose steps every rank takes, and the others return when that does.
void share_steps(const Ranks& ranks, Runner& own, const std::function<void(Runner&)>& use);

}  // namespace tonic
