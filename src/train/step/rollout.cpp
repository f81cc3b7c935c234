#include "train/step/rollout.h"

#include "engine/generate.h"

namespace tonic {

void Rollout::add(int32_t token, float logprob) {
  tokens.push_back(token);
  targets.push_back(token);
  logprobs.push_back(logprob);
}

std::string Rollout::text(const Tokenizer& tokenizer) const {
  return tokenizer.decode(reply().first(logprobs.size() - (is_truncated ? 0 : 1)),
                          {.skip_special = true, .continuation = true});
}

std::vector<Rollout> roll_out(Runner& runner, std::span<const Request> requests, const RolloutSink& on_end) {
  std::vector<Rollout> rollouts;
  for (const Request& request : requests) {
    check(request, runner.limits());
    rollouts.emplace_back(request.prompt);
  }
  Scheduler scheduler(runner.limits());
  const auto request_of = [&](int64_t index) { return requests[index]; };
  generate(runner, scheduler, std::ssize(requests), request_of, [&](const Update& update) {
    Rollout& rollout = rollouts[update.request];
    for (const Token& token : update.tokens) rollout.add(token.id, token.logprob);
    rollout.is_truncated = update.finish == Finish::length;
    if (update.finish != Finish::none && on_end) on_end(static_cast<int64_t>(update.request), rollout);
    return true;
  });
  return rollouts;
}

}  // namespace tonic
