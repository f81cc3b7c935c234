#pragma once

// Muon. The Gram matrix is taken across the shorter side, which gives the same result for less work.

#include "backend/cpu/simd/blocking.h"
#include "backend/cpu/simd/optimizer.h"

namespace tonic::cpu::TONIC_ISA {

// out = left x right * scale + addend * addend_scale
template <class T>
struct Blend {
  View<T> out;
  float scale;
  View<T> addend;  // Null for none.
  float addend_scale;

  void operator()(int64_t row, int64_t col, const float* sums, int64_t width) const {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats added =
          addend.data != nullptr ? load(addend[row] + col + i, width - i) * addend_scale : Floats{};
      store(out[row] + col + i, mul_add(load(sums + i), splat(scale), added), width - i);
    }
  }

  template <Depth left_depth, Depth right_depth>
  void of(View<T> left, View<T> right, Extent extent, Job& job) const {
    job.in_stage([&] {
      multiply_all<Multiplied<T>>({1, extent, extent.rows, 1}, job, [&](int64_t) {
        return Product{RowMajorFactor<T, left_depth>{left}, RowMajorFactor<T, right_depth>{right}, extent,
                       *this};
      });
    });
  }
};

// Drives the singular values of x towards one, and returns the view that holds the result.
template <class T>
View<T> orthogonalise(View<T> x, int64_t rows, int64_t cols, Job& job) {
  constexpr Depth kAlong = Depth::along_rows;
  constexpr Depth kDown = Depth::down_columns;
  const int64_t side = std::min(rows, cols);
  View<T> next = job.shared<T>(rows, cols);
  const Blend<T> gram{job.shared<T>(side, side), 1};
  const Blend<T> polynomial{job.shared<T>(side, side), Muon::kQuintic, gram.out, Muon::kCubic};
  for (int i = 0; i < Muon::kIterations; ++i) {
    const bool is_wide = rows == side;
    is_wide ? gram.template of<kAlong, kAlong>(x, x, {side, side, cols}, job)
            : gram.template of<kDown, kDown>(x, x, {side, side, rows}, job);
    polynomial.template of<kAlong, kDown>(gram.out, gram.out, {side, side, side}, job);
    Blend<T>{next, 1, x, Muon::kLinear}.template of<kAlong, kDown>(
        is_wide ? polynomial.out : x, is_wide ? x : polynomial.out, {rows, cols, side}, job);
    std::swap(x, next);
  }
  return x;
}

// T is the type in which the step is orthogonalised.
template <class T>
void run_muon(const Muon& op, Job& job) {
  const int64_t rows = op.master.rows;
  const int64_t cols = op.master.cols;
  const auto clear_gradient = [&](int64_t row) {
    std::memset(row_of<float>(op.gradient, row), 0, cols * sizeof(float));
  };
  if (!job.is_rehearsal() && Descent(op).is_skipped) {
    return job.for_each_row(rows, cols, [&](int64_t row, int) { clear_gradient(row); });
  }

  // The gradient's memory holds the direction until its length is known.
  job.for_each_run(op.master.count(), [&](int64_t start, int64_t length) {
    const Descent controls(op);
    float* gradient = op.gradient.data<float>() + start;
    float* momentum = op.momentum.data<float>() + start;
    for (int64_t i = 0; i < length; i += kLanes) {
      const Floats fresh = load(gradient + i, length - i) * controls.clip * (1 - controls.beta1);
      const Floats average = mul_add(load(momentum + i, length - i), splat(controls.beta1), fresh);
      store(momentum + i, average, length - i);
      store(gradient + i, mul_add(average, splat(controls.beta1), fresh), length - i);
    }
  });
  const float shrink = 1 / std::max(length_of(op.gradient, job), Muon::kMinNorm);
  const View<T> direction = job.shared<T>(rows, cols);
  job.for_each_row(rows, cols, [&](int64_t row, int) {
    const float* source = row_of<float>(op.gradient, row);
    for (int64_t i = 0; i < cols; i += kLanes) store(direction[row] + i, load(source + i, cols - i) * shrink);
    clear_gradient(row);
  });

  const View<T> step = orthogonalise(direction, rows, cols, job);
  job.for_each_row(rows, cols, [&](int64_t row, int) {
    const Descent controls(op);
    const float rate = controls.learning_rate * Muon::kRms * sqrtf(std::max(rows, cols));
    float* master = row_of<float>(op.master, row);
    for (int64_t i = 0; i < cols; i += kLanes) {
      store(master + i,
            mul_add(load(master + i, cols - i), splat(controls.kept), load(step[row] + i, cols - i) * -rate),
            cols - i);
    }
    if (op.weight) copy(master, cols, row_of<Bf16>(op.weight, row));
  });
}

template <class>
void run(const Muon& op, Job& job) {
  op.weight ? run_muon<Bf16>(op, job) : run_muon<float>(op, job);
}

}  // namespace tonic::cpu::TONIC_ISA
