#pragma once

#include "core/thread_pool.h"
#include "ops/backend.h"

namespace tonic {

// A row-major f32 matrix in host memory.
class HostMatrix {
 public:
  // Of zeros.
  HostMatrix(Backend& cpu, int64_t rows, int64_t cols);

  const Tensor& tensor() const { return tensor_; }
  int64_t rows() const { return tensor_.rows; }
  int64_t cols() const { return tensor_.cols; }
  float* operator[](int64_t row) const { return values_ + row * cols(); }

 private:
  Tensor tensor_;
  DeviceMemory memory_;
  float* values_;
};

// The quantizer's linear algebra, on the CPU back end's GEMM.
class HostAlgebra {
 public:
  // Zero `threads` means one for each core.
  explicit HostAlgebra(int threads);

  HostMatrix zeros(int64_t rows, int64_t cols) { return {*cpu_, rows, cols}; }
  ThreadPool& threads() { return threads_; }

  // sum += transpose(left) right
  void add_product(const Tensor& left, const Tensor& right, const Tensor& sum);

 private:
  std::unique_ptr<Backend> cpu_;
  ThreadPool threads_;
  DeviceMemory workspace_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace tonic
