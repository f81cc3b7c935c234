#include "server/http/http.h"

#include <algorithm>
#include <csignal>
#include <new>
#include <sstream>
#include <tuple>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/experimental/awaitable_operators.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <sys/resource.h>

#include "core/error.h"
#include "core/sizes.h"
#include "server/http/outbox.h"
#include "server/http/traffic.h"

namespace tonic {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::awaitable;
using asio::ip::tcp;
using namespace asio::experimental::awaitable_operators;
using ErrorCode = boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

HttpRequest request_of(const http::request_header<>& header) {
  const std::string target(header.target());
  return {.method = std::string(header.method_string()),
          .path = target.substr(0, target.find('?')),
          .host = std::string(header[http::field::host]),
          .origin = std::string(header[http::field::origin]),
          .authorization = std::string(header[http::field::authorization]),
          .api_key = std::string(header["X-Api-Key"]),
          .requested_headers = std::string(header[http::field::access_control_request_headers])};
}

class Connection {
 public:
  Connection(tcp::socket socket, HttpService& service, const HttpLimits& limits, Traffic& traffic)
      : socket_(std::move(socket)),
        deadline_(socket_.get_executor()),
        buffer_(limits.header_bytes + 2 * kReadBytes),
        service_(service),
        limits_(limits),
        traffic_(traffic) {}

  awaitable<void> serve() { co_await (serve_requests() || enforce_deadline()); }

  awaitable<void> turn_away(HttpResponse response) {
    const HttpRequest unread;  // Named, since GCC 12 destroys a braced temporary in a co_await twice.
    co_await (refuse(unread, std::move(response), Clock::now()) || enforce_deadline());
  }

 private:
  enum class Wait : uint8_t { for_input, for_room };

  static constexpr size_t kDiscardBytes = 16 << 10;
  static constexpr int64_t kReadBytes = 64 << 10;  // The most read at once, or ahead of a reply's end.

  // Neither this nor transmit() may throw: `||` would then wait for its other operand.
  awaitable<void> serve_requests() try {
    for (bool open = true; open;) open = co_await serve_request();
  } catch (const std::bad_alloc&) {
    co_return;
  }

  // Returns whether the connection can take another.
  awaitable<bool> serve_request() {
    Parser parser;
    parser.header_limit(limits_.header_bytes);
    parser.body_limit(limits_.body_bytes);
    allow(Wait::for_input, limits_.patience);
    const ErrorCode error = std::get<0>(co_await http::async_read_header(socket_, buffer_, parser, kTry));
    if (!parser.got_some()) co_return false;

    const Clock::time_point start = Clock::now();
    const HttpRequest request = request_of(parser.get());
    std::optional<HttpResponse> refusal =
        error ? explain(request, error) : screen(request, body_bound(parser));
    if (!refusal) {
      Traffic::Ticket ticket(traffic_, body_bound(parser));
      refusal = co_await receive_body(request, parser);
      ticket.arrived();
      if (!refusal) co_return co_await answer(request, parser, start);
    }
    co_await refuse(request, std::move(*refusal), start);
    co_return false;
  }

  int64_t body_bound(const Parser& parser) const {
    return parser.chunked() ? limits_.body_bytes : parser.content_length().value_or(0);
  }

  // A small body always gets in, so that a few slow uploads cannot shut everyone out.
  std::optional<HttpResponse> screen(const HttpRequest& request, int64_t body_bytes) {
    if (traffic_.draining()) return service_.refusal(request, 503, "the server is shutting down");
    if (body_bytes > limits_.small_body_bytes &&
        traffic_.arriving_bytes() + body_bytes > limits_.arriving_bytes) {
      return service_.refusal(request, 503, "too many large requests are arriving at once");
    }
    return service_.screen(request);
  }

