#include "ops/cases.h"
#include "support/devices.h"

namespace tonic {
namespace {

enum class Before : uint8_t { nothing, norm, norm_of_sum, layer_norm_then_sum };
enum class After : uint8_t { nothing, glu, rotation, clipped_rotation_to_fp8 };

struct ProjectionCase {
  std::string name;
  int64_t inputs;
  int64_t outputs;
  Before before;
  After after;
  Heads heads{};
};

// Real widths where a kernel is chosen by them, and otherwise ones that leave partial tiles and stages.
const ProjectionCase kProjectionCases[] = {
    {"plain", 2048, 2048, Before::nothing, After::nothing},
    {"down", 14336, 528, Before::nothing, After::nothing},
    {"head", 384, 20016, Before::norm, After::nothing},
    {"gate_up", 4096, 2 * 2056, Before::norm_of_sum, After::glu},
    {"wide_gate_up", 640, 2 * 9000, Before::layer_norm_then_sum, After::glu},
    {"qkv", 2048, 3072, Before::norm_of_sum, After::rotation, {32, 8, 64}},
    {"wide_qkv", 256, 6144, Before::norm, After::rotation, {32, 8, 128}},
    {"clipped_qkv", 8192, 512, Before::layer_norm_then_sum, After::clipped_rotation_to_fp8, {2, 1, 128}},
    {"odd", 72, 36, Before::norm_of_sum, After::rotation, {1, 1, 12}}};

// All but the outputs.
Projection with_inputs(Rig& rig, const ProjectionCase& shape, int64_t rows, const Linear& weights) {
  constexpr int64_t kContext = 50;
  Projection op{.linear = weights};
  op.linear.x = rig.activations(rows, shape.inputs, 1, 0.25);
  if (shape.before != Before::nothing) {
    op.norm = {.x = op.linear.x, .gain = rig.activations(1, shape.inputs, 0.3, 1), .eps = kEps};
  }
  if (shape.before == Before::norm_of_sum) op.norm.add_before = rig.activations(rows, shape.inputs);
  if (shape.before == Before::layer_norm_then_sum) {
    op.norm.centered = true;
    op.norm.bias = rig.activations(1, shape.inputs);
    op.norm.add_after = rig.activations(rows, shape.inputs);
  }
  if (shape.heads.dim > 0) {
    std::vector<double> slots(rows);
    for (int64_t row = 0; row < rows; ++row) slots[row] = row == 2 ? -1 : rows + 20 - row;
    op.rotation = {.positions = rig.given(DType::i32, rows, rig.random_ids(rows, kContext)),
                   .rotary = rig.floats(DType::f32, kContext, shape.heads.dim, 0.7),
                   .slots = rig.given(DType::i32, rows, slots),
                   .heads = shape.heads,
                   .clip = shape.after == After::rotation ? kNoLimit : 1.5F};
  }
  return op;
}

Projection with_outputs(Rig& rig, const ProjectionCase& shape, Projection op) {
  const int64_t rows = op.linear.x.rows;
  if (op.norm.add_before) op.norm.sum = rig.output("sum", rows, shape.inputs);
  if (op.norm.x) op.linear.x = op.norm.out = rig.output("normalised", rows, shape.inputs);
  if (op.linear.weight_scales) {
    op.quantize = {op.linear.x, rig.poisoned(DType::fp8, rows, shape.inputs),
                   rig.poisoned(DType::f32, rows, 1)};
    op.linear.x = op.quantize.out;
    op.linear.x_scales = op.quantize.scales;
  }
  if (shape.after == After::nothing) {
    op.linear.out = rig.output("out", rows, shape.outputs);
  } else if (shape.after == After::glu) {
    op.linear.gated = rig.output("gated", rows, shape.outputs / 2);
    op.linear.glu = {1.702F, 2, 1};
  } else {
    const int64_t pages = (rows + 20) / kPageTokens + 1;
    const DType dtype = shape.after == After::rotation ? rig.dtype() : DType::fp8;
    op.rotation.qkv = op.linear.out = rig.poisoned(rig.dtype(), rows, shape.outputs);
    op.rotation.out = rig.output("queries", rows, shape.heads.q_width());
    op.rotation.cache = rig.expect_exactly(
        "cache", rig.given(dtype, pages, std::vector(pages * shape.heads.page_elements(), 3.0)));
  }
  return op;
}

// As ops with no epilogue.
void emit_parts(Rig& rig, Projection op) {
  const Tensor gated = std::exchange(op.linear.gated, {});
  if (gated) op.linear.out = rig.poisoned(gated.dtype, gated.rows, 2 * gated.cols);
  op.for_each_part([&](const auto& part) { rig.emit(part); });
  if (gated) rig.emit(Glu{op.linear.out, gated, op.linear.glu});
}

class Projections : public DeviceTest<ProjectionCase> {};

TEST_P(Projections, GiveTheBitsOfTheirParts) {
  const auto& shape = std::get<ProjectionCase>(GetParam());
  if (!backend().info().fused_projections) GTEST_SKIP() << "this device runs the parts";
  for (const bool fp8 : {false, true}) {
    Rig rig(backend(), dtype(), dtype(), /*fp8_products=*/true);
    Linear weights{.weight = fp8 ? rig.fp8_weight(shape.outputs, shape.inputs, kPacked)
                                 : rig.weight(shape.outputs, shape.inputs, kPacked)};
    if (fp8) weights.weight_scales = rig.floats(DType::f32, shape.outputs, 1, 1e-5, 2e-4);
    if (shape.before == Before::layer_norm_then_sum) weights.bias = rig.activations(shape.outputs, 1);

    std::vector<Projection> ops;
    for (const int64_t rows : {1, 2, 3, 4, 9, 24, 64, 70})
      ops.push_back(with_inputs(rig, shape, rows, weights));
    for (const Projection& op : ops) rig.emit(with_outputs(rig, shape, op));
    for (const Projection& op : ops) emit_parts(rig, with_outputs(rig, shape, op));
    const std::vector<Rig::Result> results = rig.run();
    for (size_t i = 0; i < results.size() / 2; ++i) {
      const auto& [name, cols, _, values] = results[i];
      EXPECT_TRUE(values == results[i + results.size() / 2].values)
          << name << " of " << values.size() / cols << " rows, by " << weights.weight.describe();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Projections,
                         testing::Combine(testing::Values(gpu_kind()), testing::Values(DType::bf16),
                                          testing::ValuesIn(kProjectionCases)),
                         DeviceTestName());

}  // namespace
}  // namespace tonic
