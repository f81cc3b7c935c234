#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/http.h"
#include "server/metrics.h"
#include "server/schema.h"

namespace tonic {

// A completion under way: takes the engine's updates for its choices, times them, and writes the reply.
class Job {
 public:
  // Begins the reply, if it is streamed.
  Job(Completion completion, const ServedModel& model, std::shared_ptr<Responder> reply, Metrics& metrics,
      Clock::time_point arrival);
  Job(const Job&) = delete;

  const Completion& completion() const { return completion_; }

  // Returns whether the choice has finished, after which it takes no more.
  bool accept(int64_t index, Update update);

 private:
  struct Progress {
    bool begun = false;
    std::optional<Clock::time_point> latest_token;
  };

  void time_token(Progress& progress);
  void finish();

  Completion completion_;
  ReplySchema schema_;
  std::shared_ptr<Responder> reply_;
  Metrics& metrics_;
  Clock::time_point arrival_;
  std::vector<Choice> choices_;
  std::vector<Progress> progress_;
  int64_t unfinished_;
  Usage usage_;
};

}  // namespace tonic
