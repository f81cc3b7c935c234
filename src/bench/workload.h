#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/json.h"
#include "model/batch.h"
#include "program/backward.h"
#include "program/executable.h"

namespace tonic {

// The tensors of one op, and the measurement of its speed on them.
class Workload {
 public:
  Workload(Backend& backend, DType dtype) : backend_(backend), dtype_(dtype), pool_(backend) {}

  bool fp8_gemms() const { return backend_.info().fp8_gemms; }

  Tensor random(int64_t rows, int64_t cols) { return random(dtype_, rows, cols); }
  Tensor random(DType dtype, int64_t rows, int64_t cols);
  Tensor zeros(DType dtype, int64_t rows, int64_t cols) { return pool_.add(dtype, rows, cols); }
  Tensor output(int64_t rows, int64_t cols) { return zeros(dtype_, rows, cols); }
  Tensor temporary_like(const Tensor& model) { return program_.temporary_like(model); }
  Tensor even_offsets(int64_t rows, int64_t experts);

  // An input that has a gradient, and an output from which the backward pass starts.
  Tensor parameter(int64_t rows, int64_t cols);
  Tensor result(int64_t rows, int64_t cols);

  // Whole sequences, or with `decoding` the last token of each, whose pages follow one another in a cache.
  BatchInputs sequences(int64_t count, int64_t length, bool decoding = false);

  // An op that follows the measured one, fused with it where the back end can.
  void set_epilogue(Op op) { epilogue_ = std::move(op); }

  // In place of what the backward rules would give.
  void set_gradient(std::vector<Op> ops) { later_ops_ = std::move(ops); }

  // In place of a gradient: another way to do the same work, for comparison.
  void set_rival(Op op);

  // Adds to `row` the rates of the op, and of its gradient if it has one.
  void measure(const Op& op, Json& row);

 private:
  using Steps = std::span<const Executable::Step>;

  void fill();
  std::vector<double> median_seconds(const std::vector<Steps>& runs);
  void add_rates(const std::string& pass, Steps steps, double seconds, Json& row) const;

  Backend& backend_;
  DType dtype_;
  Pool pool_;
  std::vector<Tensor> inputs_;
  Gradients gradients_;
  Program program_;
  std::optional<Op> epilogue_;
  std::vector<Op> later_ops_;
  bool has_rival_ = false;
  Tensor offsets_;
  std::vector<int32_t> offset_values_;
  std::optional<Batch> batch_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> pages_;
  std::vector<Piece> pieces_;
  int64_t context_ = 0;
};

}  // namespace tonic
