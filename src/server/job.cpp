#include "server/job.h"

namespace tonic {

Job::Job(Completion completion, const ServedModel& model, std::shared_ptr<HttpReply> reply)
    : completion_(std::move(completion)),
      schema_(completion_, model),
      reply_(std::move(reply)),
      begun_(completion_.choices()),
      unfinished_(completion_.choices()) {
  choices_.reserve(completion_.choices());
  for (int64_t index = 0; index < completion_.choices(); ++index) {
    choices_.emplace_back(completion_, index, model.tokenizer);
  }
  if (completion_.stream) {
    reply_->begin(
        {.content_type = "text/event-stream; charset=utf-8", .headers = {{"Cache-Control", "no-cache"}}});
  }
}

bool Job::accept(int64_t index, Update update) {
  Choice& choice = choices_[index];
  choice.accept(std::move(update));
  const bool finished = choice.delta().finish != Finish::none;

  if (completion_.stream) {
    const Delta delta = choice.take_delta();
    reply_->write(schema_.event(index, delta, !begun_[index]));
    begun_[index] = true;
    generated_tokens_ += std::ssize(delta.generated);
  } else if (finished) {
    generated_tokens_ += std::ssize(choice.delta().generated);
  }

  if (finished && --unfinished_ == 0) finish();
  return finished;
}

void Job::finish() {
  if (completion_.stream) {
    reply_->write(schema_.last_events(generated_tokens_));
    reply_->end();
  } else {
    reply_->send({.content_type = "application/json", .body = schema_.whole(choices_, generated_tokens_)});
  }
}

}  // namespace tonic
