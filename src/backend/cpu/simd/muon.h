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
  const Blend<T> polynomial{job.shared<T>(side, side), Orthogonalise::kQuintic, gram.out,
                            Orthogonalise::kCubic};
  for (int i = 0; i < Orthogonalise::kIterations; ++i) {
    const bool is_wide = rows == side;
    is_wide ? gram.template of<kAlong, kAlong>(x, x, {side, side, cols}, job)
            : gram.template of<kDown, kDown>(x, x, {side, side, rows}, job);
    polynomial.template of<kAlong, kDown>(gram.out, gram.out, {side, side, side}, job);
    Blend<T>{next, 1, x, Orthogonalise::kLinear}.template of<kAlong, kDown>(
        is_wide ? polynomial.out : x, is_wide ? x : polynomial.out, {rows, cols, side}, job);
    std::swap(x, next);
  }
  return x;
}

template <class T>
void run(const Orthogonalise& op, Job& job) {
  const int64_t rows = op.rows();
  const int64_t cols = op.x.cols;
  for (int64_t first = 0; first < op.x.rows; first += rows) {
    job.in_stage([&] {
      const float shrink = 1 / std::max(length_of<T>(op.x, first, rows, job), Orthogonalise::kMinNorm);
      const View<T> x = job.shared<T>(rows, cols);
      job.for_each_row(rows, cols, [&](int64_t row, int) {
        const T* source = row_of<T>(op.x, first + row);
        for (int64_t i = 0; i < cols; i += kLanes)
          store(x[row] + i, load(source + i, cols - i) * shrink, cols - i);
      });
      const View<T> result = orthogonalise(x, rows, cols, job);
      job.for_each_row(rows, cols,
                       [&](int64_t row, int) { copy(result[row], cols, row_of<T>(op.x, first + row)); });
    });
  }
}

template <class T, class State>
void run_muon(const MuonDirection& op, Job& job) {
  job.for_each_run(op.gradient.count(), [&](int64_t start, int64_t length) {
    const Descent controls(op);
    State* gradient = op.gradient.data<State>();
    State* momentum = op.momentum.data<State>();
    T* direction = op.direction.data<T>();
    if (controls.is_skipped) std::memset(direction + start, 0, length * sizeof(T));
    for (int64_t i = start; i < start + length && !controls.is_skipped; i += kLanes) {
      const int64_t count = start + length - i;
      const Floats fresh = load(gradient + i, count) * controls.clip * (1 - controls.beta1);
      const Floats average = mul_add(load(momentum + i, count), splat(controls.beta1), fresh);
      controls.store_state(momentum, i, average, count, StochasticRounding::first);
      store(direction + i, mul_add(average, splat(controls.beta1), fresh), count);
    }
    std::memset(gradient + start, 0, length * sizeof(State));
  });
}

template <class T, class State>
void run_muon(const MuonUpdate& op, Job& job) {
  job.for_each_run(op.master.count(), [&](int64_t start, int64_t length) {
    const Descent controls(op);
    const float rate = controls.learning_rate * op.scale;
    State* master = op.master.data<State>();
    for (int64_t i = start; i < start + length && !controls.is_skipped; i += kLanes) {
      const int64_t count = start + length - i;
      const Floats updated = mul_add(load(master + i, count), splat(controls.kept(op.decays)),
                                     load(op.direction.data<T>() + i, count) * -rate);
      controls.store_state(master, i, updated, count, StochasticRounding::master);
      if (op.weight) store(op.weight.data<Bf16>() + i, updated, count);
    }
  });
}

template <class T>
void run(const MuonDirection& op, Job& job) {
  op.momentum.dtype == DType::f32 ? run_muon<T, float>(op, job) : run_muon<T, T>(op, job);
}

template <class T>
void run(const MuonUpdate& op, Job& job) {
  op.master.dtype == DType::f32 ? run_muon<T, float>(op, job) : run_muon<T, T>(op, job);
}

}  // namespace tonic::cpu::TONIC_ISA
