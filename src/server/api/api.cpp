#include "server/api/api.h"

#include <algorithm>
#include <ctime>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>

#include "server/api/page.h"
#include "server/dialect/completions.h"
#include "server/dialect/messages.h"
#include "server/dialect/responses.h"
#include "server/dialect/tokenization.h"
#include "server/http/log.h"
#include "server/request/request_body.h"

namespace tonic {
namespace {

ParsedRequest parse_body(Resource resource, std::string_view body, const ServedModel& model,
                         const Limits& limits, ResponseStore& store) {
  switch (resource) {
    case Resource::completions:
      return JobSpec{parse_completion(Endpoint::text, body, model, limits), make_completion_writer};
    case Resource::chat_completions:
      return JobSpec{parse_completion(Endpoint::chat, body, model, limits), make_completion_writer};
    case Resource::responses:
      return parse_response_request(body, model, limits, store);
    case Resource::response_tokens:
      return count_response_tokens(body, model, store);
    case Resource::messages:
      return parse_message_request(body, model, limits);
    case Resource::message_tokens:
      return count_message_tokens(body, model);
    case Resource::tokenize:
      return tokenize(body, model, limits);
    default:
      return detokenize(body, model, limits);
  }
}

// OpenAI's clients want /v1 in the base URL, and Anthropic's add it themselves.
const char* hint_about(const std::string& wrong_path) {
  if (wrong_path.starts_with("/v1/v1/")) return ": this client's base URL must not end in /v1";
  const bool lacks_version = route_of("/v1" + wrong_path).resource != Resource::nothing;
  return lacks_version ? ": the API's base URL ends in /v1" : "";
}

}  // namespace

ParsedRequest parse_request(const HttpRoute& route, std::string_view body, const ServedModel& model,
                            const Limits& limits, Tenant& tenant) try {
  ParsedRequest parsed = parse_body(route.resource, body, model, limits, tenant.responses);
  if (auto* spec = std::get_if<JobSpec>(&parsed))
    spec->completion.settings.cache_salt.insert(0, tenant.cache_salt);
  return parsed;
} catch (const std::exception&) {
  return error_response(as_refusal(std::current_exception()), route.dialect());
}

void fit_to_memory(int64_t free_bytes, HttpLimits& http, ApiOptions& api) {
  const auto fit = [&](int64_t& limit, int64_t parts_of_32) {
    limit = std::min(limit, std::max(free_bytes / 32 * parts_of_32, http.body_bytes));
  };
  fit(http.arriving_bytes, 2);
  fit(api.max_unparsed_bytes, 2);  // Three times.
  fit(api.max_unread_bytes, 1);
  fit(api.max_stored_bytes, 1);
  fit(api.queue.grammar_bytes, 2);
  fit(api.queue.token_bytes, 4);
}

Api::Api(HttpServer& server, Runner& runner, const ServedModel& model, ApiOptions options)
    : server_(server),
      limits_(runner.limits()),
      model_(model),
      models_(model, limits_.adapters),
      options_(std::move(options)),
      started_(std::time(nullptr)),
      unread_(options_.max_unread_bytes),
      dispatcher_(server, runner, options_.queue, metrics_),
      workers_(options_.max_unparsed_bytes) {
  for (const auto& adapter : std::exchange(options_.adapters, {})) models_.add(adapter, [](int /*slot*/) {});
  const int64_t tenants = std::max<int64_t>(std::ssize(options_.access.api_keys), 1);
  for (int64_t index = 0; index < tenants; ++index)
    tenants_.emplace_back(index, options_.max_stored_bytes / tenants);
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
    return error_response(*objection, route.dialect());
  }
  if (is_preflight) return HttpResponse{.content_type = "text/plain"};
  if (route.resource == Resource::nothing)
    return refusal(request, 404,
                   fmt::format("there is nothing at {}{}", request.path, hint_about(request.path)));
  if (takes_method(route, request.method)) return std::nullopt;
  HttpResponse response = refusal(request, 405, fmt::format("{} takes {}", route.path, route.methods));
  response.headers.emplace_back("Allow", route.methods);
  return response;
}

void Api::handle(HttpRequest request, std::shared_ptr<Responder> reply) {
  const HttpRoute& route = route_of(request.path);
  if (request.method == "POST")
    return prepare(route, std::move(request), {std::move(reply), route.dialect(), Clock::now()});
  try {
    send(look_up(route, request), reply);
  } catch (const ApiError& error) {
    reply->send(error_response(error, route.dialect()));
  }
}

HttpResponse Api::refusal(const HttpRequest& request, int status, std::string message) {
  return error_response(ApiError(status, message), route_of(request.path).dialect());
}

HttpHeaders Api::headers_for(const HttpRequest& request) {
  return cross_origin_headers(options_.access, request);
}

void Api::record(const HttpRequest& request, int status, Seconds duration) {
  const HttpRoute& route = route_of(request.path);
  ++metrics_.responses[{route.path, status}];
  if (options_.log_requests && !(route.polled && status == 200)) log_request(route.path, status, duration);
}

Tenant& Api::tenant_of(const HttpRequest& request) {
  return tenants_[key_index(options_.access, request).value_or(0)];
}

