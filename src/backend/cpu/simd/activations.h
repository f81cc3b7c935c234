#pragma once

// Gated units, GELU and the soft cap, and their gradients.

#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// A row's ups, or their gradients: in a tensor of their own, or after the gates.
template <class T>
TONIC_INLINE T* ups_of(const Tensor& gate_up, const Tensor& up, int64_t row) {
  return up ? row_of<T>(up, row) : row_of<T>(gate_up, row) + gate_up.cols / 2;
}

// slope + cubics * cubic * x^2: with one, the sigmoid's argument over x; with three, its derivative.
TONIC_INLINE Floats steepness(Floats x, const GluShape& shape, int cubics) {
  return mul_add(x * (cubics * shape.cubic), x, splat(shape.slope));
}

template <class T>
void run(const Glu& op, Job& job) {
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t t, int) {
    const GluShape shape = op.shape;
    const T* gates = row_of<T>(op.gate_up, t);
    const T* ups = ups_of<T>(op.gate_up, op.up, t);
    T* out = row_of<T>(op.out, t);
    for_each_vector(op.out.cols, [=](int64_t i, int64_t count) {
      const Floats gate = min(splat(shape.limit), load(gates + i, count));
      const Floats up = clamp(load(ups + i, count), shape.limit);
      store(out + i, gate * sigmoid(gate * steepness(gate, shape, 1)) * (up + shape.shift), count);
    });
  });
}

template <class T>
void run(const GluGrad& op, Job& job) {
  job.for_each_row(op.d_out.rows, op.d_out.cols, [&](int64_t t, int) {
    const GluShape shape = op.shape;
    const T* d_out = row_of<T>(op.d_out, t);
    const T* gates = row_of<T>(op.gate_up, t);
    const T* ups = ups_of<T>(op.gate_up, op.up, t);
    T* d_gates = row_of<T>(op.d_gate_up, t);
    T* d_ups = ups_of<T>(op.d_gate_up, op.d_up, t);
    for_each_vector(op.d_out.cols, [=](int64_t i, int64_t count) {
      const Floats raw_gate = load(gates + i, count);
      const Floats raw_up = load(ups + i, count);
      const Floats gate = min(splat(shape.limit), raw_gate);
      const Floats up = clamp(raw_up, shape.limit);
      const Floats open = sigmoid(gate * steepness(gate, shape, 1));
      const Floats passed = load(d_out + i, count) * open;
      const Floats d_gate =
          passed * (up + shape.shift) * mul_add(gate * steepness(gate, shape, 3), 1.0F - open, splat(1));
      store(d_gates + i, gate == raw_gate ? d_gate : Floats{}, count);
      store(d_ups + i, up == raw_up ? passed * gate : Floats{}, count);
    });
  });
}

// kLinear + cubics * kCubic * x^2: with one, the sigmoid's argument over x; with three, its derivative.
TONIC_INLINE Floats gelu_polynomial(Floats x, int cubics) {
  return mul_add(x * x, splat(cubics * Gelu::kCubic), splat(Gelu::kLinear));
}

template <class T>
void run(const Gelu& op, Job& job) {
  job.for_each_run(op.x.count(), [&](int64_t first, int64_t length) {
    const T* inputs = op.x.data<T>() + first;
    T* out = op.out.data<T>() + first;
    for (int64_t i = 0; i < length; i += kLanes) {
      const Floats x = load(inputs + i, length - i);
      store(out + i, x * sigmoid(x * gelu_polynomial(x, 1)), length - i);
    }
  });
}

template <class T>
void run(const GeluGrad& op, Job& job) {
  job.for_each_run(op.x.count(), [&](int64_t first, int64_t length) {
    const T* inputs = op.x.data<T>() + first;
    const T* d_out = op.d_out.data<T>() + first;
    T* d_x = op.d_x.data<T>() + first;
    for (int64_t i = 0; i < length; i += kLanes) {
      const Floats x = load(inputs + i, length - i);
      const Floats open = sigmoid(x * gelu_polynomial(x, 1));
      const Floats slope = open * mul_add(x * (1.0F - open), gelu_polynomial(x, 3), splat(1));
      store(d_x + i, load(d_out + i, length - i) * slope, length - i);
    }
  });
}

template <class T>
void run(const SoftCap& op, Job& job) {
  job.for_each_run(op.x.count(), [&](int64_t first, int64_t length) {
    const T* x = op.x.data<T>() + first;
    T* out = op.out.data<T>() + first;
    for_each_vector(length, [=, cap = op.cap](int64_t i, int64_t count) {
      store(out + i, mul_add(sigmoid(load(x + i, count) * (2 / cap)), splat(2 * cap), splat(-cap)), count);
    });
  });
}

template <class T>
void run(const SoftCapGrad& op, Job& job) {
  job.for_each_run(op.x.count(), [&](int64_t first, int64_t length) {
    const T* x = op.x.data<T>() + first;
    const T* d_out = op.d_out.data<T>() + first;
    T* d_x = op.d_x.data<T>() + first;
    for_each_vector(length, [=, cap = op.cap](int64_t i, int64_t count) {
      store(d_x + i, load(d_out + i, count) * 4 * sigmoid_slope(load(x + i, count) * (2 / cap)), count);
    });
  });
}

}  // namespace tonic::cpu::TONIC_ISA
