#include "core/mxfp4.h"
#include "ops/cases.h"

namespace tonic {
namespace {

struct Shape {
  int64_t rows;
  int64_t outputs;
  int64_t inputs;
  std::vector<double> offsets;  // None for a dense product.

  int64_t matrices() const { return offsets.empty() ? 1 : std::ssize(offsets) - 1; }
  int64_t weight_rows() const { return matrices() * outputs; }
  Tensor offsets_in(Rig& rig) const {
    return offsets.empty() ? Tensor{} : rig.given(DType::i32, std::ssize(offsets), offsets);
  }
};

void linear(Rig& rig, const Shape& shape) {
  const auto& [rows, outputs, inputs, _] = shape;
  const Tensor offsets = shape.offsets_in(rig);
  const Tensor x = rig.activations(rows, inputs);
  const Tensor weight = rig.weight(shape.weight_rows(), inputs, kRowMajor);
  const Tensor d_out = rig.activations(rows, outputs);
  rig.emit(Linear{.x = x, .weight = weight, .out = rig.output("out", rows, outputs), .offsets = offsets});
  rig.emit(Linear{.x = x,
                  .weight = rig.weight(shape.weight_rows(), inputs, shape.matrices()),
                  .out = rig.output("packed and biased", rows, outputs),
                  .bias = rig.activations(shape.weight_rows(), 1),
                  .offsets = offsets});
  for (const Tensor& addend : {Tensor{}, rig.activations(rows, inputs)}) {
    rig.emit(LinearInputGrad{d_out, weight, addend, rig.output("d_x", rows, inputs), offsets});
  }
  rig.emit(LinearWeightGrad{
      d_out, x, rig.expect("d_weight", rig.floats(rig.wide(), shape.weight_rows(), inputs), 0), offsets});
  rig.emit(BiasGrad{d_out, rig.expect("d_bias", rig.floats(rig.wide(), shape.weight_rows(), 1), 0), offsets});
}

void linear_epilogues(Rig& rig, const Shape& shape) {
  const auto& [rows, outputs, inputs, _] = shape;
  const GluShape glu = rows % 2 == 0 ? GluShape{} : GluShape{1.702F, 2, 1};
  const Tensor offsets = shape.offsets_in(rig);
  const Tensor x = rig.activations(rows, inputs);
  const Tensor weight = rig.weight(shape.weight_rows(), inputs, kRowMajor);
  rig.emit(Linear{.x = x,
                  .weight = rig.weight(2 * shape.weight_rows(), inputs, kRowMajor),
                  .out = rig.output("gate_up", rows, 2 * outputs),
                  .bias = rig.activations(2 * shape.weight_rows(), 1),
                  .offsets = offsets,
                  .gated = rig.output("gated", rows, outputs, 3),
                  .glu = glu});
  const Tensor d_out = rig.activations(rows, outputs);
  rig.emit(LinearInputGrad{.d_out = d_out,
                           .weight = weight,
                           .d_x = rig.output("d_gate_up", rows, 2 * inputs, 2),
                           .offsets = offsets,
                           .gate_up = rig.activations(rows, 2 * inputs),
                           .gated = rig.output("gated again", rows, inputs),
                           .glu = glu});
  const Tensor d_weight = rig.expect("d_weight", rig.poisoned(rig.wide(), shape.weight_rows(), inputs), 0);
  rig.emit(LinearWeightGrad{d_out, x, d_weight, offsets, /*overwrites=*/true});
}

void fp8_linear(Rig& rig, const Shape& shape) {
  const auto& [rows, outputs, inputs, _] = shape;
  Linear op{.x = rig.activations(rows, inputs),
            .weight = rig.fp8_weight(shape.weight_rows(), inputs, shape.matrices()),
            .weight_scales = rig.floats(DType::f32, shape.weight_rows(), 1, 1e-4, 1e-3),
            .out = rig.output("out", rows, outputs),
            .bias = rows % 2 == 1 ? rig.activations(shape.weight_rows(), 1) : Tensor{},
            .offsets = shape.offsets_in(rig)};
  if (rig.fp8_products()) {
    const Quantize quantized =
        rig.emit(Quantize{op.x, rig.expect_exactly("x", rig.poisoned(DType::fp8, rows, inputs)),
                          rig.expect_exactly("scales", rig.poisoned(DType::f32, rows, 1))});
    op.x = quantized.out;
    op.x_scales = quantized.scales;
  }
  rig.emit(op);
}

void mxfp4_linear(Rig& rig, const Shape& shape, double typical_exponent) {
  const int64_t rows = shape.weight_rows();
  std::vector<double> exponents = rig.random_ids(rows * shape.inputs / kMxBlock, 6);
  for (double& exponent : exponents) exponent += exponent == 0 ? 0 : typical_exponent - 3;
  rig.emit(Linear{
      .x = rig.activations(shape.rows, shape.inputs),
      .weight = rig.given(DType::u8, rows, rig.random_ids(rows * shape.inputs / 2, 256), shape.matrices()),
      .out = rig.output("out", shape.rows, shape.outputs),
      .bias = rig.activations(rows, 1, 0.1),
      .offsets = shape.offsets_in(rig),
      .weight_exponents = rig.given(DType::u8, rows, exponents, shape.matrices())});
}

}  // namespace

void add_product_cases(OpCases& cases) {
  const std::vector<Shape> shapes = {{1, 7, 5},
                                     {1, 96, 64},
                                     {3, 200, 328},
                                     {8, 136, 2064},
                                     {19, 67, 129},
                                     {40, 1000, 256},
                                     {64, 48, 1040},
                                     {65, 112, 96},
                                     {131, 259, 77},
                                     {600, 144, 528},
                                     {300, 520, 136},
                                     {2, 192, 64, {0, 0, 1, 1, 1, 2, 2, 2, 2}},
                                     {4, 72, 2880, {0, 1, 2, 2, 3, 4}},
                                     {37, 21, 19, {0, 20, 20, 37}},
                                     {45, 35, 96, {0, 33, 34, 36, 45}},
                                     {601, 136, 160, {0, 0, 300, 301, 429, 601}},
                                     {270, 130, 800, {0, 20, 70, 270}}};
  for (const Shape& shape : shapes) {
    const std::string name = fmt::format("{}x{}x{}{}", shape.rows, shape.outputs, shape.inputs,
                                         shape.offsets.empty() ? "" : "_routed");
    cases.add("linear", name, linear, shape);
    cases.add("linear_epilogues", name, linear_epilogues, shape);
    cases.add("fp8_linear", name, fp8_linear, shape);
    if (shape.offsets.empty() || shape.inputs % kMxBlock != 0) continue;
    cases.add("mxfp4_linear", name, mxfp4_linear, shape, 121);
    if (shape.rows < 10) cases.add("mxfp4_linear", name + "_large", mxfp4_linear, shape, 129);
  }
  // More tiles than a GPU has multiprocessors.
  cases.add("mxfp4_linear", "100x6000x64_routed", mxfp4_linear,
            Shape{100, 6000, 64, {0, 1, 3, 40, 45, 50, 98, 100}}, 121);
}

}  // namespace tonic