HttpResponse Api::look_up(const HttpRoute& route, const HttpRequest& request) {
  switch (route.resource) {
    case Resource::response:
      return (request.method == "DELETE" ? delete_response : retrieve_response)(
          wildcard_of(route, request.path), tenant_of(request).responses);
    case Resource::models: {
      Json list = Json::array();
      for (const ModelList::Entry& model : models_.all()) list.push_back(describe_model(*model));
      return json_response({{"object", "list"}, {"data", std::move(list)}, {"has_more", false}});
    }
    case Resource::model:
      return json_response(describe_model(*models_.find(wildcard_of(route, request.path))));
    case Resource::metrics:
      return metrics_response(metrics_, dispatcher_.counters(), model_.name);
    case Resource::page:
      return page_response(request.path);
    default:
      return json_response({{"status", "ok"}});
  }
}

// OpenAI's members, vLLM's and ours, and then Anthropic's, whose route is the same.
Json Api::describe_model(const ServedModel& model) const {
  Json described = {{"id", model.name},
                    {"object", "model"},
                    {"created", started_},
                    {"owned_by", "tonic"},
                    {"max_model_len", limits_.context},
                    {"has_chat_template", model.chat_template.has_value()},
                    {"type", "model"},
                    {"display_name", model.name},
                    {"created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(started_))},
                    {"lifecycle", "active"},
                    {"max_input_tokens", limits_.context}};
  if (model.adapter.slot > 0) described["parent"] = model_.name;
  return described;
}

void Api::prepare(const HttpRoute& route, HttpRequest request, Recipient recipient) {
  const uint64_t number = next_number_++;
  const Unparsed& unparsed = unparsed_[number] = {std::move(recipient)};
  unparsed.recipient.reply->on_abandoned(
      [this, number] { unparsed_.extract(number).mapped().abandoned.request_stop(); });

  const int64_t bytes = std::ssize(request.body);
  auto parse = [this, number, &route, &tenant = tenant_of(request), body = std::move(request.body)] {
    ModelList::Entry model;
    ParsedRequest outcome = read(route, body, tenant, model);
    server_.post([this, number, outcome = std::move(outcome), model = std::move(model)]() mutable {
      answer(number, std::move(outcome), model);
    });
  };
  if (!workers_.offer({bytes, unparsed.abandoned.get_token(), std::move(parse)}))
    answer(number, refusal(request, 503, "too much text is waiting to be tokenized"));
}

// On a worker. How a request is read depends on its model, so where there is a choice that is looked up
// first.
ParsedRequest Api::read(const HttpRoute& route, std::string_view body, Tenant& tenant,
                        ModelList::Entry& model) try {
  if (route.resource == Resource::load_adapter || route.resource == Resource::unload_adapter)
    return change_adapters(route.resource, body);
  std::optional<std::string> name;
  if (models_.takes_adapters())
    name = Parameters(RequestBody(body, /*may_list_tokens=*/true).json()).text("model");
  model = models_.find(name);
  return parse_request(route, body, *model, limits_, tenant);
} catch (const std::exception&) {
  return error_response(as_refusal(std::current_exception()), route.dialect());
}

HttpResponse Api::change_adapters(Resource resource, std::string_view body) {
  constexpr size_t kLongestName = 256;
  if (!options_.open_adapter) throw ApiError(403, "this server was started without --lora-dir");
  const RequestBody object(body, /*may_list_tokens=*/false);
  Parameters parameters(object.json());
  const auto required = [&](const char* key) {
    const std::string text = parameters.text(key).value_or("");
    if (text.empty() || text.size() > kLongestName || text.find('\0') != std::string::npos)
      parameters.refuse(key, fmt::format("must have 1 to {} bytes", kLongestName));
    return text;
  };
  const std::string name = required("lora_name");
  if (resource == Resource::unload_adapter) {
    models_.remove(name);
    return json_response({{"id", name}, {"object", "model"}, {"deleted", true}});
  }
  const OpenedAdapter opened = options_.open_adapter(name, required("lora_path"));
  models_.add(opened.model,
              [&](int slot) { dispatcher_.call_on_engine(std::bind_front(opened.upload, slot)); });
  return json_response(describe_model(*opened.model));
}

void Api::answer(uint64_t number, ParsedRequest outcome, const ModelList::Entry& model) {
  const auto entry = unparsed_.extract(number);
  if (entry.empty()) return;
  const Recipient& recipient = entry.mapped().recipient;
  recipient.reply->on_abandoned(nullptr);
  try {
    if (auto* spec = std::get_if<JobSpec>(&outcome))
      return dispatcher_.start(std::move(*spec), model, recipient);
    send(std::move(std::get<HttpResponse>(outcome)), recipient.reply);
  } catch (const std::exception&) {
    recipient.reply->send(error_response(as_failure(std::current_exception()), recipient.dialect));
  }
}

void Api::send(HttpResponse response, const std::shared_ptr<Responder>& reply) {
  constexpr int64_t kSmallReplyBytes = 64 << 10;
  const int64_t bytes = std::ssize(response.body);
  if (bytes > kSmallReplyBytes && !unread_.admit(reply, bytes))
    throw ApiError(503, "too many large replies are waiting to be read");
  reply->send(std::move(response));
}

}  // namespace tonic
