#include "server/api/access.h"

#include <algorithm>
#include <string_view>

#include <arpa/inet.h>
#include <boost/algorithm/string/predicate.hpp>

namespace tonic {
namespace {

bool is_address(const std::string& host) {
  in6_addr address{};
  return inet_pton(AF_INET, host.c_str(), &address) == 1 || inet_pton(AF_INET6, host.c_str(), &address) == 1;
}

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || (host.starts_with("127.") && is_address(host));
}

// A Host header less its port and the brackets of an IPv6 address.
std::string host_name(const std::string& header) {
  return header.starts_with('[') ? header.substr(1, header.find(']') - 1)
                                 : header.substr(0, header.find(':'));
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  return boost::iequals(authorization.substr(0, kScheme.size()), kScheme)
             ? authorization.substr(kScheme.size())
             : "";
}

// Takes the same time wherever the first difference is.
bool is_key(std::string_view given, std::string_view key) {
  size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ key[i % key.size()];
  return difference == 0;
}

bool is_guest(const Access& access, const std::string& origin) {
  return !origin.empty() && std::ranges::any_of(access.allowed_origins, [&](const std::string& allowed) {
    return allowed == "*" || boost::iequals(allowed, origin);
  });
}

}  // namespace

void check_exposure(const Access& access, const std::string& host) {
  require(std::ranges::none_of(access.api_keys, &std::string::empty), "--api-key is empty");
  require(host == "localhost" || is_address(host), "--host must be an IP address or localhost, not '{}'",
          host);
  require(is_loopback(host) || !access.api_keys.empty() || access.allow_unauthenticated,
          "--host {} lets other machines use the model: add --api-key KEY, or --allow-unauthenticated if the "
          "network is trusted",
          host);
}

std::optional<size_t> key_index(const Access& access, const HttpRequest& request) {
  for (const std::string_view given :
       {bearer_token(request.authorization), std::string_view(request.api_key)}) {
    for (size_t index = 0; index < access.api_keys.size(); ++index) {
      if (is_key(given, access.api_keys[index])) return index;
    }
  }
  return std::nullopt;
}

std::optional<ApiError> objection_to(const Access& access, const HttpRequest& request, Guard guard) {
  if (guard == Guard::none) return std::nullopt;

  // A browser sends any page's POST without asking, but names the page's origin.
  if (!request.origin.empty() && !boost::iequals(request.origin, "http://" + request.host) &&
      !boost::iequals(request.origin, "https://" + request.host) && !is_guest(access, request.origin)) {
    return ApiError(403,
                    "requests from this origin are not allowed: start the server with --allowed-origins");
  }
  if (!access.api_keys.empty()) {
    if (guard == Guard::origin || key_index(access, request)) return std::nullopt;
    return ApiError(401,
                    "the API key is missing or wrong: send 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'",
                    {}, "invalid_api_key");
  }

  // A page whose own domain has been pointed at this machine passes as same-origin, but sends that name.
  const std::string name = host_name(request.host);
  const auto is_named = [&](std::string_view allowed) { return boost::iequals(name, allowed); };
  if (name.empty() || is_address(name) || is_named("localhost") ||
      std::ranges::any_of(access.allowed_hosts, is_named)) {
    return std::nullopt;
  }
  return ApiError(403,
                  fmt::format("the server does not answer to the name '{}': start it with --allowed-host "
                              "or --api-key",
                              name));
}

HttpHeaders cross_origin_headers(const Access& access, const HttpRequest& request) {
  if (!is_guest(access, request.origin)) return {};
  HttpHeaders headers = {{"Access-Control-Allow-Origin", request.origin}, {"Vary", "Origin"}};
  if (request.method == "OPTIONS") {
    headers.emplace_back("Access-Control-Allow-Headers", request.requested_headers);
    headers.emplace_back("Access-Control-Allow-Methods", "GET, POST, DELETE");
  }
  return headers;
}

}  // namespace tonic