  // Returns a refusal, if there is cause for one.
  awaitable<std::optional<HttpResponse>> receive_body(const HttpRequest& request, Parser& parser) {
    try {  // Here, since the parser could not report a failure.
      parser.get().body().reserve(body_bound(parser));
      buffer_.reserve(std::min(body_bound(parser), kReadBytes));
    } catch (const std::bad_alloc&) {
      co_return service_.refusal(request, 503, kOutOfMemory);
    }
    if (beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      co_await write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    allow(Wait::for_input, limits_.patience);
    const ErrorCode error = std::get<0>(co_await http::async_read(socket_, buffer_, parser, kTry));
    if (error) co_return explain(request, error);
    co_return std::nullopt;
  }

  HttpResponse explain(const HttpRequest& request, const ErrorCode& error) const {
    if (timed_out_) {
      return service_.refusal(
          request, 408,
          fmt::format("the request took over {} s to arrive", Seconds(limits_.patience).count()));
    }
    if (error == http::error::body_limit) {
      return service_.refusal(request, 413,
                              "the request's body is larger than " + format_bytes(limits_.body_bytes));
    }
    if (error == http::error::header_limit) {
      return service_.refusal(request, 431,
                              "the request's header is larger than " + format_bytes(limits_.header_bytes));
    }
    return service_.refusal(request, 400, "the request is not valid HTTP: " + error.message());
  }

  // Returns whether the connection can take another request.
  awaitable<bool> answer(const HttpRequest& head, Parser& parser, Clock::time_point start) {
    Terms terms{.keep_alive = parser.keep_alive(),
                .chunked = parser.get().version() >= 11,
                .with_body = head.method != "HEAD",
                .headers = service_.headers_for(head)};
    const auto outbox = std::make_shared<Outbox>(socket_.get_executor(), std::move(terms));
    HttpRequest request = head;
    request.body = std::move(parser.get().body());
    request.body.shrink_to_fit();
    bool delivered = false;
    try {
      service_.handle(std::move(request), outbox);
      const auto first_to_end = co_await (transmit(*outbox) || watch_for_departure());
      delivered = first_to_end.index() == 0 && std::get<0>(first_to_end);
    } catch (const std::bad_alloc&) {
      delivered = false;
    }
    if (!delivered) outbox->abandon();
    service_.record(head, delivered ? outbox->status() : HttpService::kAbandoned, Clock::now() - start);
    co_return delivered && outbox->keep_alive();
  }

  // Answers and closes. Closing with input unread would reset the connection and could destroy the answer,
  // so the input is discarded for a while.
  awaitable<void> refuse(HttpRequest request, HttpResponse response, Clock::time_point start) {
    service_.record(request, response.status, Clock::now() - start);
    Outbox outbox(socket_.get_executor(),
                  {.with_body = request.method != "HEAD", .headers = service_.headers_for(request)});
    outbox.send(std::move(response));
    if (!co_await transmit(outbox)) co_return;

    ErrorCode error;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, error);
    allow(Wait::for_input, std::min<std::chrono::milliseconds>(limits_.patience, std::chrono::seconds(5)));
    buffer_.clear();
    while (!error && !timed_out_) {
      error = std::get<0>(co_await socket_.async_read_some(buffer_.prepare(kDiscardBytes), kTry));
    }
  }

  awaitable<bool> transmit(Outbox& outbox) try {
    while (true) {
      allow_any_time();
      const std::string bytes = co_await outbox.take();
      if (bytes.empty()) co_return true;
      if (!co_await write(bytes)) co_return false;
    }
  } catch (const std::bad_alloc&) {
    co_return false;
  }

  awaitable<bool> write(std::string_view bytes) {
    while (!bytes.empty()) {
      allow(Wait::for_room, limits_.patience);
      const auto [error, count] = co_await socket_.async_write_some(asio::buffer(bytes), kTry);
      if (error) co_return false;
      bytes.remove_prefix(count);
    }
    co_return true;
  }

  // Only a read notices that a client has left while we have nothing to send. What it reads instead is the
  // start of the next request, and the rest of a long one stays in the socket.
  awaitable<void> watch_for_departure() {
    while (std::cmp_less(buffer_.size(), kReadBytes)) {
      const auto [error, count] = co_await socket_.async_read_some(buffer_.prepare(512), kTry);
      buffer_.commit(count);
      if (error) co_return;
    }
    co_await socket_.async_wait(tcp::socket::wait_error, kTry);
  }

  void allow(Wait wait, std::chrono::milliseconds time) {
    wait_ = wait;
    due_ = Clock::now() + time;
    if (due_ < deadline_.expiry()) deadline_.cancel();
  }

