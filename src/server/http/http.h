#pragma once

// An HTTP/1.1 server that knows nothing of what it serves. One thread runs every connection.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tonic {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

constexpr const char* kOutOfMemory = "the server has run out of memory for this request";

struct HttpLimits {
  int64_t header_bytes = 16 << 10;
  int64_t body_bytes = 16 << 20;
  int64_t connections = 8192;

  // Of all the bodies on their way in. Small ones are exempt.
  int64_t arriving_bytes = 1 << 30;
  int64_t small_body_bytes = 64 << 10;

  // How long a client may take to send a header, to send a body, or to accept more of a reply.
  std::chrono::milliseconds patience = std::chrono::seconds(60);

  // How long drain() waits for the requests under way.
  std::chrono::milliseconds grace = std::chrono::seconds(30);
};

// A header that is absent is empty.
struct HttpRequest {
  std::string method;
  std::string path;  // Without the query.
  std::string host;
  std::string origin;
  std::string authorization;
  std::string api_key;            // X-Api-Key.
  std::string requested_headers;  // Access-Control-Request-Headers.
  std::string body;
};

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
  HttpHeaders headers;
};

// The answer to one request: either send(), or begin(), any number of write() and end(). For the server's
// thread alone. Nothing here blocks, and all of it is harmless once the client has left.
class Responder {
 public:
  virtual ~Responder() = default;

  virtual void send(HttpResponse response) = 0;

  virtual void begin(HttpResponse head) = 0;
  virtual void write(std::string_view data) = 0;
  virtual void end() = 0;

  // Closes the connection with the reply incomplete.
  virtual void abort() = 0;

  // Until the reply is complete, these set what to call if the client leaves, and each time that the
  // connection has taken all that was written.
  virtual void on_abandoned(std::function<void()> callback) = 0;
  virtual void on_drained(std::function<void()> callback) = 0;
};

// Called on the server's thread.
class HttpService {
 public:
  // What record() is told of a client that left before its reply was complete, as in nginx.
  static constexpr int kAbandoned = 499;

  virtual ~HttpService() = default;

  // Sees a request before its body is read, and may answer it at once, which closes the connection.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;

  virtual void handle(HttpRequest request, std::shared_ptr<Responder> reply) = 0;

  // Words a refusal of the server's own, such as of a body that is too large.
  virtual HttpResponse refusal(const HttpRequest& request, int status, std::string message) = 0;

  // Headers for whichever reply the request gets.
  virtual HttpHeaders headers_for(const HttpRequest& request) = 0;

  // Called once for each request, when it is over. The body is not there.
  virtual void record(const HttpRequest& request, int status, Seconds duration) = 0;
};

// Raises the process's limit on open files, which counts connections and is usually 1,024, as far as it goes.
void allow_many_files();

class HttpServer {
 public:
  // Listens on an IP address or on "localhost". Port zero takes a free one.
  HttpServer(const std::string& host, int port, const HttpLimits& limits = {});
  ~HttpServer();

  int port() const;
  std::string url() const;

  // From now on, SIGTERM drains the server, and SIGINT or a second signal stops it.
  void stop_on_signals();

  // Runs the task on the server's thread, over and over. Called before run().
  void every(std::chrono::milliseconds interval, std::function<void()> task);

  // Serves until stopped, once. An exception from a posted task ends it too, and is passed on,
  // unless it is a failed allocation.
  void run(HttpService& service);

  // Any thread may call the rest.
  void stop();
  void drain();                           // Takes no more requests, and stops once none is under way.
  void post(std::function<void()> task);  // Runs it on the server's thread.

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace tonic
