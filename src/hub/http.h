#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "hub/hub.h"

namespace tonic {

// The Hub cannot or will not give what it may well have, so a cached copy should serve.
class Unavailable : public Error {
 public:
  using Error::Error;
};

// A failure that may pass: no connection, a broken one, a server error or a rate limit.
class TransientError : public Unavailable {
 public:
  explicit TransientError(const std::string& message, std::chrono::seconds asked_wait = {})
      : Unavailable(message), wait(asked_wait) {}

  std::chrono::seconds wait;
};

struct HttpReply {
  int status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string body;                            // Only after send().
  std::string location;                        // The address that it redirects to, or else its own.
  bool is_authorized = false;                  // It came from where the token goes, if there is one.

  // Empty if absent.
  std::string header(const std::string& name) const;

  // A colon and the Hub's own words on an error, quoted so that they cannot steer a terminal. Or nothing.
  std::string explanation() const;
};

struct HttpUpload {
  const char* method = "POST";
  std::string url;
  std::string content_type;  // This header and the next are left out if empty.
  std::string accept;
  std::string_view body;
  // False for a signed address, which gets no token even on the endpoint's origin.
  bool authorized = true;
  // Called with the bytes sent so far.
  std::function<void(int64_t)> progress;
};

// A libcurl connection that follows redirects itself, so that the token goes to the endpoint's scheme, host
// and port and nowhere else. All requests throw TransientError where a retry might help, and return other
// statuses.
class HttpClient {
 public:
  using Sink = std::function<void(int status, std::string_view bytes)>;

  explicit HttpClient(const HubSettings& settings);

  const std::string& token() const { return token_; }
  void set_token(std::string token) { token_ = std::move(token); }

  // Follows redirects only within the endpoint's origin, as the Hub describes a file in its redirect.
  HttpReply head(const std::string& url) { return follow(url, "", nullptr); }

  // Asks for a range such as "100-" or "100-199", or for everything if it is empty. Only the body of a 200 or
  // 206 reply reaches `sink`.
  HttpReply get(const std::string& url, const std::string& range, const Sink& sink) {
    return follow(url, range, &sink);
  }

  // Follows no redirect.
  HttpReply send(const HttpUpload& upload) { return exchange(upload.url, "", nullptr, &upload); }

 private:
  // A null `sink` means HEAD.
  HttpReply follow(std::string url, const std::string& range, const Sink* sink);
  HttpReply exchange(const std::string& url, const std::string& range, const Sink* sink,
                     const HttpUpload* upload = nullptr);

  std::string origin_;
  std::string token_;
  std::shared_ptr<void> handle_;
};

}  // namespace tonic
