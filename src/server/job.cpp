#include "server/job.h"

namespace tonic {

Job::Job(Completion completion, const ServedModel& model, std::shared_ptr<Responder> reply, Metrics& metrics,
         Clock::time_point arrival)
    : completion_(std::move(completion)),
      schema_(completion_, model),
      reply_(std::move(reply)),
      metrics_(metrics),
      arrival_(arrival),
      progress_(completion_.choices()),
      unfinished_(completion_.choices()) {
  for (const Prompt& prompt : completion_.prompts) usage_.prompt_tokens += std::ssize(prompt.ids);
  choices_.reserve(completion_.choices());
  for (int64_t index = 0; index < completion_.choices(); ++index) {
    choices_.emplace_back(completion_, index, model.tokenizer);
  }
  if (completion_.stream) {
    // Without the second header, nginx would hold the events back.
    reply_->begin({.content_type = "text/event-stream; charset=utf-8",
                   .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}});
  }
}

bool Job::accept(int64_t index, Update update) {
  Choice& choice = choices_[index];
  const bool first = !std::exchange(progress_[index].begun, true);
  if (first && index % completion_.choices_per_prompt == 0) usage_.cached_tokens += update.cached_tokens;

  const int64_t earlier_tokens = choice.generated_tokens();
  choice.accept(std::move(update));
  usage_.completion_tokens += choice.generated_tokens() - earlier_tokens;
  if (choice.generated_tokens() > earlier_tokens) time_token(progress_[index]);

  const Finish ending = choice.delta().finish;
  if (completion_.stream) reply_->write(schema_.event(index, choice.take_delta(), first, usage_));
  if (ending == Finish::none) return false;
  ++(ending == Finish::stop ? metrics_.stopped_choices : metrics_.cut_choices);
  metrics_.latency.observe(Clock::now() - arrival_);
  if (--unfinished_ == 0) finish();
  return true;
}

void Job::time_token(Progress& progress) {
  const Clock::time_point now = Clock::now();
  Histogram& times = progress.latest_token ? metrics_.between_tokens : metrics_.first_token;
  times.observe(now - progress.latest_token.value_or(arrival_));
  progress.latest_token = now;
}

void Job::finish() {
  if (completion_.stream) {
    reply_->write(schema_.last_events(usage_));
    reply_->end();
  } else {
    reply_->send({.content_type = "application/json", .body = schema_.whole(choices_, usage_)});
  }
}

}  // namespace tonic
