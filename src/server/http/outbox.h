#pragma once

// The sending half of a connection. Only http.cpp includes this, since Boost is slow to compile.

#include <list>
#include <sstream>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/http.hpp>
#include <fmt/core.h>

#include "server/http/http.h"

namespace tonic {

// Makes an operation return its error instead of throwing it: clients leave all the time.
constexpr auto kTry = boost::asio::as_tuple(boost::asio::use_awaitable);

// What a request allows its reply.
struct Terms {
  bool keep_alive = false;
  bool chunked = false;
  bool with_body = true;
  HttpHeaders headers;
};

// Collects a reply's bytes until its connection can take them.
class Outbox final : public Responder {
 public:
  Outbox(const boost::asio::any_io_executor& executor, Terms terms)
      : terms_(std::move(terms)), bell_(executor, boost::asio::steady_timer::time_point::max()) {}

  void send(HttpResponse response) override {
    response.headers.emplace_back("Content-Length", std::to_string(response.body.size()));
    push_head(response);
    if (terms_.with_body) push(std::move(response.body));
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
    push(terms_.chunked ? fmt::format("{:x}\r\n{}\r\n", data.size(), data) : std::string(data));
  }

  void end() override {
    if (terms_.chunked) push("0\r\n\r\n");
    complete();
  }

  void abort() override {
    terms_.keep_alive = false;
    complete();
  }

  void on_abandoned(std::function<void()> callback) override { on_abandoned_ = std::move(callback); }
  void on_drained(std::function<void()> callback) override { on_drained_ = std::move(callback); }

  void abandon() {
    abandoned_ = true;
    on_drained_ = nullptr;
    if (const auto callback = std::exchange(on_abandoned_, nullptr)) callback();
  }

  bool keep_alive() const { return terms_.keep_alive; }
  int status() const { return status_; }

  // Waits for more bytes. Returns none once the reply is complete.
  boost::asio::awaitable<std::string> take() {
    // A copy, since it may end the reply.
    if (const auto callback = pending_.empty() ? on_drained_ : nullptr) callback();
    while (pending_.empty() && !complete_) co_await bell_.async_wait(kTry);
    if (pending_.empty()) co_return std::string();
    std::string bytes = std::move(pending_.front());
    pending_.pop_front();
    co_return bytes;
  }

 private:
  void push_head(const HttpResponse& response) {
    status_ = response.status;
    boost::beast::http::response_header<> head;
    head.result(response.status);
    head.set(boost::beast::http::field::content_type, response.content_type);
    head.set(boost::beast::http::field::connection, terms_.keep_alive ? "keep-alive" : "close");
    head.set("X-Content-Type-Options", "nosniff");
    for (const auto& [name, value] : terms_.headers) head.set(name, value);
    for (const auto& [name, value] : response.headers) head.set(name, value);
    std::ostringstream text;
    text << head;
    push(text.str());
  }

  // Small pieces are joined, to save system calls, and large ones are not copied.
  void push(std::string bytes) {
    constexpr size_t kSmallBytes = 64 << 10;
    if (abandoned_ || bytes.empty()) return;
    if (!pending_.empty() && pending_.back().size() + bytes.size() <= kSmallBytes) {
      pending_.back() += bytes;
    } else {
      pending_.push_back(std::move(bytes));
    }
    bell_.cancel();
  }

  void complete() {
    complete_ = true;
    on_abandoned_ = nullptr;
    on_drained_ = nullptr;
    bell_.cancel();
  }

  Terms terms_;
  boost::asio::steady_timer bell_;  // Never expires: cancelling it wakes take().
  std::list<std::string> pending_;
  int status_ = 0;
  bool complete_ = false;
  bool abandoned_ = false;
  std::function<void()> on_abandoned_;
  std::function<void()> on_drained_;
};

}  // namespace tonic
