#pragma once

// Linear and its gradients. A dense layer is a mixture of one expert.

#include <cstring>

#include "backend/cpu/simd/blocking.h"
#include "backend/cpu/simd/column_sums.h"
#include "backend/cpu/simd/integer_products.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// How an op's rows are divided among experts.
struct Experts {
  const Tensor& offsets;
  int64_t all_rows;

  int64_t count() const { return offsets ? offsets.rows - 1 : 1; }
  int64_t first_row(int64_t expert) const {
    return offsets ? offsets.data<int32_t>()[expert] : expert * all_rows;
  }
  int64_t rows(int64_t expert) const { return first_row(expert + 1) - first_row(expert); }

  template <class T>
  View<T> rows_of(const Tensor& activations, int64_t expert) const {
    return view_of<T>(activations).from(first_row(expert), 0);
  }

  template <class T>
  View<T> matrix_of(const Tensor& stack, int64_t expert) const {
    return view_of<T>(stack).from(expert * (stack.rows / count()), 0);
  }

  // Of products whose rows are the experts' rows.
  Outline outline(int64_t cols, int64_t depth) const {
    return {count(), {all_rows, cols, depth}, ceil_div(all_rows, count()), std::min(count(), all_rows)};
  }
};

template <class T, class W>
void run_linear(const Linear& op, Job& job) {
  const Experts experts{op.offsets, op.x.rows};
  const auto finish_for = [&](int64_t expert) {
    const View<T> out = experts.rows_of<T>(op.out, expert);
    return [&op, out, first_output = expert * op.out.cols](int64_t row, int64_t col, const float* sums,
                                                           int64_t width) {
      const float* scales =
          op.weight.encoding.group_cols == 0 ? row_of<float>(op.weight.scales, first_output + col) : nullptr;
      const T* bias = row_of<T>(op.bias, first_output + col);
      for (int64_t i = 0; i < width; i += kLanes) {
        Floats sum = load(sums + i);
        if constexpr (std::is_same_v<W, Fp8>)
          sum = sum * (1 / kFp8Share) * (scales != nullptr ? load(scales + i, width - i) : splat(1));
        // Even adding zero has a use: it hides the one trace that padding the depth can leave, a zero's sign.
        store(out[row] + col + i, sum + (bias != nullptr ? load(bias + i, width - i) : Floats{}), width - i);
      }
    };
  };
  const auto groups_of = [&](int64_t expert) {
    const int64_t depth = std::is_same_v<W, Fp8> ? op.weight.encoding.group_cols : 0;
    return depth > 0 ? ScaleGroups{panels_of<float>(op.weight.scales, expert), depth} : ScaleGroups{};
  };
  const auto multiply_by = [&](const auto& weight_of) {
    multiply_all<Multiplied<T>>(experts.outline(op.out.cols, op.x.cols), job, [&](int64_t expert) {
      return Product{RowMajorFactor<T, Depth::along_rows>{experts.rows_of<T>(op.x, expert)},
                     weight_of(expert),
                     Extent{experts.rows(expert), op.out.cols, op.x.cols},
                     finish_for(expert),
                     Start::from_sums,
                     groups_of(expert)};
    });
  };

  if constexpr (!std::is_same_v<W, F16>) {
    if (op.weight.packed) {
      return multiply_by([&](int64_t expert) {
        const View<W> panels = panels_of<W>(op.weight, expert);
        return PackedFactor<W>{{panels.data, kGroupElements<W>, panels.stride,
                                panels_of<uint8_t>(op.weight.scales, expert).data}};
      });
    }
  }
  if constexpr (std::is_same_v<W, T>) {
    multiply_by([&](int64_t expert) {
      return RowMajorFactor<T, Depth::along_rows>{experts.matrix_of<T>(op.weight, expert)};
    });
  }
}

template <class T>
void run(const Linear& op, Job& job) {
  if constexpr (!std::is_same_v<T, F16>) {
    if (op.weight.encoding.is_integer())
      return run_integer_linear<T>(op, Experts{op.offsets, op.x.rows}, job);
    if (op.weight.encoding.codes == Encoding::Codes::mxfp4) return run_linear<T, Fp4Pair>(op, job);
    if (op.weight.encoding.codes == Encoding::Codes::fp8) return run_linear<T, Fp8>(op, job);
  }
  run_linear<T, T>(op, job);
}

template <class T>
void run(const LinearInputGrad& op, Job& job) {
  const Experts experts{op.offsets, op.d_out.rows};
  multiply_all<Multiplied<T>>(experts.outline(op.d_x.cols, op.d_out.cols), job, [&](int64_t expert) {
    const auto finish = [&op, top = experts.first_row(expert)](int64_t row, int64_t col, float* sums,
                                                               int64_t width) {
      if (op.addend) add_to(sums, row_of<T>(op.addend, top + row) + col, width);
      copy(sums, width, row_of<T>(op.d_x, top + row) + col);
    };
    return Product{RowMajorFactor<T, Depth::along_rows>{experts.rows_of<T>(op.d_out, expert)},
                   RowMajorFactor<T, Depth::down_columns>{experts.matrix_of<T>(op.weight, expert)},
                   Extent{experts.rows(expert), op.d_x.cols, op.d_out.cols}, finish, Start::apart};
  });
}

// Here an expert's rows are its product's depth.
template <class T>
void run(const LinearWeightGrad& op, Job& job) {
  if (op.overwrites && !job.is_rehearsal()) std::memset(op.d_weight.data(), 0, op.d_weight.bytes());
  const Experts experts{op.offsets, op.x.rows};
  const Outline outline{experts.count(),
                        {op.d_out.cols, op.x.cols, op.x.rows},
                        op.d_out.cols,
                        std::min(experts.count(), op.x.rows)};
  multiply_all<Multiplied<T>>(outline, job, [&](int64_t expert) {
    const View<float> d_weight = experts.matrix_of<float>(op.d_weight, expert);
    const auto finish = [d_weight](int64_t row, int64_t col, const float* sums, int64_t width) {
      add_to(d_weight[row] + col, sums, width);
    };
    return Product{RowMajorFactor<T, Depth::down_columns>{experts.rows_of<T>(op.d_out, expert)},
                   RowMajorFactor<T, Depth::down_columns>{experts.rows_of<T>(op.x, expert)},
                   Extent{op.d_out.cols, op.x.cols, experts.rows(expert)}, finish, Start::apart};
  });
}

template <class T>
void run(const BiasGrad& op, Job& job) {
  const Experts experts{op.offsets, op.d_out.rows};
  const int64_t width = op.d_out.cols;
  for (int64_t expert = 0; expert < experts.count(); ++expert) {
    job.in_stage([&] {
      const ColumnSums sums(job, job.is_rehearsal() ? op.d_out.rows : experts.rows(expert), width);
      if (job.is_rehearsal()) return;
      const View<T> d_out = experts.rows_of<T>(op.d_out, expert);
      sums.for_each_row([&](int64_t row, float* share, int) { add_to(share, d_out[row], width); });
      sums.add_into(op.d_bias.data<float>() + expert * width, width);
    });
  }
}

}  // namespace tonic::cpu::TONIC_ISA
