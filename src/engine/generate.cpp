#include "engine/generate.h"

#include "engine/scheduler.h"

namespace tonic {

void generate(Runner& runner, Request request, const std::function<bool(const Update&)>& on_update) {
  Scheduler scheduler(runner.limits());
  scheduler.add(0, std::move(request));
  while (!scheduler.idle()) {
    for (const Update& update : scheduler.advance(runner.run(scheduler.plan()))) {
      if (!on_update(update)) return;
    }
  }
}

}  // namespace tonic
