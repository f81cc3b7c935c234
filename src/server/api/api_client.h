#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/json.h"

namespace tonic {

// A client of an OpenAI-compatible server, ours or another, over plain HTTP. Each call blocks on a connection
// of its own, so any number of threads may share one. Any status but 200 is an Error.
class ApiClient {
 public:
  // The URL is http://HOST[:PORT], with or without /v1. An empty key is not sent.
  ApiClient(std::string_view url, std::string key);

  Json get(const std::string& path) const;

  // Posts the body, and passes each server-sent event on as it arrives.
  void stream(const std::string& path, const Json& body,
              const std::function<void(const Json&)>& on_event) const;

 private:
  // A POST, unless the body is empty. `take` removes what it can use from the start of the reply's body, and
  // the rest is returned.
  std::string exchange(const std::string& path, const std::string& body,
                       const std::function<void(std::string&)>& take) const;

  std::string authority_;
  std::string host_;
  std::string port_;
  std::string key_;
};

}  // namespace tonic
