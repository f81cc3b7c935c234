#include "quantize/host_matrices.h"

#include "backend/cpu/cpu_backend.h"
#include "core/host.h"

namespace tonic {

HostMatrix::HostMatrix(Backend& cpu, int64_t rows, int64_t cols)
    : tensor_(Tensor::unplaced(DType::f32, rows, cols)),
      memory_(cpu.allocate(tensor_.bytes())),
      values_(reinterpret_cast<float*>(memory_.get())) {
  tensor_.storage->address = memory_.get();
}

HostAlgebra::HostAlgebra(int threads)
    : cpu_(open_cpu_backend(threads, supported_cpu_isas().front())),
      threads_(threads > 0 ? threads : usable_cores()) {}

void HostAlgebra::add_product(const Tensor& left, const Tensor& right, const Tensor& sum) {
  const Op op = LinearWeightGrad{left, right, sum};
  check(op);
  const Kernel kernel = cpu_->prepare(op);
  if (kernel.workspace_bytes > workspace_bytes_) {
    workspace_bytes_ = kernel.workspace_bytes;
    workspace_ = cpu_->allocate(workspace_bytes_);
  }
  kernel.launch(workspace_.get());
}

}  // namespace tonic
