#include "check/cases.h"
#include "core/mxfp4.h"

namespace tonic {
namespace {

struct Shape {
  int64_t rows;
  int64_t outputs;
  int64_t inputs;
  std::vector<double> offsets;  // None for a dense product.

  std::string name() const {
    return fmt::format("{}x{}x{}{}", rows, outputs, inputs, offsets.empty() ? "" : "_routed");
  }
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
  const Linear up = rig.emit(Linear{.x = x,
                                    .weight = rig.weight(2 * shape.weight_rows(), inputs, kRowMajor),
                                    .out = rig.output("gate_up", rows, 2 * outputs),
                                    .bias = rig.activations(2 * shape.weight_rows(), 1),
                                    .offsets = offsets});
  rig.emit(Glu{up.out, rig.output("gated", rows, outputs, 3), glu});
  const Tensor d_out = rig.activations(rows, outputs);
  const Tensor gate_up = rig.activations(rows, 2 * inputs);
  const Tensor d_gated =
      rig.emit(LinearInputGrad{d_out, weight, {}, rig.temporary(rows, inputs), offsets}).d_x;
  rig.emit(Glu{gate_up, rig.output("gated again", rows, inputs), glu});
  rig.emit(GluGrad{d_gated, gate_up, rig.output("d_gate_up", rows, 2 * inputs, 2), glu});
  const Tensor d_weight = rig.expect("d_weight", rig.poisoned(rig.wide(), shape.weight_rows(), inputs), 0);
  rig.emit(LinearWeightGrad{d_out, x, d_weight, offsets, /*overwrites=*/true});
}

void fp8_linear(Rig& rig, const Shape& shape, Encoding encoding) {
  const auto& [rows, outputs, inputs, _] = shape;
  const bool quantizes = rig.multiplies_in_fp8(encoding);
  Linear op{.x = rig.activations(rows, inputs),
            .weight = rig.weight(shape.weight_rows(), inputs, shape.matrices(), encoding),
            .out = rig.output("out", rows, outputs, encoding.is_grouped() && !quantizes ? 2 : 1),
            .bias = rows % 2 == 1 ? rig.activations(shape.weight_rows(), 1, 0.2) : Tensor{},
            .offsets = shape.offsets_in(rig)};
  if (quantizes) {
    op.x = rig.emit(Quantize{op.x, rig.expect_exactly("x", rig.poisoned(DType::fp8, rows, inputs)),
                             rig.expect_exactly("scales", rig.poisoned(DType::f32, rows, 1))})
               .result();
  }
  rig.emit(op);
}

void mxfp4_linear(Rig& rig, const Shape& shape, double typical_exponent) {
  const int64_t rows = shape.weight_rows();
  std::vector<double> exponents = rig.random_ids(rows * shape.inputs / kMxBlock, 6);
  for (double& exponent : exponents) exponent += exponent == 0 ? 0 : typical_exponent - 3;
  const Linear op = rig.emit(Linear{
      .x = rig.activations(shape.rows, shape.inputs),
      .weight = {rig.given(DType::u8, rows, rig.random_ids(rows * shape.inputs / 2, 256), shape.matrices()),
                 kMxfp4, rig.given(DType::u8, rows, exponents, shape.matrices())},
      .out = rig.output("out", shape.rows, shape.outputs),
      .bias = rig.activations(rows, 1, 0.1),
      .offsets = shape.offsets_in(rig)});
  if (shape.rows < 8) rig.emit(Gather{.table = op.weight, .out = rig.output("widened", rows, shape.inputs)});
}

// A CPU rounds the inputs to eight bits, and a GPU the weights and their factors to bf16. Either costs about
// twice what rounding the result does, and the reference does neither.
void integer_linear(Rig& rig, const Shape& shape, Encoding encoding) {
  constexpr int kRoundings = 3;
  const auto& [rows, outputs, inputs, _] = shape;
  const EncodedTensor weight = rig.weight(shape.weight_rows(), inputs, shape.matrices(), encoding);
  rig.emit(Linear{.x = rig.activations(rows, inputs),
                  .weight = weight,
                  .out = rig.expect("out", rig.poisoned(rig.dtype(), rows, outputs), kRoundings, DType::bf16),
                  .bias = rows % 2 == 1 ? rig.activations(shape.weight_rows(), 1, 0.2) : Tensor{},
                  .offsets = shape.offsets_in(rig)});
  if (rows > 3) return;
  rig.emit(Gather{.table = weight, .out = rig.output("widened", weight.rows, inputs)});
  rig.emit(Gather{.table = weight,
                  .indices = rig.given(DType::i32, 5, rig.random_ids(5, weight.rows)),
                  .out = rig.output("looked up", 5, inputs)});
}

// The tensor cores sum FP8 products in less than a float, which is allowed the error of one rounding to bf16.
void fp8_training(Rig& rig) {
  constexpr int64_t kRows = 144;
  constexpr int64_t kCols = 48;
  constexpr int64_t kDepth = 400;
  const Cast cast =
      rig.emit(Cast{.x = rig.given(DType::bf16, kRows, rig.random_ids(kRows * kDepth, 200)),
                    .out = rig.expect_exactly("out", rig.poisoned(DType::fp8, kRows, kDepth)),
                    .transposed = rig.expect_exactly("transposed", rig.poisoned(DType::fp8, kDepth, kRows)),
                    .scale = rig.expect_exactly("scale", rig.poisoned(DType::f32, 1, 1)),
                    .guess = rig.given(DType::f32, 1, {0})});
  rig.emit(Fp8Gemm{.a = cast.out,
                   .a_scale = cast.scale,
                   .b = rig.fp8_codes(kCols, kDepth, kRowMajor),
                   .b_scale = rig.given(DType::f32, 1, {0x1p-10}),
                   .out = rig.output("product", kRows, kCols, 2)});
}

}  // namespace

OpCase fp8_training_case() { return {"fp8_training", fp8_training}; }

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
    const std::string name = shape.name();
    cases.add("linear", name, linear, shape);
    cases.add("linear_epilogues", name, linear_epilogues, shape);
    cases.add("fp8_linear", name, fp8_linear, shape, kFp8ByRow);
    cases.add("fp8_weight_linear", name, fp8_linear, shape, kFp8WeightOnly);
    cases.add("fp8_group_linear", name, fp8_linear, shape,
              Encoding{Encoding::Codes::fp8, 1, shape.rows % 2 == 0 ? 128 : 32});
    if (shape.offsets.empty() || shape.inputs % kMxBlock != 0) continue;
    cases.add("mxfp4_linear", name, mxfp4_linear, shape, 121);
    if (shape.rows < 10) cases.add("mxfp4_linear", name + "_large", mxfp4_linear, shape, 129);
  }
  for (const Shape& shape : std::vector<Shape>{{1, 128, 128},
                                               {7, 256, 1152},
                                               {40, 128, 384},
                                               {131, 384, 256},
                                               {5, 128, 256, {0, 1, 1, 5}},
                                               {400, 256, 384, {0, 130, 400}}})
    cases.add("fp8_block_linear", shape.name(), fp8_linear, shape, kFp8ByBlock);
  for (const Encoding& encoding : integer_encodings()) {
    for (const Shape& shape : std::vector<Shape>{{1, 75, 1184},
                                                 {1, 48, 1280},
                                                 {9, 32, 2048},
                                                 {7, 96, 32},
                                                 {13, 130, 576},
                                                 {131, 200, 288},
                                                 {45, 66, 96, {0, 33, 34, 34, 45}},
                                                 {2, 64, 160, {0, 1, 1, 2}}})
      cases.add("integer_linear", label_of(encoding) + "_" + shape.name(), integer_linear, shape, encoding);
  }
  // More tiles than a GPU has multiprocessors.
  cases.add("mxfp4_linear", "100x6000x64_routed", mxfp4_linear,
            Shape{100, 6000, 64, {0, 1, 3, 40, 45, 50, 98, 100}}, 121);
}

}  // namespace tonic
