#include "server/api.h"

#include <ctime>

#include <nlohmann/json.hpp>

#include "grammar/grammar.h"
#include "server/job.h"
#include "server/log.h"
#include "server/page.h"
#include "server/tokenization.h"

namespace tonic {

ParsedRequest parse_request(Resource resource, std::string_view body, const ServedModel& model,
                            const Limits& limits) {
  try {
    if (resource == Resource::tokenize) return tokenize(body, model, limits);
    if (resource == Resource::detokenize) return detokenize(body, model, limits);
    return parse_completion(resource == Resource::completions ? Endpoint::text : Endpoint::chat, body, model,
                            limits);
  } catch (const ApiError& error) {
    return error_response(error);
  } catch (const Error& error) {
    return error_response({400, error.what()});
  } catch (const std::exception& error) {
    return error_response({500, error.what()});
  }
}

Api::Api(HttpServer& server, Runner& runner, const ServedModel& model, ApiOptions options)
    : server_(server),
      limits_(runner.limits()),
      model_(model),
      options_(std::move(options)),
      started_(std::time(nullptr)),
      engine_(runner, {.on_updates = std::bind_front(&Api::on_updates, this),
                       .on_failure = std::bind_front(&Api::on_failure, this)}) {
  if (!options_.log_activity) return;
  static constexpr std::chrono::seconds kInterval(10);
  server_.every(kInterval, [this, before = EngineCounters{}]() mutable {
    const EngineCounters now = engine_.counters();
    log_activity(std::exchange(before, now), now, kInterval);
  });
}

// A browser's preflight request never carries the key.
std::optional<HttpResponse> Api::screen(const HttpRequest& request) {
  const HttpRoute& route = route_of(request.path);
  const bool is_preflight = request.method == "OPTIONS" && !request.origin.empty();
  if (const auto objection =
          objection_to(options_.access, request, is_preflight ? Guard::origin : route.guard)) {
    return error_response(*objection);
  }
  if (is_preflight) return HttpResponse{.content_type = "text/plain"};
  if (route.resource == Resource::nothing) {
    const bool lacks_version = route_of("/v1" + request.path).resource != Resource::nothing;
    return refusal(404, fmt::format("there is nothing at {}{}", request.path,
                                    lacks_version ? ": the API's base URL ends in /v1" : ""));
  }
  if (request.method == route.method || (request.method == "HEAD" && route.method == "GET"))
    return std::nullopt;
  HttpResponse response = refusal(405, fmt::format("{} takes {}", route.path, route.method));
  response.headers.emplace_back("Allow", route.method);
  return response;
}

void Api::handle(HttpRequest request, std::shared_ptr<Responder> reply) {
  const HttpRoute& route = route_of(request.path);
  if (route.method == "POST") return prepare(route.resource, std::move(request.body), std::move(reply));
  try {
    reply->send(get(route, request.path));
  } catch (const ApiError& error) {
    reply->send(error_response(error));
  }
}

HttpResponse Api::refusal(int status, std::string message) { return error_response({status, message}); }

HttpHeaders Api::headers_for(const HttpRequest& request) {
  return cross_origin_headers(options_.access, request);
}

void Api::record(const HttpRequest& request, int status, Seconds duration) {
  const HttpRoute& route = route_of(request.path);
  ++metrics_.responses[{route.path, status}];
  if (options_.log_requests && !(route.polled && status == 200)) log_request(route.path, status, duration);
}

HttpResponse Api::get(const HttpRoute& route, std::string_view path) const {
  switch (route.resource) {
    case Resource::models:
      return json_response({{"object", "list"}, {"data", Json::array({describe_model()})}});
    case Resource::model:
      check_model_name(wildcard_of(route, path), model_);
      return json_response(describe_model());
    case Resource::metrics:
      return metrics_response(metrics_, engine_.counters(), model_.name);
    case Resource::page:
      return page_response(PageFile::html);
    case Resource::page_style:
      return page_response(PageFile::css);
    case Resource::page_script:
      return page_response(PageFile::script);
    default:
      return json_response({{"status", "ok"}});
  }
}

Json Api::describe_model() const {
  return {{"id", model_.name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "tonic"},
          {"max_model_len", limits_.context},
          {"has_chat_template", model_.chat_template.has_value()}};
}

// The reply is moved from task to task, so that the server's thread is the one to destroy it.
void Api::prepare(Resource resource, std::string body, std::shared_ptr<Responder> reply) {
  const int64_t bytes = std::ssize(body);
  if (unparsed_bytes_ + bytes > options_.max_unparsed_bytes) {
    reply->send(refusal(503, "too much text is waiting to be tokenized"));
    return;
  }
  unparsed_bytes_ += bytes;
  const Clock::time_point arrival = Clock::now();
  server_.offload([this, resource, bytes, arrival, body = std::move(body),
                   reply = std::move(reply)]() mutable {
    ParsedRequest outcome = parse_request(resource, body, model_, limits_);
    server_.post([this, bytes, arrival, outcome = std::move(outcome), reply = std::move(reply)]() mutable {
      unparsed_bytes_ -= bytes;
      if (auto* completion = std::get_if<Completion>(&outcome)) {
        start(std::move(*completion), reply, arrival);
      } else {
        reply->send(std::get<HttpResponse>(std::move(outcome)));
      }
    });
  });
}

void Api::start(Completion completion, const std::shared_ptr<Responder>& reply, Clock::time_point arrival) {
  if (reply->abandoned()) return;
  const int64_t choices = completion.choices();
  if (std::ssize(running_) + choices > options_.max_queue) {
    reply->send(refusal(choices > options_.max_queue ? 400 : 503,
                        fmt::format("the queue holds {} of at most {} choices, and cannot take {} more",
                                    running_.size(), options_.max_queue, choices)));
    return;
  }
  if (completion.settings.grammar && !admit(completion.settings.grammar)) {
    reply->send(refusal(503, "the schemas of the requests in the queue take up too much memory"));
    return;
  }

  const auto job = std::make_shared<Job>(std::move(completion), model_, reply, metrics_, arrival);
  const RequestId first = next_id_;
  for (int64_t index = 0; index < choices; ++index, ++next_id_) {
    running_[next_id_] = {job, index};
    engine_.add(next_id_, job->completion().request_for(index));
  }
  reply->on_abandoned([this, first, end = next_id_] {
    for (RequestId id = first; id < end; ++id) metrics_.cancelled_choices += cancel(id) ? 1 : 0;
  });
}

// Counts the grammar for as long as it lives, unless there is no room for it beside the others.
bool Api::admit(const std::shared_ptr<const Grammar>& grammar) {
  std::erase_if(grammars_, [](const HeldGrammar& held) { return held.grammar.expired(); });
  const int64_t bytes = grammar->bytes();
  int64_t total = bytes;
  for (const HeldGrammar& held : grammars_) total += held.bytes;
  if (total > options_.max_grammar_bytes && !grammars_.empty()) return false;
  grammars_.push_back({grammar, bytes});
  return true;
}

void Api::on_updates() {
  server_.post([this] {
    for (Update& update : engine_.take_updates()) deliver(std::move(update));
  });
}

void Api::on_failure(std::exception_ptr failure) {
  server_.post([failure = std::move(failure)] { std::rethrow_exception(failure); });
}

void Api::deliver(Update update) {
  const RequestId id = update.request;
  const auto found = running_.find(id);
  if (found == running_.end()) return;
  const auto& [job, index] = found->second;
  if (job->accept(index, std::move(update))) cancel(id);  // After a stop string, the engine would go on.
}

// Returns whether the choice was still running.
bool Api::cancel(RequestId id) {
  if (running_.erase(id) == 0) return false;
  engine_.cancel(id);
  return true;
}

}  // namespace tonic
