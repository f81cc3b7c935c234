#include "server/api/api_client.h"

#include <limits>

#include <boost/asio/connect.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {

namespace http = boost::beast::http;
using boost::asio::ip::tcp;

ApiClient::ApiClient(std::string_view url, std::string key) : key_(std::move(key)) {
  constexpr std::string_view kScheme = "http://";
  const std::string_view rest = url.starts_with(kScheme) ? url.substr(kScheme.size()) : "";
  authority_ = rest.substr(0, rest.find('/'));
  const std::string_view path = rest.substr(authority_.size());
  require(!authority_.empty() && std::string_view("/v1/").starts_with(path),
          "{} is not a URL of the form http://HOST:PORT", url);
  const size_t colon = authority_.ends_with(']') ? std::string::npos : authority_.rfind(':');
  host_ = authority_.substr(0, colon);
  std::erase_if(host_, [](char c) { return c == '[' || c == ']'; });
  port_ = colon == std::string::npos ? "80" : authority_.substr(colon + 1);
}

Json ApiClient::get(const std::string& path) const {
  return parse_json(exchange(path, {}, [](std::string& /*nothing_yet*/) {}), "the server's reply");
}

void ApiClient::stream(const std::string& path, const Json& body,
                       const std::function<void(const Json&)>& on_event) const {
  constexpr std::string_view kData = "data: ";
  bool done = false;
  exchange(path, body.dump(), [&](std::string& text) {
    size_t begin = 0;
    for (size_t end = 0; (end = text.find('\n', begin)) != std::string::npos; begin = end + 1) {
      const std::string_view line = std::string_view(text).substr(begin, end - begin);
      done |= line.starts_with("data: [DONE]");
      if (!done && line.starts_with(kData)) on_event(parse_json(line.substr(kData.size()), "an event"));
    }
    text.erase(0, begin);
  });
  require(done, "a stream from {} ended early", authority_);
}

std::string ApiClient::exchange(const std::string& path, const std::string& body,
                                const std::function<void(std::string&)>& take) const try {
  http::request<http::string_body> request(body.empty() ? http::verb::get : http::verb::post, path, 11, body);
  request.set(http::field::host, authority_);
  request.set(http::field::content_type, "application/json");
  if (!key_.empty()) request.set(http::field::authorization, "Bearer " + key_);
  request.prepare_payload();

  static boost::asio::io_context context;  // Never run: it only owns the sockets.
  tcp::socket socket(context);
  boost::asio::connect(socket, tcp::resolver(context).resolve(host_, port_));
  socket.set_option(tcp::no_delay(true));
  http::write(socket, request);

  boost::beast::flat_buffer buffer;
  http::response_parser<http::string_body> parser;
  parser.body_limit(std::numeric_limits<uint64_t>::max());
  http::read_header(socket, buffer, parser);
  const unsigned status = parser.get().result_int();
  while (!parser.is_done()) {
    http::read_some(socket, buffer, parser);
    if (status == 200) take(parser.get().body());
  }
  require(status == 200, "{}{} answered {}: {}", authority_, path, status, parser.get().body());
  return std::move(parser.get().body());
} catch (const boost::system::system_error& error) {
  fail("cannot talk to {}: {}", authority_, error.code().message());
}

}  // namespace tonic
