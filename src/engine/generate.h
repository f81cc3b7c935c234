#pragma once

#include <functional>

#include "engine/scheduler.h"

namespace tonic {

// Runs one request on the calling thread, until it ends or `on_update` returns false. Nothing else may be
// using the runner. Throws if the request fails.
void generate(Runner& runner, Request request, const std::function<bool(const Update&)>& on_update);

// The same with an idle scheduler, whose prefix cache lasts from one call to the next.
void generate(Runner& runner, Scheduler& scheduler, Request request,
              const std::function<bool(const Update&)>& on_update);

}  // namespace tonic
