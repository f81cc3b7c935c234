#pragma once

#include <cstdint>

#include "core/error.h"
#include "core/interruption.h"

namespace tonic::jinja {

// The work that this thread may do while the object lives. Evaluating, copying and comparing all draw on it,
// so it bounds both the time and the memory of a rendering.
class Budget {
 public:
  // One unit is about one character copied or compared.
  static constexpr int64_t kStep = 16;

  explicit Budget(int64_t units) : left_(units) { current = this; }
  Budget(const Budget&) = delete;
  ~Budget() { current = nullptr; }

  static void spend(int64_t units) {
    if (current == nullptr) return;
    interruption_point();
    current->left_ -= units;
    if (current->left_ < 0) fail("it takes too many steps");
  }

 private:
  static inline thread_local Budget* current = nullptr;

  int64_t left_;
};

// One level of a recursion that must not exhaust the stack.
class Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    require(depth_ < limit, "it nests deeper than {} levels", limit);
    ++depth_;
  }
  Nesting(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace tonic::jinja
