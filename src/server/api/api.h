#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <variant>

#include "server/api/dispatcher.h"
#include "server/api/model_list.h"
#include "server/api/routes.h"
#include "server/dialect/response_store.h"
#include "server/http/work_lanes.h"

namespace tonic {

struct ApiOptions {
  Access access;
  QueueLimits queue;

  // Of the bodies that are waiting to be parsed and tokenized, for each of three ranges of size.
  int64_t max_unparsed_bytes = 256 << 20;

  // Of the large replies, other than generated ones, that their clients have not yet read.
  int64_t max_unread_bytes = 256 << 20;

  // Of the responses that the Responses API remembers. Each key has an equal share.
  int64_t max_stored_bytes = 256 << 20;

  // Those that the runner has in its first slots. With an opener, clients may load and unload adapters.
  std::vector<std::shared_ptr<ServedModel>> adapters;
  AdapterOpener open_adapter;

  bool log_requests = false;
  bool log_activity = false;
};

// Lowers the limits on memory so that, all together, clients can make the server hold half of `free_bytes`.
void fit_to_memory(int64_t free_bytes, HttpLimits& http, ApiOptions& api);

// What the holders of one key share with each other and with nobody else.
struct Tenant {
  Tenant(int64_t number, int64_t max_stored_bytes)
      : cache_salt(fmt::format("{}:", number)), responses(max_stored_bytes) {}

  std::string cache_salt;  // Goes before a request's own. No tenant's is the beginning of another's.
  ResponseStore responses;
};

// What a POST comes to once it has been read: work for the engine, or a reply, which may be a refusal.
using ParsedRequest = std::variant<JobSpec, HttpResponse>;
ParsedRequest parse_request(const HttpRoute& route, std::string_view body, const ServedModel& model,
                            const Limits& limits, Tenant& tenant);

// OpenAI's and Anthropic's APIs over an engine. A request is parsed and tokenized on a worker, generated on
// the engine's thread and answered on the server's, which alone touches what changes here.
class Api final : public HttpService {
 public:
  // The server, runner and model outlive this. If the engine fails, HttpServer::run() throws its error.
  Api(HttpServer& server, Runner& runner, const ServedModel& model, ApiOptions options);

  std::optional<HttpResponse> screen(const HttpRequest& request) override;
  void handle(HttpRequest request, std::shared_ptr<Responder> reply) override;
  HttpResponse refusal(const HttpRequest& request, int status, std::string message) override;
  HttpHeaders headers_for(const HttpRequest& request) override;
  void record(const HttpRequest& request, int status, Seconds duration) override;

 private:
  // A request that the workers have. They know it by its number, and never touch its reply.
  struct Unparsed {
    Recipient recipient;
    std::stop_source abandoned;
  };

  Tenant& tenant_of(const HttpRequest& request);
  HttpResponse look_up(const HttpRoute& route, const HttpRequest& request);
  Json describe_model(const ServedModel& model) const;

  void prepare(const HttpRoute& route, HttpRequest request, Recipient recipient);
  ParsedRequest read(const HttpRoute& route, std::string_view body, Tenant& tenant, ModelList::Entry& model);
  HttpResponse change_adapters(Resource resource, std::string_view body);
  void answer(uint64_t number, ParsedRequest outcome, const ModelList::Entry& model = {});
  void send(HttpResponse response, const std::shared_ptr<Responder>& reply);

  HttpServer& server_;
  const Limits limits_;
  const ServedModel& model_;
  ModelList models_;
  ApiOptions options_;
  const int64_t started_;

  std::deque<Tenant> tenants_;  // One for each key, or one in all.
  Metrics metrics_;
  std::unordered_map<uint64_t, Unparsed> unparsed_;
  uint64_t next_number_ = 0;
  MemoryBudget unread_;
  Dispatcher dispatcher_;
  WorkLanes workers_;
};

}  // namespace tonic
