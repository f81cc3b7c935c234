// Fusion changes no bit of any result, and happens where it is meant to.

#include <array>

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
    {"gate_up_in_blocks", 1024, 2 * 1472, Before::norm_of_sum, After::glu},
    {"wide_gate_up", 640, 2 * 9000, Before::layer_norm_then_sum, After::glu},
    {"qkv", 2048, 3072, Before::norm_of_sum, After::rotation, {32, 8, 64}},
    {"wide_qkv", 256, 6144, Before::norm, After::rotation, {32, 8, 128}},
    {"clipped_qkv", 8192, 512, Before::layer_norm_then_sum, After::clipped_rotation_to_fp8, {2, 1, 128}},
    {"odd", 72, 36, Before::norm_of_sum, After::rotation, {1, 1, 12}}};

// Builds the same case twice, and returns the number of kernels that fusion saved.
int64_t expect_fusion_to_change_nothing(Backend& backend, DType dtype,
                                        const std::function<void(Rig&)>& build) {
  Rig fused(backend, dtype);
  Rig plain(backend, dtype);
  build(fused);
  build(plain);
  const std::vector<Rig::Result> wanted = plain.run(Fusion::off);
  for (size_t i = 0; const auto& [name, cols, _, values] : fused.run(Fusion::on))
    EXPECT_TRUE(values == wanted[i++].values) << name << " of " << values.size() / cols << " rows";
  EXPECT_EQ(plain.ops_saved(), 0);
  return fused.ops_saved();
}

Tensor emit_prologue(Rig& rig, Before before, int64_t rows, int64_t width) {
  Tensor x = rig.activations(rows, width, 1, 0.25);
  if (before == Before::nothing) return x;
  const Tensor residual = rig.activations(rows, width);
  const Tensor normalised = rig.output("normalised", rows, width);
  Norm norm{.x = x, .gain = rig.activations(1, width, 0.3, 1), .out = normalised, .eps = kEps};
  if (before == Before::norm_of_sum) norm.x = rig.emit(Add{x, residual, rig.output("sum", rows, width)}).out;
  if (before != Before::layer_norm_then_sum) return rig.emit(norm).out;
  norm.centered = true;
  norm.bias = rig.activations(1, width);
  norm.out = rig.temporary(rows, width);
  return rig.emit(Add{residual, rig.emit(norm).out, normalised}).out;
}

void emit_rotation(Rig& rig, const ProjectionCase& shape, const Tensor& qkv) {
  constexpr int64_t kContext = 50;
  const int64_t rows = qkv.rows;
  const int64_t pages = (rows + 20) / kPageTokens + 1;
  const bool is_plain = shape.after == After::rotation;
  std::vector<double> slots(rows);
  for (int64_t row = 0; row < rows; ++row) slots[row] = row == 2 ? -1 : rows + 20 - row;
  const Tensor cache = rig.given(is_plain ? rig.dtype() : DType::fp8, pages,
                                 std::vector(pages * shape.heads.page_elements(), 3.0));
  rig.emit(QkvPrepare{.qkv = qkv,
                      .positions = rig.given(DType::i32, rows, rig.random_ids(rows, kContext)),
                      .rotary = rig.floats(DType::f32, kContext, shape.heads.dim, 0.7),
                      .slots = rig.given(DType::i32, rows, slots),
                      .cache = rig.expect_exactly("cache", cache),
                      .out = rig.output("queries", rows, shape.heads.q_width()),
                      .heads = shape.heads,
                      .clip = is_plain ? kNoLimit : 1.5F});
}

class FusedProjections : public DeviceTest<ProjectionCase> {};

