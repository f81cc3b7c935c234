#pragma once

#include <memory>
#include <unordered_map>
#include <variant>

#include "server/api/dispatcher.h"
#include "server/api/routes.h"
#include "server/http/work_lanes.h"

namespace tonic {

struct ApiOptions {
  Access access;
  QueueLimits queue;

  // Of the bodies that are waiting to be parsed and tokenized, for each of three ranges of size.
  int64_t max_unparsed_bytes = 256 << 20;

  // Of the large replies from /tokenize and /detokenize that their clients have not yet read.
  int64_t max_unread_bytes = 256 << 20;

  bool log_requests = false;
  bool log_activity = false;
};

// Lowers the limits on memory so that, all together, clients can make the server hold half of `free_bytes`.
void fit_to_memory(int64_t free_bytes, HttpLimits& http, ApiOptions& api);

// What a POST comes to once it has been read: work for the engine, or a reply, which may be a refusal.
using ParsedRequest = std::variant<Completion, HttpResponse>;
ParsedRequest parse_request(Resource resource, std::string_view body, const ServedModel& model,
                            const Limits& limits);

// OpenAI's API over an engine. A request is parsed and tokenized on a worker, generated on the engine's
// thread and answered on the server's, which alone touches what changes here.
class Api final : public HttpService {
 public:
  // The server, runner and model outlive this. If the engine fails, HttpServer::run() throws its error.
  Api(HttpServer& server, Runner& runner, const ServedModel& model, ApiOptions options);

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(HttpRequest request, std::shared_ptr<Responder> reply) override;
  HttpResponse refusal(int status, std::string message) override;
  HttpHeaders headers_for(const HttpRequest& request) override;
  void record(const HttpRequest& request, int status, Seconds duration) override;

 private:
  // A request that the workers have. They know it by its number, and never touch its reply.
  struct Unparsed {
    std::shared_ptr<Responder> reply;
    Clock::time_point arrival;
    std::stop_source abandoned;
  };

  HttpResponse get(const HttpRoute& route, std::string_view path) const;
  Json describe_model() const;

  void prepare(Resource resource, std::string body, std::shared_ptr<Responder> reply);
  void answer(uint64_t number, ParsedRequest outcome);

  HttpServer& server_;
  const Limits limits_;
  const ServedModel& model_;
  const ApiOptions options_;
  const int64_t started_;

  Metrics metrics_;
  std::unordered_map<uint64_t, Unparsed> unparsed_;
  uint64_t next_number_ = 0;
  MemoryBudget unread_;
  Dispatcher dispatcher_;
  WorkLanes workers_;
};

}  // namespace tonic
