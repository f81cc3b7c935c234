#include "ops/pool.h"

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {

Tensor Pool::add(DType dtype, int64_t rows, int64_t cols) {
  return place(Tensor::unplaced(dtype, rows, cols));
}

Tensor Pool::add_packed(DType dtype, int64_t rows, int64_t cols, int64_t matrices) {
  Tensor weight = Tensor::unplaced(dtype, rows, cols);
  weight.packed = true;
  weight.matrices = matrices;
  weight.storage->bytes = backend_.packed_bytes(weight);
  return place(weight);
}

Tensor Pool::place(Tensor tensor) {
  require(memory_ == nullptr, "a pool cannot grow once it is allocated");
  bytes_ = checked_sum({bytes_, round_up(tensor.storage->bytes, Backend::kAlignment)});
  storages_.push_back(tensor.storage);
  return tensor;
}

void Pool::allocate() {
  memory_ = backend_.allocate(bytes_);
  std::byte* next = memory_.get();
  for (const auto& storage : storages_) {
    storage->address = next;
    next += round_up(storage->bytes, Backend::kAlignment);
  }
}

void require_memory(const Backend& backend, int64_t bytes, std::string_view purpose,
                    const std::function<std::string(int64_t free)>& advise) {
  const int64_t free = backend.free_bytes();
  if (bytes <= free) return;
  fail("{} needs {} of memory, but the {} device has {} free{}", purpose, format_bytes(bytes),
       backend.info().kind, format_bytes(free), advise ? ": " + advise(free) : "");
}

}  // namespace tonic
