#pragma once

#include <vector>

#include "ops/backend.h"

namespace tonic {

// Tensors that live as long as the pool, in one allocation whose size is known before it is made.
class Pool {
 public:
  explicit Pool(Backend& backend) : backend_(backend) {}

  Tensor add(DType dtype, int64_t rows, int64_t cols);
  Tensor add_packed(DType dtype, int64_t rows, int64_t cols, int64_t matrices = 1);

  template <class Record>
  Tensor add_records(int64_t count) {
    return add(DType::i32, count, kWordsIn<Record>);
  }

  int64_t bytes() const { return bytes_; }

  // Gives every tensor its address. They start as zeros.
  void allocate();

 private:
  Tensor place(Tensor tensor);

  Backend& backend_;
  std::vector<std::shared_ptr<Storage>> storages_;
  int64_t bytes_ = 0;
  DeviceMemory memory_;
};

// Throws unless the device has this much memory free. `purpose` begins the message, and any advice ends it.
void require_memory(const Backend& backend, int64_t bytes, std::string_view purpose,
                    const std::function<std::string(int64_t free)>& advise = {});

}  // namespace tonic
