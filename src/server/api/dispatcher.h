#pragma once

#include <map>
#include <memory>

#include "engine/engine_thread.h"
#include "server/api/job.h"
#include "server/http/memory_budget.h"

namespace tonic {

struct QueueLimits {
  int64_t choices = 4096;           // Running or waiting at once.
  int64_t grammar_bytes = 1 << 30;  // Of all their grammars.
  int64_t token_bytes = 4LL << 30;  // Of all their prompts, and of the tokens that are not yet sent.
};

// Runs completions on the engine and routes its updates to their jobs, within the limits. Whatever goes wrong
// with one job ends that one alone. For the server's thread.
class Dispatcher {
 public:
  // All that it is given outlives it. If the engine fails, HttpServer::run() throws its error.
  Dispatcher(HttpServer& server, Runner& runner, const QueueLimits& limits, Metrics& metrics);

  // Throws an ApiError if there is no room for it.
  void start(JobSpec&& spec, const std::shared_ptr<const ServedModel>& model, const Recipient& recipient);

  // Any thread may call this one. See EngineThread::call().
  void call_on_engine(std::function<void()> task) { engine_.call(std::move(task)); }

  EngineCounters counters() const { return engine_.counters(); }

 private:
  // By the id of the first choice, which is also that of the engine's group.
  using Jobs = std::map<GroupId, Job>;

  void admit(const Completion& completion);
  void deliver(Update update);
  void attend(GroupId id, const std::function<void(Job&)>& action);
  void fail(GroupId id, const std::exception_ptr& failure);
  void drop(GroupId id);

  // On the engine's thread.
  void on_updates();
  void on_restart();
  void on_failure(std::exception_ptr failure);

  HttpServer& server_;
  const QueueLimits limits_;
  Metrics& metrics_;

  Jobs jobs_;
  RequestId next_id_ = 0;
  int64_t choices_ = 0;  // That have not finished.
  int64_t token_bytes_ = 0;
  MemoryBudget grammars_;
  EngineThread engine_;
};

}  // namespace tonic
