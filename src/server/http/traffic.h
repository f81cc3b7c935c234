#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace tonic {

// Counts the requests under way, so that the server can stop when they are over, and the memory that those
// still arriving may take.
class Traffic {
 public:
  class Ticket {
   public:
    Ticket(Traffic& traffic, int64_t body_bytes) : traffic_(traffic), body_bytes_(body_bytes) {
      ++traffic_.requests_;
      traffic_.arriving_bytes_ += body_bytes_;
    }
    Ticket(const Ticket&) = delete;
    ~Ticket() {
      arrived();
      --traffic_.requests_;
      traffic_.notify_if_drained();
    }

    void arrived() { traffic_.arriving_bytes_ -= std::exchange(body_bytes_, 0); }

   private:
    Traffic& traffic_;
    int64_t body_bytes_;
  };

  int64_t arriving_bytes() const { return arriving_bytes_; }
  bool draining() const { return on_drained_ != nullptr; }

  void drain(std::function<void()> on_drained) {
    on_drained_ = std::move(on_drained);
    notify_if_drained();
  }

 private:
  void notify_if_drained() const {
    if (draining() && requests_ == 0) on_drained_();
  }

  int64_t requests_ = 0;
  int64_t arriving_bytes_ = 0;
  std::function<void()> on_drained_;
};

}  // namespace tonic
