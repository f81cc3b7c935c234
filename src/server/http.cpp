#include "server/http.h"

#include <algorithm>
#include <csignal>
#include <sstream>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/experimental/awaitable_operators.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http.hpp>
#include <sys/resource.h>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::awaitable;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

// Makes an operation return its error instead of throwing it: clients leave all the time.
constexpr auto kTry = asio::as_tuple(asio::use_awaitable);

// What a request allows its reply.
struct Terms {
  bool keep_alive = false;
  bool chunked = false;
  bool with_body = true;
};

// Collects a reply's bytes until its connection can take them.
class Outbox final : public HttpReply {
 public:
  Outbox(const asio::any_io_executor& executor, Terms terms)
      : terms_(terms), bell_(executor, asio::steady_timer::time_point::max()) {}

  void send(HttpResponse response) override {
    response.headers.emplace_back("Content-Length", std::to_string(response.body.size()));
    push_head(response);
    if (terms_.with_body) push(response.body);
    complete();
  }

  // Without chunks, only closing the connection can mark the end.
  void begin(HttpResponse head) override {
    if (terms_.chunked) head.headers.emplace_back("Transfer-Encoding", "chunked");
    terms_.keep_alive &= terms_.chunked;
    push_head(head);
  }

  void write(std::string_view data) override {
    if (data.empty()) return;
    if (terms_.chunked) push(fmt::format("{:x}\r\n", data.size()));
    push(data);
    if (terms_.chunked) push("\r\n");
  }

  void end() override {
    if (terms_.chunked) push("0\r\n\r\n");
    complete();
  }

  bool abandoned() const override { return abandoned_; }
  void on_abandoned(std::function<void()> callback) override { on_abandoned_ = std::move(callback); }

  void abandon() {
    abandoned_ = true;
    if (const auto callback = std::exchange(on_abandoned_, nullptr)) callback();
  }

  bool keep_alive() const { return terms_.keep_alive; }

  // Waits for more bytes. Returns none once the reply is complete.
  awaitable<std::string> take() {
    while (pending_.empty() && !complete_) co_await bell_.async_wait(kTry);
    co_return std::exchange(pending_, {});
  }

 private:
  void push_head(const HttpResponse& response) {
    http::response_header<> head;
    head.result(response.status);
    head.set(http::field::content_type, response.content_type);
    head.set(http::field::connection, terms_.keep_alive ? "keep-alive" : "close");
    head.set("X-Content-Type-Options", "nosniff");
    for (const auto& [name, value] : response.headers) head.set(name, value);
    std::ostringstream text;
    text << head;
    push(text.str());
  }

  void push(std::string_view bytes) {
    if (!abandoned_) pending_ += bytes;
    bell_.cancel();
  }

  void complete() {
    complete_ = true;
    on_abandoned_ = nullptr;
    bell_.cancel();
  }

  Terms terms_;
  asio::steady_timer bell_;  // Never expires: cancelling it wakes take().
  std::string pending_;
  bool complete_ = false;
  bool abandoned_ = false;
  std::function<void()> on_abandoned_;
};

class Connection {
 public:
  Connection(tcp::socket socket, HttpService& service, const HttpLimits& limits)
      : stream_(std::move(socket)),
        buffer_(2 * (limits.header_bytes + limits.body_bytes)),
        service_(service),
        limits_(limits) {}

  awaitable<void> serve() {
    for (bool open = true; open;) open = co_await serve_request();
  }

  // Answers and closes. Closing with input unread would reset the connection and could destroy the answer,
  // so the input is drained for a while.
  awaitable<void> refuse(HttpResponse response, bool with_body = true) {
    Outbox outbox(stream_.get_executor(), {.with_body = with_body});
    outbox.send(std::move(response));
    if (!co_await transmit(outbox)) co_return;

    ErrorCode error;
    stream_.socket().shutdown(tcp::socket::shutdown_send, error);
    stream_.expires_after(std::min<std::chrono::milliseconds>(limits_.patience, std::chrono::seconds(5)));
    buffer_.clear();
    while (!error) error = std::get<0>(co_await stream_.async_read_some(buffer_.prepare(kDrainBytes), kTry));
  }

 private:
  static constexpr size_t kDrainBytes = 16 << 10;

  // Returns whether the connection can take another.
  awaitable<bool> serve_request() {
    using namespace asio::experimental::awaitable_operators;
    Parser parser;
    std::optional<HttpRequest> request = co_await receive(parser);
    if (!request) co_return false;

    const Terms terms{.keep_alive = parser.keep_alive(),
                      .chunked = parser.get().version() >= 11,
                      .with_body = request->method != "HEAD"};
    const auto outbox = std::make_shared<Outbox>(stream_.get_executor(), terms);
    service_.handle(std::move(*request), outbox);
    const auto first_to_end = co_await (transmit(*outbox) || watch_for_departure());
    const bool delivered = first_to_end.index() == 0 && std::get<0>(first_to_end);
    if (!delivered) outbox->abandon();
    co_return delivered && outbox->keep_alive();
  }

