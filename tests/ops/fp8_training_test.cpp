#include <limits>

#include "backend/ref/reference.h"
#include "check/rig.h"
#include "ops/tensor_scale.h"
#include "support/devices.h"
#include "support/expect_error.h"
#include "support/tensors.h"

namespace tonic {
namespace {

TEST(TensorScale, IsTheLeastPowerOfFourThatFits) {
  const Random random(0);
  for (int i = 0; i < 1000; ++i) {
    const float abs_max = i < 20 ? std::ldexp(Fp8::kMax, i - 10) : std::exp2(10 * random.bell(i));
    const float scale = tensor_scale(abs_max);
    EXPECT_EQ(scale, std::exp2(2.0F * std::round(std::log2(scale) / 2)));
    EXPECT_LE(abs_max / scale, Fp8::kMax);
    EXPECT_GT(abs_max / scale, Fp8::kMax / 4);
  }
  EXPECT_TRUE(std::isnormal(tensor_scale(0) * tensor_scale(0)));
  EXPECT_TRUE(std::isinf(tensor_scale(std::numeric_limits<float>::quiet_NaN())));
}

// Completes a Cast whose inputs are filled in. Its three results are to be compared.
Cast emit_cast(Rig& rig, Cast cast, const Tensor& guess) {
  cast.out = rig.expect_exactly("out", rig.poisoned(DType::fp8, cast.x.rows, cast.x.cols));
  cast.transposed = rig.expect_exactly("transposed", rig.poisoned(DType::fp8, cast.x.cols, cast.x.rows));
  cast.scale = rig.expect_exactly("scale", rig.poisoned(DType::f32, 1, 1));
  cast.guess = guess;
  return rig.emit(cast);
}

class Fp8Training : public DeviceTest<> {
 protected:
  // The last has more tiles than a GPU has blocks.
  std::vector<std::pair<int, int>> shapes() const {
    if (backend().info().is_host) return {{16, 16}, {48, 32}};
    return {{16, 16}, {144, 48}, {272, 400}, {is_real_gpu(backend()) ? 11008 : 272, 1040}};
  }
};

TEST_P(Fp8Training, CastsAsTheReferenceDoesWhateverTheGuess) {
  for (const auto& [rows, cols] : shapes()) {
    const auto run_on = [rows = rows, cols = cols](Backend& runner, const std::vector<double>& guesses) {
      Rig rig(runner, DType::bf16);
      const Tensor x = rig.activations(rows, cols, 1e-3);
      for (const double guess : guesses) emit_cast(rig, {.x = x}, rig.given(DType::f32, 1, {guess}));
      return rig.run();
    };
    const auto wanted = run_on(*open_reference_backend(), {0});
    const double right = wanted[2].values[0];
    const auto got = run_on(backend(), {right, right / 4, right * 4, 0});
    for (size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(got[i].values == wanted[i % 3].values) << got[i].name << " with guess " << i / 3;
  }
}

TEST_P(Fp8Training, FusedSwigluGivesTheUnfusedBits) {
  const GluShape glu{1.702F, 3, 1};
  for (const auto& [rows, cols] : shapes()) {
    Rig rig(backend(), dtype());
    const Tensor gate_up = rig.activations(rows, 2 * cols, 2);
    const Tensor d_gated = rig.activations(rows, cols, 1e-4);
    const Tensor guess = rig.poisoned(DType::f32, 1, 1);
    // Only a temporary can be fused away.
    for (const bool fusible : {true, false}) {
      const auto between = [&, rows = rows](int64_t width) {
        return fusible ? rig.temporary(rows, width) : rig.poisoned(dtype(), rows, width);
      };
      emit_cast(rig, {.x = rig.emit(Glu{gate_up, between(cols), glu}).out}, guess);
      emit_cast(rig, {.x = rig.emit(GluGrad{d_gated, gate_up, between(2 * cols), glu}).d_gate_up}, guess);
    }
    const auto results = rig.run();
    EXPECT_EQ(rig.ops_saved(), backend().info().is_host ? 0 : 2);
    for (size_t i = 0; i < 6; ++i) EXPECT_TRUE(results[i].values == results[i + 6].values) << results[i].name;
  }
}

TEST_P(Fp8Training, WhatIsNotFiniteReachesTheScale) {
  for (const double bad :
       {-std::numeric_limits<double>::infinity(), std::numeric_limits<double>::quiet_NaN()}) {
    std::vector<double> values(32 * 16, 1);
    values[77] = bad;
    Rig rig(backend(), dtype());
    emit_cast(rig, {.x = rig.given(dtype(), 32, values)}, rig.poisoned(DType::f32, 1, 1));
    EXPECT_TRUE(std::isinf(rig.run()[2].values[0]));
  }
}

// The tensor cores sum FP8 products in less than a float, which is allowed the error of one rounding to bf16.
TEST_P(Fp8Training, ProductsAgreeWithTheReference) {
  const auto run_on = [](Backend& runner, DType storage) {
    Rig rig(runner, storage, DType::bf16, runner.info());
    for (const auto& [rows, cols, depth] : {std::tuple{16, 16, 16}, {144, 48, 400}, {32, 272, 16384}}) {
      Fp8Gemm product{.a = rig.fp8_codes(rows, depth, kRowMajor),
                      .a_scale = rig.given(DType::f32, 1, {0x1p-8}),
                      .b = rig.fp8_codes(cols, depth, kRowMajor),
                      .b_scale = rig.given(DType::f32, 1, {0x1p-10}),
                      .bias = rig.activations(cols, 1),
                      .out = rig.output("with a bias", rows, cols, 2)};
      rig.emit(product);
      product.bias = {};
      product.addend = product.out = rig.expect("narrow total", rig.activations(rows, cols), 2);
      rig.emit(product);
      product.addend = product.out = rig.expect("wide total", rig.floats(rig.wide(), rows, cols), 1);
      rig.emit(product);
    }
    return rig.run();
  };
  const auto wanted = run_on(*open_reference_backend(), DType::f64);
  for (size_t i = 0; const Rig::Result& got : run_on(backend(), dtype())) {
    const std::vector<double>& values = wanted[i++].values;
    EXPECT_LE(distance(got.values, values), got.tolerance * length_of(values))
        << got.name << ", " << got.cols;
  }
}

INSTANTIATE_TEST_SUITE_P(, Fp8Training,
                         testing::Combine(testing::Values("reference", gpu_kind()),
                                          testing::Values(DType::bf16)),
                         DeviceTestName());

TEST(Fp8OnTheCpu, IsRefusedByName) {
  const auto cpu = open_backend("cpu", 1);
  Rig rig(*cpu, DType::bf16);
  emit_cast(rig, {.x = rig.activations(16, 16)}, rig.poisoned(DType::f32, 1, 1));
  EXPECT_ERROR(rig.run(), "cast: the CPU does not multiply in FP8");
}

}  // namespace
}  // namespace tonic
