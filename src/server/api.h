#pragma once

#include <memory>
#include <unordered_map>
#include <variant>

#include "engine/engine_thread.h"
#include "server/completion.h"
#include "server/metrics.h"
#include "server/routes.h"

namespace tonic {

class Job;

struct ApiOptions {
  Access access;

  // The most choices that may be running or waiting at once.
  int64_t max_queue = 4096;

  // Of all the bodies that are waiting to be parsed and tokenized.
  int64_t max_unparsed_bytes = 256 << 20;

  // Of the grammars of all the requests that are running or waiting.
  int64_t max_grammar_bytes = 1 << 30;

  bool log_requests = false;
  bool log_activity = false;
};

// What a POST comes to once it has been read: work for the engine, or a reply, which may be a refusal.
using ParsedRequest = std::variant<Completion, HttpResponse>;
ParsedRequest parse_request(Resource resource, std::string_view body, const ServedModel& model,
                            const Limits& limits);

// OpenAI's API over an engine. A request is parsed and tokenized on a worker, generated on the engine's
// thread and answered on the server's, which alone touches what changes here.
class Api final : public HttpService {
 public:
  // The server, the runner and the model outlive this. If the engine fails, HttpServer::run() throws its
  // error.
  Api(HttpServer& server, Runner& runner, const ServedModel& model, ApiOptions options);

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(HttpRequest request, std::shared_ptr<Responder> reply) override;
  HttpResponse refusal(int status, std::string message) override;
  HttpHeaders headers_for(const HttpRequest& request) override;
  void record(const HttpRequest& request, int status, Seconds duration) override;

 private:
  struct RunningChoice {
    std::shared_ptr<Job> job;
    int64_t index;
  };

  struct HeldGrammar {
    std::weak_ptr<const Grammar> grammar;
    int64_t bytes;
  };

  HttpResponse get(const HttpRoute& route, std::string_view path) const;
  Json describe_model() const;

  void prepare(Resource resource, std::string body, std::shared_ptr<Responder> reply);
  void start(Completion completion, const std::shared_ptr<Responder>& reply, Clock::time_point arrival);
  bool admit(const std::shared_ptr<const Grammar>& grammar);
  void deliver(Update update);
  bool cancel(RequestId id);

  // On the engine's thread.
  void on_updates();
  void on_failure(std::exception_ptr failure);

  HttpServer& server_;
  const Limits limits_;
  const ServedModel& model_;
  const ApiOptions options_;
  const int64_t started_;

  Metrics metrics_;
  int64_t unparsed_bytes_ = 0;
  std::unordered_map<RequestId, RunningChoice> running_;
  std::vector<HeldGrammar> grammars_;
  RequestId next_id_ = 0;
  EngineThread engine_;
};

}  // namespace tonic
