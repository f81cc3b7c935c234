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

HttpResponse json_response(const Json& body, int status = 200);
HttpResponse error_response(const ApiError& error);

// Any exception but an ApiError is the server's fault.
HttpResponse error_response(const std::exception_ptr& failure);

}  // namespace tonic
