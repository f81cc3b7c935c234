#pragma once

#include <string>
#include <string_view>

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/error.h"

namespace tonic {

// A bare connection to a port on loopback, for requests that no HTTP library would send.
class Client {
 public:
  explicit Client(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval hung{.tv_sec = 60};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &hung, sizeof hung);
    const sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    require(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0,
            "cannot connect");
  }
  Client(const Client&) = delete;
  ~Client() { close(socket_); }

  void send(std::string_view bytes) const {
    require(::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes), "cannot send");
  }

  // All that has arrived so far, once it holds `marker`.
  const std::string& read_until(std::string_view marker) {
    while (received_.find(marker) == std::string::npos) {
      require(read_more(), "the connection closed before '{}' in: {}", marker, received_);
    }
    return received_;
  }

  const std::string& read_to_end() {
    while (read_more()) continue;
    return received_;
  }

 private:
  bool read_more() {
    char block[4096];
    const ssize_t count = recv(socket_, block, sizeof block, 0);
    require(count >= 0, "the server hung or reset the connection after: {}", received_);
    received_.append(block, count);
    return count > 0;
  }

  int socket_;
  std::string received_;
};

}  // namespace tonic
