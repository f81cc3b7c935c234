#pragma once

#include <memory>
#include <vector>

#include "server/http.h"
#include "server/schema.h"

namespace tonic {

// A completion under way: takes the engine's updates for its choices, and writes the reply.
class Job {
 public:
  // Begins the reply, if it is streamed.
  Job(Completion completion, const ServedModel& model, std::shared_ptr<HttpReply> reply);
  Job(const Job&) = delete;

  const Completion& completion() const { return completion_; }

  // Returns whether the choice has finished, after which it takes no more.
  bool accept(int64_t index, Update update);

 private:
  void finish();

  Completion completion_;
  ReplySchema schema_;
  std::shared_ptr<HttpReply> reply_;
  std::vector<Choice> choices_;
  std::vector<bool> begun_;
  int64_t unfinished_;
  int64_t generated_tokens_ = 0;
};

}  // namespace tonic
