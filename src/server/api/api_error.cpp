#include "server/api/api_error.h"

#include <new>

#include <nlohmann/json.hpp>

namespace tonic {

// An error may quote a header or a path, which need not be UTF-8.
HttpResponse json_response(const Json& body, int status) {
  return {status, "application/json", body.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

HttpResponse error_response(const ApiError& error) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const Json details = {{"message", error.what()},
                        {"type", error.status >= 500 ? "server_error" : "invalid_request_error"},
                        {"param", or_null(error.param)},
                        {"code", or_null(error.code)}};
  HttpResponse response = json_response({{"error", details}}, error.status);
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

HttpResponse error_response(const std::exception_ptr& failure) try {
  std::rethrow_exception(failure);
} catch (const ApiError& error) {
  return error_response(error);
} catch (const std::bad_alloc&) {
  return error_response(ApiError(503, kOutOfMemory));
} catch (const std::exception& error) {
  return error_response(ApiError(500, error.what()));
}

}  // namespace tonic
