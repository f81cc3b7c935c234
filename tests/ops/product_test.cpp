// Equalities between the forms of a product. On a GPU the sizes reach the large product, with several tiles
// for each block and ragged edges.

#include <algorithm>

#include "ops/rig.h"
#include "support/devices.h"

namespace tonic {
namespace {

class ProductForms : public DeviceTest<> {
 protected:
  bool real_sizes() const { return !backend().info().is_host && dtype() == DType::bf16; }
  Rig new_rig() const { return {backend(), dtype(), dtype(), backend().info().fp8_products}; }

  // A product that lacks only its outputs.
  static Linear factors(Rig& rig, int64_t rows, int64_t weight_rows, int64_t inputs, bool fp8) {
    Linear op{.x = rig.activations(rows, inputs)};
    op.weight =
        fp8 ? rig.fp8_weight(weight_rows, inputs, kRowMajor) : rig.weight(weight_rows, inputs, kRowMajor);
    if (fp8) op.weight_scales = rig.floats(DType::f32, weight_rows, 1, 1e-4, 1e-3);
    if (!fp8 || !rig.fp8_products()) return op;
    const Quantize quantized =
        rig.emit(Quantize{op.x, rig.poisoned(DType::fp8, rows, inputs), rig.poisoned(DType::f32, rows, 1)});
    op.x = quantized.out;
    op.x_scales = quantized.scales;
    return op;
  }
};

TEST_P(ProductForms, EpiloguesGiveTheBitsOfSeparateOps) {
  const int64_t rows = real_sizes() ? 2750 : 19;
  const int64_t width = real_sizes() ? 1496 : 24;
  const int64_t inputs = real_sizes() ? 464 : 32;
  const GluShape clamped{1.702F, 2, 1};
  for (const auto& [fp8, glu] : {std::pair{false, GluShape{}}, {false, clamped}, {true, GluShape{}}}) {
    SCOPED_TRACE(fp8 ? "FP8" : "plain");
    Rig rig = new_rig();
    const auto output = [&](const char* name, int64_t halves) {
      return rig.output(name, rows, halves * width);
    };
    Linear plain = factors(rig, rows, 2 * width, inputs, fp8);
    Linear gating = plain;
    plain.out = output("gate_up", 2);
    rig.emit(plain);

    rig.emit(Glu{plain.out, output("gated", 1), glu});
    gating.glu = glu;
    for (const Tensor& out : {Tensor{}, output("gate_up", 2)}) {
      gating.out = out;
      gating.gated = output("gated", 1);
      rig.emit(gating);
    }

    // A product of so few terms is summed in order by any library.
    if (!fp8) {
      LinearInputGrad grad{.d_out = plain.x,
                           .weight = rig.weight(inputs, width, kRowMajor),
                           .d_x = rig.poisoned(dtype(), rows, width)};
      rig.emit(grad);
      rig.emit(GluGrad{grad.d_x, plain.out, output("d_gate_up", 2), glu});
      rig.emit(LinearInputGrad{
          grad.d_out, grad.weight, {}, output("d_gate_up", 2), {}, plain.out, output("gated", 1), glu});
    }
    expect_namesakes_equal(rig);
  }
}

TEST_P(ProductForms, ExpertsGiveTheBitsOfDenseProducts) {
  using Offsets = std::vector<double>;
  const Offsets offsets = real_sizes() ? Offsets{0, 1, 1, 1300, 1428, 1557, 3000} : Offsets{0, 1, 1, 30};
  const int64_t experts = std::ssize(offsets) - 1;
  const auto rows = static_cast<int64_t>(offsets.back());
  const int64_t outputs = real_sizes() ? 2312 : 24;
  for (const bool fp8 : {false, true}) {
    SCOPED_TRACE(fp8 ? "FP8" : "plain");
    Rig rig = new_rig();
    Linear routed = factors(rig, rows, experts * outputs, real_sizes() ? 640 : 32, fp8);
    routed.bias = rig.activations(experts * outputs, 1);
    routed.offsets = rig.given(DType::i32, experts + 1, offsets);
    routed.out = rig.output("out", rows, outputs);
    rig.emit(routed);

    const Tensor out = rig.output("out", rows, outputs);
    for (int64_t expert = 0; expert < experts; ++expert) {
      const auto first = static_cast<int64_t>(offsets[expert]);
      const int64_t count = static_cast<int64_t>(offsets[expert + 1]) - first;
      const auto own = [&](const Tensor& stack) { return stack.slice(expert * outputs, outputs); };
      if (count == 0) continue;
      rig.emit(Linear{routed.x.slice(first, count), routed.x_scales.slice(first, count), own(routed.weight),
                      own(routed.weight_scales), out.slice(first, count), own(routed.bias)});
    }
    expect_namesakes_equal(rig);
  }
}

INSTANTIATE_TEST_SUITE_P(, ProductForms, on_every_device(), DeviceTestName());

}  // namespace
}  // namespace tonic
