#include "server/api/api.h"

#include <algorithm>
#include <ctime>

#include <nlohmann/json.hpp>

#include "chat/parameters.h"
#include "server/api/page.h"
#include "server/api/tokenization.h"
#include "server/http/log.h"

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
  } catch (const ParameterError& error) {
    return error_response(ApiError(400, error.what(), error.name));
  } catch (const Error& error) {
    return error_response(ApiError(400, error.what()));
  } catch (const std::exception&) {
    return error_response(std::current_exception());
  }
}

void fit_to_memory(int64_t free_bytes, HttpLimits& http, ApiOptions& api) {
  const auto fit = [&](int64_t& limit, int64_t parts_of_32) {
    limit = std::min(limit, std::max(free_bytes / 32 * parts_of_32, http.body_bytes));
  };
  fit(http.arriving_bytes, 2);
  fit(api.max_unparsed_bytes, 2);  // Three times.
  fit(api.max_unread_bytes, 2);
  fit(api.queue.grammar_bytes, 2);
  fit(api.queue.token_bytes, 4);
}

Api::Api(HttpServer& server, Runner& runner, const ServedModel& model, ApiOptions options)
    : server_(server),
      limits_(runner.limits()),
      model_(model),
      options_(std::move(options)),
      started_(std::time(nullptr)),
      unread_(options_.max_unread_bytes),
      dispatcher_(server, runner, model, options_.queue, metrics_),
      workers_(options_.max_unparsed_bytes) {
  if (!options_.log_activity) return;
  static constexpr std::chrono::seconds kInterval(10);
  server_.every(kInterval, [this, before = EngineCounters{}]() mutable {
    const EngineCounters now = dispatcher_.counters();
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

HttpResponse Api::refusal(int status, std::string message) {
  return error_response(ApiError(status, message));
}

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
      return metrics_response(metrics_, dispatcher_.counters(), model_.name);
    case Resource::page:
      return page_response(path);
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

void Api::prepare(Resource resource, std::string body, std::shared_ptr<Responder> reply) {
  const uint64_t number = next_number_++;
  Unparsed& request = unparsed_[number] = {std::move(reply), Clock::now()};
  request.reply->on_abandoned(
      [this, number] { unparsed_.extract(number).mapped().abandoned.request_stop(); });

  const int64_t bytes = std::ssize(body);
  auto parse = [this, number, resource, body = std::move(body)] {
    server_.post([this, number, outcome = parse_request(resource, body, model_, limits_)]() mutable {
      answer(number, std::move(outcome));
    });
  };
  if (!workers_.offer({bytes, request.abandoned.get_token(), std::move(parse)}))
    answer(number, refusal(503, "too much text is waiting to be tokenized"));
}

void Api::answer(uint64_t number, ParsedRequest outcome) {
  constexpr int64_t kSmallReplyBytes = 64 << 10;
  const auto entry = unparsed_.extract(number);
  if (entry.empty()) return;
  const std::shared_ptr<Responder>& reply = entry.mapped().reply;
  reply->on_abandoned(nullptr);
  try {
    if (auto* completion = std::get_if<Completion>(&outcome))
      return dispatcher_.start(std::move(*completion), reply, entry.mapped().arrival);
    auto& response = std::get<HttpResponse>(outcome);
    const int64_t bytes = std::ssize(response.body);
    if (bytes > kSmallReplyBytes && !unread_.admit(reply, bytes))
      throw ApiError(503, "too many large replies are waiting to be read");
    reply->send(std::move(response));
  } catch (const std::exception&) {
    reply->send(error_response(std::current_exception()));
  }
}

}  // namespace tonic
