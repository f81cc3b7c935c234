#include "server/dialect/api_error.h"

#include <new>

#include <nlohmann/json.hpp>

#include "chat/parameters.h"

namespace tonic {
namespace {

const char* anthropic_error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 503:
      return "overloaded_error";
    default:
      return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

}  // namespace

ApiError as_failure(const std::exception_ptr& exception) try {
  std::rethrow_exception(exception);
} catch (const ApiError& error) {
  return error;
} catch (const std::bad_alloc&) {
  return {503, kOutOfMemory};
} catch (const std::exception& error) {
  return {500, error.what()};
}

ApiError as_refusal(const std::exception_ptr& exception) try {
  std::rethrow_exception(exception);
} catch (const ApiError& error) {
  return error;
} catch (const ParameterError& error) {
  return {400, error.what(), error.name};
} catch (const Error& error) {
  return {400, error.what()};
} catch (const std::exception&) {
  return as_failure(exception);
}

Json describe_error(const ApiError& error, Dialect dialect) {
  if (dialect == Dialect::anthropic) {
    // Its clients know this error by its first words.
    const std::string opening = error.code == "context_length_exceeded" ? "prompt is too long: " : "";
    Json details = {{"type", anthropic_error_type(error.status)}, {"message", opening + error.what()}};
    if (!error.code.empty()) details["details"]["error_code"] = error.code;
    return details;
  }
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return {{"message", error.what()},
          {"type", error.status >= 500 ? "server_error" : "invalid_request_error"},
          {"param", or_null(error.param)},
          {"code", or_null(error.code)}};
}

HttpResponse error_response(const ApiError& error, Dialect dialect) {
  constexpr int kOverloaded = 529;
  const bool is_anthropic = dialect == Dialect::anthropic;
  Json body;
  if (is_anthropic) body["type"] = "error";
  body["error"] = describe_error(error, dialect);
  HttpResponse response =
      json_response(body, is_anthropic && error.status == 503 ? kOverloaded : error.status);
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

// An error may quote a header or a path, which need not be UTF-8.
HttpResponse json_response(const Json& body, int status) {
  return {status, "application/json", body.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

}  // namespace tonic
