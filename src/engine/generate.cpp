#include "engine/generate.h"

#include <set>

namespace tonic {

void generate(Runner& runner, Request request, const std::function<bool(const Update&)>& on_update) {
  Scheduler scheduler(runner.limits());
  generate(
      runner, scheduler, 1, [&](int64_t /*index*/) { return std::move(request); }, on_update);
}

void generate(Runner& runner, Scheduler& scheduler, int64_t count,
              const std::function<Request(int64_t)>& request_of,
              const std::function<bool(const Update&)>& on_update) {
  int64_t added = 0;
  std::set<RequestId> unfinished;
  while (added < count || !scheduler.idle()) {
    for (; added < count && std::ssize(unfinished) < runner.limits().sequences; ++added) {
      scheduler.add(added, request_of(added));
      unfinished.insert(added);
    }
    while (scheduler.can_plan()) runner.start(scheduler.plan());
    for (const Update& update : scheduler.advance(runner.finish())) {
      if (update.failure) std::rethrow_exception(update.failure);
      if (!unfinished.contains(update.request)) continue;
      const bool goes_on = on_update(update);
      if (!goes_on) scheduler.cancel(update.request);
      if (!goes_on || update.finish != Finish::none) unfinished.erase(update.request);
    }
  }
}

}  // namespace tonic
