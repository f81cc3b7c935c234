#pragma once

// Sums of rows. A row is never split between threads.

#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

template <class T>
void run(const Add& op, Job& job) {
  job.for_each_run(op.a.count(), [&](int64_t first, int64_t count) {
    add(op.a.data<T>() + first, op.b.data<T>() + first, count, op.out.data<T>() + first);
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
