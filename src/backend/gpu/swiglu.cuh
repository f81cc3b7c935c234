#pragma once

// The arithmetic of SwiGLU and its like. Its own kernels and the products' epilogues share it, so they agree
// bit for bit.

#include <numbers>

#include "backend/gpu/floats.cuh"
#include "ops/records.h"

namespace tonic::gpu {

// slope + cubic * x^2. Where cubic is a constant zero, this costs nothing.
__device__ __forceinline__ float steepness(float x, float slope, float cubic) {
  return cubic == 0 ? slope : fmaf(cubic * x, x, slope);
}

// Of slope * x + cubic * x^3.
template <int N>
__device__ __forceinline__ Floats<N> sigmoid(const Floats<N>& x, float slope = 1, float cubic = 0) {
  constexpr float kToExponent = -std::numbers::log2e_v<float>;
  return each<N>([&](int i) {
    return fast_reciprocal(1 + fast_exp2(steepness(x[i], slope * kToExponent, cubic * kToExponent) * x[i]));
  });
}

// From the side on which the sigmoid is small, and so exact.
template <int N>
__device__ __forceinline__ Floats<N> sigmoid_slope(const Floats<N>& x) {
  const Floats<N> small = sigmoid(each<N>([&](int i) { return -fabsf(x[i]); }));
  return small - small * small;
}

// One run of gates and ups, which have already been rounded to the activations' dtype.
template <int N>
class Gated {
 public:
  __device__ __forceinline__ Gated(const Floats<N>& gate, const Floats<N>& up, const GluShape& shape)
      : shape_(shape),
        raw_gate_(gate),
        raw_up_(up),
        gate_(each<N>([&](int i) { return gate[i] > shape.limit ? shape.limit : gate[i]; })),
        up_(clamped(up, shape.limit) + shape.shift),
        open_(sigmoid(gate_, shape.slope, shape.cubic)) {}

  __device__ __forceinline__ Floats<N> value() const { return gate_ * open_ * up_; }

  __device__ __forceinline__ Floats<N> d_gate(const Floats<N>& d_value) const {
    return d_value * up_ * each<N>([&](int i) {
             const float growth = steepness(gate_[i], shape_.slope, 3 * shape_.cubic) * gate_[i];
             return raw_gate_[i] > shape_.limit ? 0 : open_[i] * fmaf(growth, 1 - open_[i], 1);
           });
  }

  __device__ __forceinline__ Floats<N> d_up(const Floats<N>& d_value) const {
    return through_clamp(d_value * gate_ * open_, raw_up_, shape_.limit);
  }

 private:
  GluShape shape_;
  Floats<N> raw_gate_;
  Floats<N> raw_up_;
  Floats<N> gate_;
  Floats<N> up_;
  Floats<N> open_;
};

}  // namespace tonic::gpu
