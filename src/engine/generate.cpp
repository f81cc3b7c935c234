#include "engine/generate.h"

namespace tonic {

void generate(Runner& runner, Request request, const std::function<bool(const Update&)>& on_update) {
  Scheduler scheduler(runner.limits());
  generate(runner, scheduler, std::move(request), on_update);
}

void generate(Runner& runner, Scheduler& scheduler, Request request,
              const std::function<bool(const Update&)>& on_update) {
  scheduler.add(0, std::move(request));
  while (!scheduler.idle()) {
    while (scheduler.can_plan()) runner.start(scheduler.plan());
    for (const Update& update : scheduler.advance(runner.finish())) {
      if (update.failure) std::rethrow_exception(update.failure);
      if (!on_update(update)) scheduler.cancel(0);
    }
  }
}

}  // namespace tonic
