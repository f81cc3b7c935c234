#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/encoding.h"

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
  // writes may be packed, and only Linear's weight, the scales of its groups and Gather's table accept one.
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

// A GEMM's operand: codes, with the scales that give them their values. Any Tensor is a plain one.
struct EncodedTensor : Tensor {
  Encoding encoding;
  Tensor scales;

  EncodedTensor(Tensor codes = {}, Encoding its_encoding = {}, Tensor its_scales = {})
      : Tensor(std::move(codes)), encoding(its_encoding), scales(std::move(its_scales)) {}

  // A row's scale can wait for a GEMM's epilogue, while those of groups belong in its main loop. Each of
  // these is absent where the scales are of the other kind.
  Tensor row_scales() const { return encoding.is_grouped() ? Tensor{} : scales; }
  Tensor group_scales() const { return encoding.is_grouped() ? scales : Tensor{}; }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the scales must follow their rows.
  EncodedTensor slice(int64_t first_row, int64_t row_count) const {
    return {Tensor::slice(first_row, row_count), encoding, scales.slice(first_row, row_count)};
  }
};

}  // namespace tonic
