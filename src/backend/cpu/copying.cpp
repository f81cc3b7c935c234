#include <algorithm>

#include "backend/cpu/kernels.h"
#include "backend/cpu/packing.h"

namespace tonic::cpu::scalar {

void run(const Gather& op, Job& job) {
  const int64_t row_bytes = op.out.row_bytes();
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t t, int) {
    const int64_t index = op.indices.data<int32_t>()[t];
    std::byte* target = op.out.data() + t * row_bytes;
    if (op.table.packed) {
      unpack_row(op.table, index, target);
    } else {
      std::copy_n(op.table.data() + index * row_bytes, row_bytes, target);
    }
  });
}

void run(const Dispatch& op, Job& job) {
  const int64_t row_bytes = op.x.row_bytes();
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t route, int) {
    std::copy_n(op.x.data() + route / op.places.cols * row_bytes, row_bytes,
                op.out.data() + op.places.data<int32_t>()[route] * row_bytes);
  });
}

void run(const Quantize& op, Job& job) {
  const int64_t width = op.x.cols;
  const PerWorker<float> widened = job.per_worker<float>(1, width);
  job.for_each_row(op.x.rows, width, [&](int64_t t, int worker) {
    float* row = widened[worker].data;
    convert(op.x.data() + t * op.x.row_bytes(), op.x.dtype, row, DType::f32, width);
    op.scales.data<float>()[t] = quantize_row(row, op.out.data<Fp8>() + t * width, width);
  });
}

}  // namespace tonic::cpu::scalar
