#include <algorithm>

#include "backend/cpu/kernels.h"
#include "backend/cpu/packing.h"
#include "core/error.h"

namespace tonic::cpu::scalar {

namespace {

void gather_encoded(const Gather& op, Job& job) {
  const PerWorker<std::byte> codes = job.per_worker<std::byte>(1, op.table.row_bytes());
  const PerWorker<std::byte> scales = job.per_worker<std::byte>(1, op.table.scales.row_bytes());
  const PerWorker<float> values = job.per_worker<float>(1, op.out.cols);
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t t, int worker) {
    const int64_t index = op.indices ? op.indices.data<int32_t>()[t] : t;
    unpack_row(op.table, index, codes[worker].data);
    unpack_row(op.table.scales, index, scales[worker].data);
    op.table.encoding.decode(codes[worker].data, scales[worker].data, op.out.cols, values[worker].data);
    convert(values[worker].data, DType::f32, op.out.data() + t * op.out.row_bytes(), op.out.dtype,
            op.out.cols);
  });
}

}  // namespace

void run(const Gather& op, Job& job) {
  if (op.table.scales) return gather_encoded(op, job);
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

void run(const Clear& op, Job& job) {
  job.for_each_run(op.x.bytes(), [&](int64_t first, int64_t bytes) {
    std::fill_n(op.x.data() + first, bytes, std::byte{});
  });
}

void run(const Dispatch& op, Job& job) {
  const int64_t row_bytes = op.x.row_bytes();
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t route, int) {
    std::copy_n(op.x.data() + route / op.places.cols * row_bytes, row_bytes,
                op.out.data() + op.places.data<int32_t>()[route] * row_bytes);
  });
}

void run(const Relayout& op, Job& job) {
  const int64_t planes = op.extents[1];
  const int64_t lines = op.extents[2];
  job.for_each_row(op.extents[0] * planes * lines, op.extents[3], [&](int64_t line, int) {
    const auto start = [&](const Relayout::Sizes& strides) {
      return line / lines / planes * strides[0] + line / lines % planes * strides[1] +
             line % lines * strides[2];
    };
    visit_dtype(op.source.dtype, [&]<class T>(T) {
      const T* source = op.source.data<T>() + start(op.source_strides);
      T* target = op.target.data<T>() + start(op.target_strides);
      const int64_t from = op.source_strides[3];
      const int64_t to = op.target_strides[3];
      if (from == 1 && to == 1) return void(std::copy_n(source, op.extents[3], target));
      for (int64_t i = 0; i < op.extents[3]; ++i) target[i * to] = source[i * from];
    });
  });
}

void run(const Quantize& op, Job& job) {
  const int64_t width = op.x.cols;
  const PerWorker<float> widened = job.per_worker<float>(1, width);
  job.for_each_row(op.x.rows, width, [&](int64_t t, int worker) {
    float* row = widened[worker].data;
    convert(op.x.data() + t * op.x.row_bytes(), op.x.dtype, row, DType::f32, width);
    kFp8ByRow.encode(row, width, op.out.data<Fp8>() + t * width, op.scales.data<float>() + t);
  });
}

// A launch is rehearsed as it is prepared, so these throw before anything runs.
void run(const Collective&, Job&) { fail("a collective is its communicator's to prepare"); }
void run(const Cast&, Job&) { fail("{}: the CPU does not multiply in FP8", Cast::kName); }
void run(const Fp8Gemm&, Job&) { fail("{}: the CPU does not multiply in FP8", Fp8Gemm::kName); }

}  // namespace tonic::cpu::scalar
