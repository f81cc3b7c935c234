#pragma once

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "api/operand.h"
#include "program/program.h"

namespace tonic::api {

// One call of the C ABI: a small program over the caller's views.
//
// in(), out() and in_out() give an operand as a matrix whose rows are its last `row_axes` axes. One that is
// no matrix is a temporary, copied before the program, after it, or both. An absent one stays absent.
class Call {
 public:
  explicit Call(tonic_device_kind device) : device_(device) {}

  bool is_on_host() const { return device_ == TONIC_CPU; }

  Tensor in(const Operand& operand, int row_axes = 1) { return bind(operand, row_axes, true, false); }
  Tensor out(const Operand& operand, int row_axes = 1) { return bind(operand, row_axes, false, true); }
  Tensor in_out(const Operand& operand, int row_axes = 1) { return bind(operand, row_axes, true, true); }

  // A [batch, length, heads, dim] input, for an op that takes a HeadLayout and so can spare most copies.
  std::pair<Tensor, HeadLayout> heads_in(const Operand& operand);

  Program& program() { return program_; }

  // Has describe() emit the ops of the kernel called `name`, and runs them. No exception leaves it.
  static tonic_status run(std::string_view name, tonic_call* where,
                          const std::function<void(Call&)>& describe);

 private:
  Tensor bind(const Operand& operand, int row_axes, bool is_read, bool is_written);

  tonic_device_kind device_;
  Program program_;
  std::vector<Relayout> copies_back_;
};

}  // namespace tonic::api
