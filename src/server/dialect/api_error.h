#pragma once

#include <exception>
#include <string>
#include <utility>

#include "core/error.h"
#include "core/json.h"
#include "server/http/http.h"

namespace tonic {

// A refusal with the details of OpenAI's error object. Those left empty are null.
struct ApiError : Error {
  ApiError(int http_status, const std::string& message, std::string parameter = {}, std::string reason = {})
      : Error(message), status(http_status), param(std::move(parameter)), code(std::move(reason)) {}

  int status;
  std::string param;
  std::string code;
};

// Whose way of wording errors a route has.
enum class Dialect : uint8_t { openai, anthropic };

// Any exception but an ApiError is the server's fault.
ApiError as_failure(const std::exception_ptr& exception);

// While a request is being read, any Error is the client's.
ApiError as_refusal(const std::exception_ptr& exception);

// The `error` member of a response or an event.
Json describe_error(const ApiError& error, Dialect dialect);

HttpResponse error_response(const ApiError& error, Dialect dialect);
HttpResponse json_response(const Json& body, int status = 200);

}  // namespace tonic
