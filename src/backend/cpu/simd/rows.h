#pragma once

// Sums and multiples of rows. A row is never split between threads.

#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

template <class T>
void run(const Add& op, Job& job) {
  job.for_each_run(op.a.count(), [&](int64_t first, int64_t count) {
    add(op.a.data<T>() + first, op.b.data<T>() + first, count, op.out.data<T>() + first);
  });
}

// The weight of a Scale's row, which is its expert's.
template <class T>
TONIC_INLINE Floats weight_of_row(const Scale& op, int64_t t) {
  if (!op.weights) return splat(1);
  const int32_t* offsets = op.offsets.data<int32_t>();
  int64_t expert = 0;
  while (offsets != nullptr && offsets[expert + 1] <= t) ++expert;
  return splat(load(row_of<T>(op.weights, expert), 1)[0]);
}

template <class T>
void run(const Scale& op, Job& job) {
  job.for_each_row(op.x.rows, op.x.cols, [&](int64_t t, int) {
    const T* x = row_of<T>(op.x, t);
    const T* gates = row_of<T>(op.gates, t);
    T* out = row_of<T>(op.out, t);
    const bool by_column = op.gates.cols > 1;
    Floats factor = weight_of_row<T>(op, t) * op.factor;
    if (op.gates && !by_column) factor *= sigmoid(load(gates, 1))[0];
    for_each_vector(op.x.cols, [=](int64_t i, int64_t count) {
      store(out + i, load(x + i, count) * (by_column ? factor * sigmoid(load(gates + i, count)) : factor),
            count);
    });
  });
}

template <class T>
void run(const ScaleGrad& op, Job& job) {
  job.for_each_row(op.x.rows, op.x.cols, [&](int64_t t, int) {
    const T* d_out = row_of<T>(op.d_out, t);
    const T* x = row_of<T>(op.x, t);
    const T* gates = row_of<T>(op.gates, t);
    const auto put = [&](int64_t i, int64_t count, Floats gradient) {
      if (gates != nullptr) gradient *= sigmoid_slope(load(gates + i, count));
      store(row_of<T>(op.d_factors, t) + i, gradient, count);
    };
    if (op.d_factors.cols == 1) return put(0, 1, splat(dot(d_out, x, op.x.cols)));
    for_each_vector(op.x.cols, [&](int64_t i, int64_t count) {
      put(i, count, load(d_out + i, count) * load(x + i, count));
    });
  });
}

template <class T>
void run(const Splice& op, Job& job) {
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t t, int) {
    T* out = row_of<T>(op.out, t);
    const auto add_columns = [&](const Tensor& x, const Splice::Columns& of) {
      for (int64_t run = 0; x && run < of.runs; ++run) {
        T* target = out + of.to + run * of.to_stride;
        add(target, row_of<T>(x, t) + of.from + run * of.from_stride, of.width, target);
      }
    };
    std::memset(static_cast<void*>(out), 0, op.out.cols * sizeof(T));
    add_columns(op.a, op.of_a);
    add_columns(op.b, op.of_b);
  });
}

// A run of equal indices belongs to whichever task holds its first token.
template <class T>
void run(const GatherGrad& op, Job& job) {
  job.for_each_row(op.d_out.rows, op.d_out.cols, [&](int64_t first, int) {
    const int32_t* order = op.order.data<int32_t>();
    const auto index_at = [&](int64_t place) { return op.indices.data<int32_t>()[order[place]]; };
    const int32_t index = index_at(first);
    if (index == op.frozen_row || (first > 0 && index_at(first - 1) == index)) return;
    for (int64_t place = first; place < op.d_out.rows && index_at(place) == index; ++place) {
      add_to(row_of<float>(op.d_table, index), row_of<T>(op.d_out, order[place]), op.d_out.cols);
    }
  });
}

template <class T>
void run(const Combine& op, Job& job) {
  job.for_each_row(op.out.rows, op.places.cols * op.out.cols, [&](int64_t t, int) {
    const int64_t width = op.out.cols;
    const int64_t active = op.places.cols;
    const View<T> routes = view_of<T>(op.routes);
    const int32_t* places = row_of<int32_t>(op.places, t);
    const float* weights = row_of<float>(op.weights, t);
    T* out = row_of<T>(op.out, t);
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats sum{};
      for (int64_t j = 0; j < active; ++j) {
        sum =
            mul_add(splat(weights != nullptr ? weights[j] : 1), load(routes[places[j]] + i, width - i), sum);
      }
      store(out + i, sum, width - i);
    }
  });
}

template <class T>
void run(const CombineGrad& op, Job& job) {
  job.for_each_row(op.routes.rows, op.routes.cols, [&](int64_t route, int) {
    const int64_t width = op.routes.cols;
    const int32_t place = op.places.data<int32_t>()[route];
    const float weight = op.weights.data<float>()[route];
    const T* d_out = row_of<T>(op.d_out, route / op.places.cols);
    T* d_route = row_of<T>(op.d_routes, place);
    op.d_weights.data<float>()[route] = dot(d_out, row_of<T>(op.routes, place), width);
    for (int64_t i = 0; i < width; i += kLanes)
      store(d_route + i, load(d_out + i, width - i) * weight, width - i);
  });
}

}  // namespace tonic::cpu::TONIC_ISA
