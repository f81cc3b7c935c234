// Fusion changes no bit of any result, and happens where it is meant to.

#include <array>

#include "check/equalities.h"
#include "support/devices.h"

namespace tonic {
namespace {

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
  for (size_t i = 0; const Rig::Result& got : fused.run(Fusion::on))
    EXPECT_TRUE(got.values == wanted[i++].values)
        << got.name << " of " << got.values.size() / got.cols << " rows";
  EXPECT_EQ(plain.ops_saved(), 0);
  return fused.ops_saved();
}

class FusedProjections : public DeviceTest<ProjectionCase> {};

TEST_P(FusedProjections, GiveTheBitsOfTheirParts) {
  const auto& shape = std::get<ProjectionCase>(GetParam());
  if (backend().info().kind != "cuda") GTEST_SKIP() << "only CUDA's GEMMs have prologues and epilogues";
  std::vector<Encoding> encodings =
      dense_encodings(shape.inputs % kFp8Block == 0 && shape.outputs % kFp8Block == 0);
  if (shape.inputs % 32 == 0) encodings.insert(encodings.end(), {kInt4, kInt6});
  for (const Encoding& encoding : encodings) {
    SCOPED_TRACE(encoding.is_plain() ? "plain" : encoding.name());
    const int64_t saved = expect_fusion_to_change_nothing(backend(), dtype(), [&](Rig& rig) {
      emit_projections(rig, shape, encoding, {1, 2, 3, 4, 9, 24, 64, 70});
    });
    if (shape.after == After::glu || shape.heads.dim >= 64) {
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
    // Without a Hopper's large GEMM, only a weight that is widened has an epilogue, and only for a temporary.
    if (backend().info().fp8_gemms) {
      EXPECT_EQ(saved, encoding.is_plain() ? 4 : 2);
    } else {
      EXPECT_EQ(saved, encoding.is_plain() ? 0 : 1);
    }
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
