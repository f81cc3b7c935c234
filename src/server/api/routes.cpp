#include "server/api/routes.h"

#include <algorithm>

#include "text/percent.h"

namespace tonic {
namespace {

constexpr HttpRoute kRoutes[] = {
    {Resource::completions, "POST", "/v1/completions"},
    {Resource::chat_completions, "POST", "/v1/chat/completions"},
    {Resource::responses, "POST", "/v1/responses"},
    {Resource::response_tokens, "POST", "/v1/responses/input_tokens"},
    {Resource::response, "GET, DELETE", "/v1/responses/*"},
    {Resource::messages, "POST", "/v1/messages"},
    {Resource::message_tokens, "POST", "/v1/messages/count_tokens"},
    {Resource::nothing, "", "/v1/messages/*"},
    {Resource::tokenize, "POST", "/tokenize"},
    {Resource::detokenize, "POST", "/detokenize"},
    {Resource::models, "GET", "/v1/models"},
    {Resource::model, "GET", "/v1/models/*"},
    {Resource::load_adapter, "POST", "/v1/load_lora_adapter"},
    {Resource::unload_adapter, "POST", "/v1/unload_lora_adapter"},
    {Resource::health, "GET", "/health", Guard::none, true},
    {Resource::health, "GET", "/health/", Guard::none, true},
    {Resource::metrics, "GET", "/metrics", Guard::key, true},
    {Resource::page, "GET", "/", Guard::origin},
    {Resource::page, "GET", "/page/*", Guard::origin},
    {Resource::nothing, "", "*"},
};

}  // namespace

const HttpRoute& route_of(std::string_view path) {
  return *std::ranges::find_if(kRoutes, [&](const HttpRoute& route) {
    return route.path.ends_with('*') ? path.starts_with(route.path.substr(0, route.path.size() - 1))
                                     : path == route.path;
  });
}

bool takes_method(const HttpRoute& route, std::string_view method) {
  if (method == "HEAD") method = "GET";
  return (method == "GET" || method == "POST" || method == "DELETE") &&
         route.methods.find(method) != std::string_view::npos;
}

std::string wildcard_of(const HttpRoute& route, std::string_view path) {
  return percent_decoded(path.substr(route.path.size() - 1));
}

}  // namespace tonic
