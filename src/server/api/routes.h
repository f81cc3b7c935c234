#pragma once

#include <string_view>

#include "server/api/access.h"

namespace tonic {

enum class Resource : uint8_t {
  completions,
  chat_completions,
  responses,
  response,
  response_tokens,
  messages,
  message_tokens,
  tokenize,
  detokenize,
  models,
  model,
  load_adapter,
  unload_adapter,
  health,
  metrics,
  page,
  nothing,
};

struct HttpRoute {
  Resource resource;
  std::string_view methods;  // As an Allow header lists them.
  std::string_view path;     // A final '*' stands for any rest.
  Guard guard = Guard::key;
  bool polled = false;  // Asked for so often that a success is not logged.

  Dialect dialect() const { return path.starts_with("/v1/messages") ? Dialect::anthropic : Dialect::openai; }
};

// Any path has one, if only to Resource::nothing.
const HttpRoute& route_of(std::string_view path);

bool takes_method(const HttpRoute& route, std::string_view method);

// What the route's '*' stands for in the path, percent-decoded.
std::string wildcard_of(const HttpRoute& route, std::string_view path);

}  // namespace tonic