  // Returns nothing if the client has left or has been refused.
  awaitable<std::optional<HttpRequest>> receive(Parser& parser) {
    parser.header_limit(limits_.header_bytes);
    parser.body_limit(limits_.body_bytes);
    stream_.expires_after(limits_.patience);
    ErrorCode error = std::get<0>(co_await http::async_read_header(stream_, buffer_, parser, kTry));

    auto& message = parser.get();
    const std::string target(message.target());
    HttpRequest request{.method = std::string(message.method_string()),
                        .path = target.substr(0, target.find('?')),
                        .host = std::string(message[http::field::host]),
                        .origin = std::string(message[http::field::origin]),
                        .authorization = std::string(message[http::field::authorization])};
    std::optional<HttpResponse> refusal = error ? explain(error) : service_.screen(request);

    if (!error && !refusal) {
      if (beast::iequals(message[http::field::expect], "100-continue")) {
        co_await write("HTTP/1.1 100 Continue\r\n\r\n");
      }
      stream_.expires_after(limits_.patience);
      error = std::get<0>(co_await http::async_read(stream_, buffer_, parser, kTry));
      if (error) refusal = explain(error);
    }
    if (refusal) co_await refuse(std::move(*refusal), request.method != "HEAD");
    if (refusal || error) co_return std::nullopt;
    request.body = std::move(message.body());
    co_return request;
  }

  // Nothing where there is nobody left to tell.
  std::optional<HttpResponse> explain(const ErrorCode& error) const {
    if (error == http::error::body_limit) {
      return service_.refusal(413, "the request's body is larger than " + format_bytes(limits_.body_bytes));
    }
    if (error == http::error::header_limit) {
      return service_.refusal(431,
                              "the request's header is larger than " + format_bytes(limits_.header_bytes));
    }
    const bool malformed = error.category() == make_error_code(http::error::bad_method).category() &&
                           error != http::error::end_of_stream && error != http::error::partial_message;
    if (malformed) return service_.refusal(400, "the request is not valid HTTP: " + error.message());
    return std::nullopt;
  }

  awaitable<bool> transmit(Outbox& outbox) {
    while (true) {
      const std::string bytes = co_await outbox.take();
      if (bytes.empty()) co_return true;
      if (!co_await write(bytes)) co_return false;
    }
  }

  awaitable<bool> write(std::string_view bytes) {
    while (!bytes.empty()) {
      stream_.expires_after(limits_.patience);
      const auto [error, count] = co_await stream_.async_write_some(asio::buffer(bytes), kTry);
      if (error) co_return false;
      bytes.remove_prefix(count);
    }
    co_return true;
  }

  // Only a read notices that a client has left while we have nothing to send. What it reads instead is the
  // start of the next request.
  awaitable<void> watch_for_departure() {
    while (std::cmp_less_equal(buffer_.size(), limits_.header_bytes + limits_.body_bytes)) {
      const auto [error, count] = co_await stream_.socket().async_read_some(buffer_.prepare(512), kTry);
      buffer_.commit(count);
      if (error) co_return;
    }
  }

  beast::tcp_stream stream_;
  beast::flat_buffer buffer_;
  HttpService& service_;
  const HttpLimits& limits_;
};

// Each connection is a file, and the usual soft limit is 1,024.
void allow_many_files() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace

struct HttpServer::State {
  HttpLimits limits;
  int64_t connections = 0;
  asio::io_context context{1};
  tcp::acceptor acceptor{context};
  asio::signal_set signals{context};
  asio::thread_pool workers{2};

  awaitable<void> accept(HttpService& service) {
    asio::steady_timer pause(context);
    while (true) {
      auto [error, socket] = co_await acceptor.async_accept(kTry);
      if (error) {  // Out of files, most likely, until some client leaves.
        pause.expires_after(std::chrono::milliseconds(50));
        co_await pause.async_wait(kTry);
        continue;
      }
      socket.set_option(tcp::no_delay(true), error);
      ++connections;
      asio::co_spawn(context, converse(std::move(socket), service),
                     [this](const std::exception_ptr& /*ends_only_this_connection*/) { --connections; });
    }
  }

  awaitable<void> converse(tcp::socket socket, HttpService& service) const {
    Connection connection(std::move(socket), service, limits);
    if (connections <= limits.connections) {
      co_await connection.serve();
    } else {
      HttpResponse full =
          service.refusal(503, fmt::format("the server has its limit of {} connections", limits.connections));
      co_await connection.refuse(std::move(full));
    }
  }
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : state_(std::make_unique<State>()) {
  state_->limits = limits;
  ErrorCode error;
  const auto address = asio::ip::make_address(host == "localhost" ? "127.0.0.1" : host, error);
  require(!error, "cannot listen on '{}': it is not an IP address", host);
  try {
    state_->acceptor = tcp::acceptor(state_->context, tcp::endpoint(address, port));
  } catch (const boost::system::system_error& failure) {
    fail("cannot listen on {} port {}: {}", host, port, failure.code().message());
  }
  allow_many_files();
}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return state_->acceptor.local_endpoint().port(); }

std::string HttpServer::url() const {
  std::ostringstream text;
  text << "http://" << state_->acceptor.local_endpoint();
  return text.str();
}

void HttpServer::stop_on_signals() {
  state_->signals.add(SIGINT);
  state_->signals.add(SIGTERM);
  state_->signals.async_wait([this](const ErrorCode& /*error*/, int /*signal*/) { stop(); });
}

void HttpServer::run(HttpService& service) {
  // Offloaded tasks refer to the service, so none may outlast this call.
  const auto finish = [this] {
    state_->workers.stop();
    state_->workers.join();
  };
  asio::co_spawn(state_->context, state_->accept(service), asio::detached);
  try {
    state_->context.run();
  } catch (...) {
    finish();
    throw;
  }
  finish();
}

void HttpServer::stop() { state_->context.stop(); }

void HttpServer::post(std::function<void()> task) { asio::post(state_->context, std::move(task)); }

void HttpServer::offload(std::function<void()> task) { asio::post(state_->workers, std::move(task)); }

}  // namespace tonic