  void allow_any_time() { due_ = Clock::time_point::max(); }

  // The timer follows `due_` lazily, since every event of a stream moves it. A client that is slow to send
  // loses only its own half of the socket, and can still be told why.
  awaitable<void> enforce_deadline() {
    while (true) {
      if (Clock::now() >= due_) {
        ErrorCode ignored;
        std::ignore = socket_.shutdown(
            wait_ == Wait::for_input ? tcp::socket::shutdown_receive : tcp::socket::shutdown_both, ignored);
        timed_out_ = true;
        allow_any_time();
      }
      deadline_.expires_at(std::min(due_, Clock::now() + limits_.patience));
      co_await deadline_.async_wait(kTry);
    }
  }

  tcp::socket socket_;
  asio::steady_timer deadline_;
  Clock::time_point due_ = Clock::time_point::max();
  Wait wait_ = Wait::for_input;
  bool timed_out_ = false;
  beast::flat_buffer buffer_;
  HttpService& service_;
  const HttpLimits& limits_;
  Traffic& traffic_;
};

}  // namespace

void allow_many_files() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

struct HttpServer::State {
  HttpLimits limits;
  int64_t connections = 0;
  Traffic traffic;  // Outlives the context, whose end ends the connections.
  asio::io_context context{1};
  tcp::acceptor acceptor{context};
  asio::signal_set signals{context};
  asio::steady_timer grace{context};

  void start_accepting(HttpService& service) {
    asio::co_spawn(context, accept(service), [this, &service](const std::exception_ptr& out_of_memory) {
      if (out_of_memory && !traffic.draining()) start_accepting(service);
    });
  }

  awaitable<void> accept(HttpService& service) {
    asio::steady_timer pause(context);
    while (true) {
      auto [error, socket] = co_await acceptor.async_accept(kTry);
      if (traffic.draining()) co_return;
      if (error) {  // Out of files, most likely, until some client leaves.
        pause.expires_after(std::chrono::milliseconds(50));
        co_await pause.async_wait(kTry);
        continue;
      }
      std::ignore = socket.set_option(tcp::no_delay(true), error);
      ++connections;
      asio::co_spawn(context, converse(std::move(socket), service),
                     [this](const std::exception_ptr& /*ends_only_this_connection*/) { --connections; });
    }
  }

  awaitable<void> converse(tcp::socket socket, HttpService& service) {
    Connection connection(std::move(socket), service, limits, traffic);
    if (connections <= limits.connections) {
      co_await connection.serve();
    } else {
      HttpResponse full = service.refusal(
          {}, 503, fmt::format("the server has its limit of {} connections", limits.connections));
      co_await connection.turn_away(std::move(full));
    }
  }

  awaitable<void> repeat(std::chrono::milliseconds interval, std::function<void()> task) {
    asio::steady_timer timer(context);
    while (true) {
      timer.expires_after(interval);
      co_await timer.async_wait(kTry);
      task();
    }
  }

  void drain() {
    if (traffic.draining()) return;
    traffic.drain([this] { context.stop(); });
    acceptor.close();
    grace.expires_after(limits.grace);
    grace.async_wait([this](const ErrorCode& /*error*/) { context.stop(); });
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
  state_->signals.async_wait([this](const ErrorCode& /*error*/, int signal) {
    if (signal == SIGINT) return stop();
    state_->drain();
    state_->signals.async_wait([this](const ErrorCode& /*error*/, int /*signal*/) { stop(); });
  });
}

void HttpServer::every(std::chrono::milliseconds interval, std::function<void()> task) {
  asio::co_spawn(state_->context, state_->repeat(interval, std::move(task)), asio::detached);
}

void HttpServer::run(HttpService& service) {
  state_->start_accepting(service);
  while (!state_->context.stopped()) {
    try {
      state_->context.run();
    } catch (const std::bad_alloc&) {
      continue;  // The connection whose handler threw has been destroyed.
    }
  }
}

void HttpServer::stop() { state_->context.stop(); }

void HttpServer::drain() {
  post([this] { state_->drain(); });
}

void HttpServer::post(std::function<void()> task) { asio::post(state_->context, std::move(task)); }

}  // namespace tonic