TEST_P(FusedProjections, GiveTheBitsOfTheirParts) {
  const auto& shape = std::get<ProjectionCase>(GetParam());
  if (backend().info().kind != "cuda") GTEST_SKIP() << "only CUDA's GEMMs have prologues and epilogues";
  for (const Encoding& encoding :
       dense_encodings(shape.inputs % kFp8Block == 0 && shape.outputs % kFp8Block == 0)) {
    SCOPED_TRACE(encoding.is_plain() ? "plain" : encoding.name());
    const int64_t saved = expect_fusion_to_change_nothing(backend(), dtype(), [&](Rig& rig) {
      Linear op{.weight = rig.weight(shape.outputs, shape.inputs, kPacked, encoding)};
      if (shape.before == Before::layer_norm_then_sum) op.bias = rig.activations(shape.outputs, 1);
      for (const int64_t rows : {1, 2, 3, 4, 9, 24, 64, 70}) {
        op.x = rig.input_for(op.weight, emit_prologue(rig, shape.before, rows, shape.inputs));
        op.out = shape.after == After::nothing ? rig.output("out", rows, shape.outputs)
                                               : rig.temporary(rows, shape.outputs);
        rig.emit(op);
        if (shape.after == After::glu)
          rig.emit(Glu{op.out, rig.output("gated", rows, shape.outputs / 2), {1.702F, 2, 1}});
        if (shape.heads.dim > 0) emit_rotation(rig, shape, op.out);
      }
    });
    const bool is_widened = !encoding.is_plain() && !encoding.fp8_activations;  // Such a GEMM cannot rotate.
    if (shape.after == After::glu || (shape.heads.dim >= 64 && !is_widened)) {
      EXPECT_GT(saved, 0);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, FusedProjections,
                         testing::Combine(testing::Values(gpu_kind()), testing::Values(DType::bf16),
                                          testing::ValuesIn(kProjectionCases)),
                         DeviceTestName());

class Fused : public DeviceTest<> {
 protected:
  bool is_gpu() const { return !backend().info().is_host; }
  int64_t saved_by(const std::function<void(Rig&)>& build) {
    return expect_fusion_to_change_nothing(backend(), dtype(), build);
  }
};

TEST_P(Fused, ResidualNormsGiveTheBitsOfTheirParts) {
  for (const Before before : {Before::norm_of_sum, Before::layer_norm_then_sum}) {
    for (const int64_t width : {7, 576, 4096})
      EXPECT_EQ(saved_by([&](Rig& rig) { emit_prologue(rig, before, 5, width); }), 1);
  }
}

// These sizes reach the large GEMM, with several tiles for each block and ragged edges.
TEST_P(Fused, SwigluEpiloguesGiveTheBitsOfTheirParts) {
  if (backend().info().kind != "cuda" || dtype() != DType::bf16)
    GTEST_SKIP() << "no GEMM here has an epilogue";
  constexpr int64_t kRows = 2750;
  for (const auto& [encoding, glu] : {std::pair{Encoding{}, GluShape{}},
                                      {Encoding{}, GluShape{1.702F, 2, 1}},
                                      {kFp8ByRow, GluShape{}},
                                      {kFp8ByBlock, GluShape{}}}) {
    SCOPED_TRACE(encoding.is_plain() ? "plain" : encoding.name());
    const int64_t width = encoding.is_grouped() ? 1536 : 1496;
    const int64_t inputs = encoding.is_grouped() ? 512 : 464;
    const int64_t saved = saved_by([&, encoding = encoding, glu = glu](Rig& rig) {
      const EncodedTensor weight = rig.weight(2 * width, inputs, kRowMajor, encoding);
      const Tensor x = rig.activations(kRows, inputs);
      const EncodedTensor input = rig.input_for(weight, x);
      const Tensor gate_up = rig.output("gate_up", kRows, 2 * width);
      for (const Tensor& out : {rig.temporary(kRows, 2 * width), gate_up})
        rig.emit(Glu{rig.emit(Linear{input, weight, out}).out, rig.output("gated", kRows, width), glu});
      if (!encoding.is_plain()) return;

      // A GEMM of so few terms is summed in order by any library.
      const Tensor d_gated = rig.emit(LinearInputGrad{.d_out = x,
                                                      .weight = rig.weight(inputs, width, kRowMajor),
                                                      .d_x = rig.temporary(kRows, width)})
                                 .d_x;
      rig.emit(Glu{gate_up, rig.output("gated again", kRows, width), glu});
      rig.emit(GluGrad{d_gated, gate_up, rig.output("d_gate_up", kRows, 2 * width), glu});
    });
    EXPECT_EQ(saved, encoding.is_plain() ? 4 : 2);
  }
}

TEST_P(Fused, RoutingGivesTheBitsOfItsParts) {
  for (const auto& shape : {std::array<int64_t, 4>{1, 32, 4, 2880}, {16, 128, 8, 72}, {5, 3, 3, 7}}) {
    const int64_t saved = saved_by([&](Rig& rig) {
      const auto [tokens, experts, active, width] = shape;
      const auto output = [&](const char* name, DType dtype, int64_t rows, int64_t cols) {
        return rig.expect_exactly(name, rig.poisoned(dtype, rows, cols));
      };
      const Route route =
          rig.emit(Route{rig.activations(tokens, experts), output("experts", DType::i32, tokens, active),
                         output("weights", rig.wide(), tokens, active), /*renormalise=*/tokens % 2 == 0});
      const SortRoutes sort = rig.emit(SortRoutes{route.experts, output("places", DType::i32, tokens, active),
                                                  output("offsets", DType::i32, experts + 1, 1)});
      rig.emit(Dispatch{rig.activations(tokens, width), sort.places,
                        output("dispatched", rig.dtype(), tokens * active, width)});
    });
    EXPECT_EQ(saved, is_gpu() ? 2 : 0);
  }
}

INSTANTIATE_TEST_SUITE_P(, Fused, on_every_device(), DeviceTestName());

}  // namespace
}  // namespace tonic
