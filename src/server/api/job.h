#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "server/api/metrics.h"
#include "server/dialect/reply_writer.h"
#include "server/http/http.h"

namespace tonic {

// A client that is waiting.
struct Recipient {
  std::shared_ptr<Responder> reply;
  Dialect dialect;
  Clock::time_point arrival;
};

// A completion under way: takes the engine's updates for its choices, times them, and writes the reply.
//
// It holds tokens, never their JSON, which is up to ten times as large and slow to make. It writes one short
// piece whenever the connection has taken the one before, so other connections get their turns in between.
class Job {
 public:
  // Roughly the memory that the job and its requests take before they have any tokens.
  static int64_t initial_bytes(const Completion& completion);

  // Begins the reply, if it is streamed.
  Job(JobSpec spec, std::shared_ptr<const ServedModel> model, Recipient recipient, Metrics& metrics);
  Job(const Job&) = delete;

  const Completion& completion() const { return completion_; }
  int64_t held_bytes() const { return held_bytes_ + backlog_bytes_ + writer_->held_bytes(); }
  bool has_finished(int64_t index) const { return progress_[index].finished; }
  int64_t unfinished_choices() const { return unfinished_; }
  bool is_over() const { return is_over_; }

  // Whether its stream has fallen so far behind that the engine should wait.
  bool is_backed_up() const { return is_backed_up_; }

  // For a choice that has not finished.
  void accept(int64_t index, Update update);

  // The connection has taken all that was written.
  void on_drained();

  // Ends the reply with an error, in whatever way is still open.
  void fail(const std::exception_ptr& failure);

 private:
  struct Progress {
    bool begun = false;
    bool finished = false;
    std::optional<Clock::time_point> latest_token;
  };

  struct QueuedEvent {
    Event event;
    int64_t bytes;
  };

  int64_t bytes_of(int64_t tokens) const;
  void time_token(Progress& progress);
  bool can_write_event() const;
  void write_events(std::string& piece);
  void write_piece();

  std::shared_ptr<const ServedModel> model_;
  Completion completion_;
  std::shared_ptr<Responder> reply_;
  Dialect dialect_;
  Metrics& metrics_;
  Clock::time_point arrival_;
  std::vector<ScoredPrompt> scored_prompts_;  // None unless asked for.
  std::vector<Choice> choices_;
  std::vector<Progress> progress_;
  int64_t unfinished_;
  Usage usage_;
  int64_t held_bytes_;

  std::deque<QueuedEvent> backlog_;  // While there is text to write, it is that of the first.
  int64_t backlog_bytes_ = 0;
  LazyJson text_;
  std::unique_ptr<ReplyWriter> writer_;
  bool has_begun_ = false;
  bool awaits_connection_ = false;
  bool is_backed_up_ = false;
  bool is_over_ = false;
};

}  // namespace tonic
