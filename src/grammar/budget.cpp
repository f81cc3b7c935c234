#include "grammar/budget.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace tonic {
namespace {

constexpr int64_t kStepsForASubschema = 16;
constexpr int64_t kLeastShare = 500'000;  // Or else attempts within attempts would dwindle to nothing.
constexpr auto kLastRuleToAttempt =
    static_cast<Rule>(kMaxRules / 8 * 7);  // The rest is for the reply around.

}  // namespace

void SchemaBudget::charge() {
  const int64_t before = std::exchange(charged_until_, thread_microseconds());
  rules_.spend(kStepsForASubschema + charged_until_ - before);
}

std::optional<Rule> SchemaBudget::attempt(const std::function<Rule()>& make) {
  const Rule first = rules_.next_rule();
  const int64_t steps = rules_.steps_left();
  const int64_t kept = std::clamp<int64_t>(steps - kLeastShare, 0, std::max<int64_t>(steps / 4, 0));
  rules_.allow_steps(steps - kept);
  std::optional<Rule> rule;
  try {
    rule = make();
    require(rules_.next_rule() <= std::max(first, kLastRuleToAttempt), "the schema is too large");
  } catch (const Error&) {
    rule.reset();
    rules_.drop_from(first);
  }
  rules_.allow_steps(std::max<int64_t>(rules_.steps_left(), 0) + kept);
  return rule;
}

}  // namespace tonic
