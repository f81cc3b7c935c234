#pragma once

// Who may use the server.

#include <optional>
#include <string>
#include <vector>

#include "server/dialect/api_error.h"

namespace tonic {

struct Access {
  std::vector<std::string> api_keys;

  // Without a key: whether to listen beyond loopback all the same, and the names that clients may call the
  // server besides "localhost" and IP addresses.
  bool allow_unauthenticated = false;
  std::vector<std::string> allowed_hosts;

  // Other sites whose pages may call the server, such as "https://app.example". "*" is all of them.
  std::vector<std::string> allowed_origins;
};

// What a route asks of its callers.
enum class Guard : uint8_t {
  none,
  origin,  // An allowed origin and, of a keyless server, a known name.
  key,     // Those and a key, if there are any.
};

// Throws unless it is safe to listen on `host`.
void check_exposure(const Access& access, const std::string& host);

// Which of the keys the request carries, in either OpenAI's header or Anthropic's.
std::optional<size_t> key_index(const Access& access, const HttpRequest& request);

// Why the request may not come in, if it may not.
std::optional<ApiError> objection_to(const Access& access, const HttpRequest& request, Guard guard);

// What lets a page of an allowed origin read the reply.
HttpHeaders cross_origin_headers(const Access& access, const HttpRequest& request);

}  // namespace tonic
