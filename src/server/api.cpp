#include "server/api.h"

#include <ctime>
#include <variant>

#include <nlohmann/json.hpp>

#include "server/job.h"

namespace tonic {
namespace {

constexpr std::string_view kHealth = "/health";
constexpr std::string_view kModels = "/v1/models";
constexpr std::string_view kCompletions = "/v1/completions";
constexpr std::string_view kChatCompletions = "/v1/chat/completions";

std::variant<Completion, HttpResponse> parse_or_refuse(Endpoint endpoint, std::string_view body,
                                                       const ServedModel& model, const Limits& limits) {
  try {
    return parse_completion(endpoint, body, model, limits);
  } catch (const ApiError& error) {
    return error_response(error);
  } catch (const Error& error) {
    return error_response({400, error.what()});
  } catch (const std::exception& error) {
    return error_response({500, error.what()});
  }
}

}  // namespace

Api::Api(HttpServer& server, Runner& runner, ServedModel model, ApiOptions options)
    : server_(server),
      limits_(runner.limits()),
      model_(std::move(model)),
      options_(std::move(options)),
      started_(std::time(nullptr)),
      engine_(runner, {.on_updates = std::bind_front(&Api::on_updates, this),
                       .on_failure = std::bind_front(&Api::on_failure, this)}) {}

std::optional<HttpResponse> Api::screen(const HttpRequest& request) {
  const std::string& path = request.path;
  if (path != kHealth) {
    if (const auto objection = objection_to(options_.access, request)) return error_response(*objection);
  }

  const bool generates = path == kCompletions || path == kChatCompletions;
  if (!generates && path != kHealth && path != kModels) return refusal(404, "there is nothing at " + path);
  const std::string method = generates ? "POST" : "GET";
  if (request.method == method || (request.method == "HEAD" && !generates)) return std::nullopt;
  HttpResponse response = refusal(405, fmt::format("{} takes {}", path, method));
  response.headers.emplace_back("Allow", method);
  return response;
}

void Api::handle(HttpRequest request, std::shared_ptr<HttpReply> reply) {
  if (request.path == kHealth) {
    reply->send(json_response({{"status", "ok"}}));
  } else if (request.path == kModels) {
    reply->send(describe_models());
  } else {
    const Endpoint endpoint = request.path == kChatCompletions ? Endpoint::chat : Endpoint::text;
    prepare(endpoint, std::move(request.body), std::move(reply));
  }
}

HttpResponse Api::refusal(int status, std::string message) { return error_response({status, message}); }

HttpResponse Api::describe_models() const {
  const Json model = {{"id", model_.name},
                      {"object", "model"},
                      {"created", started_},
                      {"owned_by", "tonic"},
                      {"max_model_len", limits_.context}};
  return json_response({{"object", "list"}, {"data", Json::array({model})}});
}

// The reply is moved from task to task, so that the server's thread is the one to destroy it.
void Api::prepare(Endpoint endpoint, std::string body, std::shared_ptr<HttpReply> reply) {
  const int64_t bytes = std::ssize(body);
  if (unparsed_bytes_ + bytes > options_.max_unparsed_bytes) {
    reply->send(refusal(503, "too much text is waiting to be tokenized"));
    return;
  }
  unparsed_bytes_ += bytes;
  server_.offload([this, endpoint, bytes, body = std::move(body), reply = std::move(reply)]() mutable {
    auto outcome = parse_or_refuse(endpoint, body, model_, limits_);
    server_.post([this, bytes, outcome = std::move(outcome), reply = std::move(reply)]() mutable {
      unparsed_bytes_ -= bytes;
      if (auto* completion = std::get_if<Completion>(&outcome)) {
        start(std::move(*completion), reply);
      } else {
        reply->send(std::get<HttpResponse>(outcome));
      }
    });
  });
}

void Api::start(Completion completion, const std::shared_ptr<HttpReply>& reply) {
  if (reply->abandoned()) return;
  const int64_t choices = completion.choices();
  if (std::ssize(running_) + choices > options_.max_queue) {
    reply->send(refusal(choices > options_.max_queue ? 400 : 503,
                        fmt::format("the queue holds {} of at most {} choices, and cannot take {} more",
                                    running_.size(), options_.max_queue, choices)));
    return;
  }

  const auto job = std::make_shared<Job>(std::move(completion), model_, reply);
  const RequestId first = next_id_;
  for (int64_t index = 0; index < choices; ++index, ++next_id_) {
    running_[next_id_] = {job, index};
    engine_.add(next_id_, job->completion().request_for(index));
  }
  reply->on_abandoned([this, first, end = next_id_] {
    for (RequestId id = first; id < end; ++id) cancel(id);
  });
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

void Api::cancel(RequestId id) {
  if (running_.erase(id) > 0) engine_.cancel(id);
}

}  // namespace tonic
