#pragma once

// Who may use the server.

#include <optional>
#include <string>
#include <vector>

#include "server/api_error.h"

namespace tonic {

struct Access {
  std::optional<std::string> api_key;

  // Without a key: whether to listen beyond loopback all the same, and the names that clients may call the
  // server besides "localhost" and IP addresses.
  bool allow_unauthenticated = false;
  std::vector<std::string> allowed_hosts;
};

// Throws unless it is safe to listen on `host`.
void check_exposure(const Access& access, const std::string& host);

// Why the request may not come in, if it may not.
std::optional<ApiError> objection_to(const Access& access, const HttpRequest& request);

}  // namespace tonic
