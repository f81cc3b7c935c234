#include "server/api/job.h"

#include <new>

namespace tonic {
namespace {

constexpr size_t kPieceBytes = 4 << 10;
constexpr size_t kUnchunkedBytes = 16 << 10;  // A whole reply of up to this is sent at once, with its length.
constexpr int64_t kMaxBacklogBytes = 1 << 20;

}  // namespace

int64_t Job::initial_bytes(const Completion& completion) {
  int64_t bytes = 0;
  for (const Prompt& prompt : completion.prompts)
    bytes += std::span(prompt.ids).size_bytes() + prompt.echo.size();
  return bytes * (1 + completion.choices_per_prompt);
}

Job::Job(JobSpec spec, std::shared_ptr<const ServedModel> model, Recipient recipient, Metrics& metrics)
    : model_(std::move(model)),
      completion_(std::move(spec.completion)),
      reply_(std::move(recipient.reply)),
      dialect_(recipient.dialect),
      metrics_(metrics),
      arrival_(recipient.arrival),
      progress_(completion_.choices()),
      unfinished_(completion_.choices()),
      held_bytes_(initial_bytes(completion_)),
      writer_(spec.make_writer({completion_, scored_prompts_, *model_, text_})) {
  for (const Prompt& prompt : completion_.prompts) {
    usage_.prompt_tokens += std::ssize(prompt.ids);
    if (completion_.settings.score_prompt) scored_prompts_.emplace_back(prompt, model_->tokenizer);
  }
  choices_.reserve(completion_.choices());
  for (int64_t index = 0; index < completion_.choices(); ++index) {
    choices_.emplace_back(completion_, index, model_->tokenizer);
  }
  if (completion_.stream) {
    // Without the second header, nginx would hold the events back.
    reply_->begin({.content_type = "text/event-stream; charset=utf-8",
                   .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}});
    has_begun_ = true;
  }
}

// Lists keep room to grow, so this is generous.
int64_t Job::bytes_of(int64_t tokens) const {
  constexpr int64_t kIdAndText = 24;
  const int64_t score = 2 * sizeof(PlacedToken) + sizeof(Candidate) * completion_.settings.alternatives;
  return tokens * (kIdAndText + (completion_.logprobs || completion_.settings.score_prompt ? score : 0));
}

void Job::accept(int64_t index, Update update) {
  const bool is_first_choice = index % completion_.choices_per_prompt == 0;
  if (is_first_choice && !scored_prompts_.empty()) {
    const int64_t reported = std::ssize(update.tokens);
    scored_prompts_[completion_.prompt_index(index)].take_from(update.tokens);
    held_bytes_ += bytes_of(reported - std::ssize(update.tokens));
    if (update.tokens.empty() && update.finish == Finish::none) return write_piece();
  }

  Progress& progress = progress_[index];
  const bool first = !std::exchange(progress.begun, true);
  if (first && is_first_choice) usage_.cached_tokens += update.cached_tokens;
  const int64_t tokens = std::ssize(update.tokens);
  usage_.completion_tokens += tokens;
  usage_.drafted_tokens += update.was_drafted ? tokens : 0;
  if (tokens > 0) time_token(progress);

  Choice& choice = choices_[index];
  choice.accept(std::move(update));
  const Finish ending = choice.delta().outcome.finish;
  if (completion_.stream) {
    backlog_.push_back(
        {{index, choice.take_delta(), first, usage_}, int64_t{sizeof(QueuedEvent)} + bytes_of(tokens)});
    backlog_bytes_ += backlog_.back().bytes;
    is_backed_up_ |= backlog_bytes_ > kMaxBacklogBytes && can_write_event();
  } else {
    held_bytes_ += bytes_of(tokens);
  }

  if (ending != Finish::none) {
    progress.finished = true;
    ++(ending == Finish::stop ? metrics_.stopped_choices : metrics_.cut_choices);
    metrics_.latency.observe(Clock::now() - arrival_);
    if (--unfinished_ == 0 && !completion_.stream) writer_->add_whole(choices_, usage_);
  }
  write_piece();
}

void Job::time_token(Progress& progress) {
  const Clock::time_point now = Clock::now();
  Histogram& times = progress.latest_token ? metrics_.between_tokens : metrics_.first_token;
  times.observe(now - progress.latest_token.value_or(arrival_));
  progress.latest_token = now;
}

void Job::on_drained() {
  awaits_connection_ = false;
  write_piece();
}

// A choice may begin before its prompt has been scored, and then its events wait.
bool Job::can_write_event() const {
  return !backlog_.empty() &&
         (scored_prompts_.empty() ||
          scored_prompts_[completion_.prompt_index(backlog_.front().event.index)].is_complete());
}

void Job::write_events(std::string& piece) {
  while (piece.size() < kPieceBytes && can_write_event()) {
    if (text_.empty()) writer_->add_event(backlog_.front().event);
    text_.write(piece, kPieceBytes);
    if (!text_.empty()) return;
    backlog_bytes_ -= backlog_.front().bytes;
    backlog_.pop_front();
  }
  is_backed_up_ &= can_write_event();
  if (backlog_.empty() && unfinished_ == 0) piece += writer_->last_events(usage_);
}

void Job::write_piece() {
  if (awaits_connection_) return;
  std::string piece;
  completion_.stream ? write_events(piece) : text_.write(piece, has_begun_ ? kPieceBytes : kUnchunkedBytes);
  if (piece.empty()) return;
  const bool is_last = unfinished_ == 0 && backlog_.empty() && text_.empty();
  if (is_last && !has_begun_) {
    reply_->send({.content_type = "application/json", .body = std::move(piece)});
  } else {
    if (!std::exchange(has_begun_, true)) reply_->begin({.content_type = "application/json"});
    reply_->write(piece);
    if (is_last) reply_->end();
  }
  awaits_connection_ = true;
  is_over_ = is_last;
}

void Job::fail(const std::exception_ptr& failure) try {
  is_over_ = true;
  choices_.clear();  // In case memory has run out.
  const ApiError error = as_failure(failure);
  if (!has_begun_) return reply_->send(error_response(error, dialect_));
  if (!completion_.stream || !text_.empty()) return reply_->abort();
  reply_->write(writer_->error_events(error));
  reply_->end();
} catch (const std::bad_alloc&) {
  reply_->abort();
}

}  // namespace tonic
