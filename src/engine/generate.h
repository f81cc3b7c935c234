#pragma once

#include <functional>

#include "engine/scheduler.h"

namespace tonic {

// Runs one request on the calling thread, until it ends or `on_update` returns false. Nothing else may be
// using the runner. Throws if the request fails.
void generate(Runner& runner, Request request, const std::function<bool(const Update&)>& on_update);

// The same for `count` requests, which run as many at once as the runner takes, on an idle scheduler whose
// prefix cache lasts from one call to the next. An update's `request` is the index that request_of() had.
void generate(Runner& runner, Scheduler& scheduler, int64_t count,
              const std::function<Request(int64_t)>& request_of,
              const std::function<bool(const Update&)>& on_update);

}  // namespace tonic
