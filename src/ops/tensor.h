#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/dtype.h"

namespace tonic {

// A run of device memory. Its size is known from the start and its address only once a Pool or an Executable
// has placed it, so whole programs are built, bound to kernels and sized before anything is allocated.
struct Storage {
  int64_t bytes = 0;
  std::byte* address = nullptr;
};

// A dense row-major matrix in a Storage. A default Tensor stands for an operand that is absent.
struct Tensor {
  std::shared_ptr<Storage> storage;
  int64_t offset = 0;  // In bytes.
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;

  // The elements are in an order that the back end chose for its products. Only a whole tensor that no op
  // writes may be packed, and only Linear's weight and weight_exponents and Gather's table accept one.
  bool packed = false;

  // A packed tensor stacks this many matrices of equal height, one for each expert.
  int64_t matrices = 1;

  // A tensor in a new Storage that has no address yet.
  static Tensor unplaced(DType dtype, int64_t rows, int64_t cols);

  explicit operator bool() const { return storage != nullptr; }
  int64_t count() const { return rows * cols; }
  int64_t row_bytes() const { return cols * size_of(dtype); }
  int64_t bytes() const { return rows * row_bytes(); }

  // Null for an absent tensor. Valid at launch, not while preparing.
  template <class T = std::byte>
  T* data() const {
    return storage ? reinterpret_cast<T*>(storage->address + offset) : nullptr;
  }

  // Some of the rows. A slice of an absent tensor is absent.
  Tensor slice(int64_t first_row, int64_t row_count) const;

  // The elements from `first` on, as a matrix of another shape.
  Tensor view(int64_t first, int64_t view_rows, int64_t view_cols) const;

  std::string describe() const;  // "bf16[128, 768]"
};

}  // namespace tonic
