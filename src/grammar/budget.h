#pragma once

#include <functional>
#include <limits>
#include <optional>

#include "core/interruption.h"
#include "grammar/rules.h"

namespace tonic {

// The work and the room that compiling a schema may take.
class SchemaBudget {
 public:
  explicit SchemaBudget(Rules& rules) : rules_(rules) {}

  // The cost of looking things up in a schema has too many terms to count, so it is measured: a step for each
  // microsecond of this thread's time.
  void charge();

  // Gives `make` most of the steps that are left, so that one hopeless part does not starve the others. If it
  // throws an Error or leaves the table too full, the rules that it made are dropped.
  std::optional<Rule> attempt(const std::function<Rule()>& make);

  // For the few rules that must be made however few steps are left.
  auto free_of_charge(auto make) {
    const int64_t steps = rules_.steps_left();
    rules_.allow_steps(std::numeric_limits<int64_t>::max());
    auto made = make();
    rules_.allow_steps(steps);
    return made;
  }

 private:
  Rules& rules_;
  int64_t charged_until_ = thread_microseconds();
};

}  // namespace tonic
