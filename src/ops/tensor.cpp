#include "ops/tensor.h"

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {

Tensor Tensor::unplaced(DType dtype, int64_t rows, int64_t cols) {
  const Storage storage{.bytes = checked_product({rows, cols, size_of(dtype)})};
  return {.storage = std::make_shared<Storage>(storage), .dtype = dtype, .rows = rows, .cols = cols};
}

Tensor Tensor::slice(int64_t first_row, int64_t row_count) const {
  return storage ? view(first_row * cols, row_count, cols) : Tensor{};
}

Tensor Tensor::view(int64_t first, int64_t view_rows, int64_t view_cols) const {
  if (packed || first < 0 || view_rows < 0 || first + view_rows * view_cols > count()) {
    fail("cannot view [{}, {}] from element {} of {}", view_rows, view_cols, first, describe());
  }
  return {storage, offset + first * size_of(dtype), dtype, view_rows, view_cols};
}

std::string Tensor::describe() const {
  return storage ? fmt::format("{}{}[{}, {}]", packed ? "packed " : "", name_of(dtype), rows, cols)
                 : "nothing";
}

}  // namespace tonic
