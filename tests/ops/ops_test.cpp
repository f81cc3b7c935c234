#include <algorithm>

#include "backend/ref/reference.h"
#include "check/equalities.h"
#include "check/judge.h"
#include "support/devices.h"
#include "support/expect_error.h"
#include "support/tensors.h"

namespace tonic {
namespace {

bool is_named(const OpCase& op_case, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes,
                             [&](std::string_view prefix) { return op_case.name.starts_with(prefix); });
}

std::vector<OpCase> op_cases_named(std::initializer_list<std::string_view> prefixes) {
  std::vector<OpCase> cases = reference_cases();
  std::erase_if(cases, [&](const OpCase& op_case) { return !is_named(op_case, prefixes); });
  return cases;
}

class Ops : public DeviceTest<OpCase> {
 protected:
  std::vector<Rig::Result> run_on(Backend& runner, DType storage) {
    Rig rig(runner, storage, dtype(), backend().info());
    std::get<OpCase>(GetParam()).build(rig);
    return rig.run();
  }
};

TEST_P(Ops, AgreeWithTheReferenceAndRepeatExactly) {
  if (backend().info().is_host && is_named(std::get<OpCase>(GetParam()), {"strided_attend"})) {
    EXPECT_ERROR(run_on(backend(), dtype()), "the CPU has no kernel for strided heads");
    return;
  }
  const auto reference = run_on(*open_reference_backend(), DType::f64);
  const auto actual = run_on(backend(), dtype());
  const auto repeated = run_on(*open_device(device(), /*threads=*/1), dtype());
  ASSERT_FALSE(actual.empty());
  EXPECT_EQ(fault_beside_reference(actual, reference).what, "");
  EXPECT_EQ(fault_in_bits(actual, repeated).what, "") << "on a second run";
}

INSTANTIATE_TEST_SUITE_P(, Ops, on_every_device(testing::ValuesIn(reference_cases())), DeviceTestName());

class DeltaNets : public DeviceTest<OpCase> {};

TEST_P(DeltaNets, GiveTheSameBitsInAnyPieces) {
  EXPECT_EQ(judge(backend(), dtype(), std::get<OpCase>(GetParam())).what, "");
}

INSTANTIATE_TEST_SUITE_P(, DeltaNets, on_every_device(testing::ValuesIn(delta_net_equalities())),
                         DeviceTestName());

INSTANTIATE_TEST_SUITE_P(
    Half, Ops,
    testing::Combine(testing::ValuesIn(device_names()), testing::Values(DType::f16),
                     testing::ValuesIn(op_cases_named({"softmax_37", "rope_3", "glu_apart_3", "norm_300",
                                                       "attend_30", "attend_140", "attend_540", "attend_330",
                                                       "attend_70", "layer_norm_37", "cross_entropy_37"}))),
    DeviceTestName());

class SlowAttention : public DeviceTest<> {};

TEST_P(SlowAttention, IsAnnouncedOnce) {
  const auto said_of = [&](std::string_view shape) {
    testing::internal::CaptureStderr();
    Rig rig(backend(), dtype());
    op_cases_named({shape}).front().build(rig);
    rig.run();
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(said_of("attention_3x1x6"), "");
  backend().warn_of_slow_attention();
  EXPECT_EQ(said_of("attention_4x2x16"), "");
  EXPECT_EQ(said_of("attention_3x1x6"),
            "Attention will be slow: this GPU has no tensor-core kernel for bf16 heads of 6\n");
  EXPECT_EQ(said_of("attention_3x1x6"), "");
}

INSTANTIATE_TEST_SUITE_P(, SlowAttention,
                         testing::Values(std::tuple<std::string, DType>(gpu_kind(), DType::bf16)),
                         DeviceTestName());

class Products : public DeviceTest<> {};

// Different row counts go to different kernels, and on a GPU to different libraries.
TEST_P(Products, GiveARowTheSameBitsInAnyBatch) {
  using Shapes = std::vector<std::pair<int, int>>;
  const bool real_sizes = is_real_gpu(backend()) && dtype() == DType::bf16;
  const int64_t all_rows = real_sizes ? 4096 : 300;
  const Shapes shapes = real_sizes ? Shapes{{768, 2048}, {1000, 256}, {2304, 768},  {1024, 14336},
                                            {32, 2880},  {640, 1536}, {5120, 2880}, {6144, 4096}}
                                   : Shapes{{72, 1100}, {35, 67}, {128, 256}};
  for (const auto& [outputs, inputs] : shapes) {
    std::vector<Encoding> encodings = dense_encodings(outputs % kFp8Block == 0 && inputs % kFp8Block == 0);
    if (inputs % 32 == 0) encodings.insert(encodings.end(), {kInt4, kInt6});
    for (const Encoding& encoding : encodings) {
      Rig rig(backend(), dtype());
      emit_batches(rig, outputs, inputs, encoding, all_rows);
      EXPECT_EQ(fault_among_namesakes(rig.run()).what, "")
          << outputs << " x " << inputs << ", " << label_of(encoding);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Products, on_every_device(), DeviceTestName());

class Loss : public DeviceTest<> {};

TEST_P(Loss, GivesARowPast2To31ElementsTheBitsThatItHasAlone) {
  if (!is_real_gpu(backend())) GTEST_SKIP() << "too large for an emulated GPU";
  constexpr int64_t kRows = 16400;
  constexpr int64_t kClasses = 131072;
  Pool pool(backend());
  const Tensor logits = pool.add(dtype(), kRows + 1, kClasses);
  const Tensor targets = pool.add(DType::i32, kRows + 1, 1);
  const Tensor logprobs = pool.add(DType::f32, kRows + 1, 1);
  pool.allocate();

  std::vector<Bf16> row(kClasses);
  for (int i = 0; i < kClasses; ++i) row[i] = Bf16(Random(1).bell(i));
  for (const auto& [first, rows] : {std::pair<int64_t, int64_t>{0, kRows}, {kRows, 1}}) {
    backend().upload(logits.slice(first + rows - 1, 1), row.data());
    backend()
        .prepare(CrossEntropy{
            logits.slice(first, rows), targets.slice(first, rows), {}, logprobs.slice(first, rows)})
        .launch(nullptr);
  }
  std::array<float, 3> last{};
  backend().download(logprobs.slice(kRows - 2, 3), last.data());
  EXPECT_NE(last[1], last[0]);  // The rows before it are zeros.
  EXPECT_EQ(last[1], last[2]);
}

INSTANTIATE_TEST_SUITE_P(, Loss, testing::Values(std::tuple<std::string, DType>(gpu_kind(), DType::bf16)),
                         DeviceTestName());

class Sampling : public DeviceTest<> {};

TEST_P(Sampling, FollowsTheSoftmax) {
  constexpr int kDraws = 20000;
  const std::vector<double> logits = {2, 0, 1, -1};
  std::vector<double> repeated;
  std::vector<SamplingControls> controls;
  for (int position = 0; position < kDraws; ++position) {
    repeated.insert(repeated.end(), logits.begin(), logits.end());
    controls.push_back({.seed = 1, .position = position, .temperature = 2});
  }
  Rig rig(backend(), dtype());
  rig.emit(Sample{rig.given(dtype(), kDraws, repeated), rig.records(controls),
                  rig.expect_exactly("tokens", rig.poisoned(DType::i32, kDraws, 1))});
  const std::vector<double> tokens = rig.run()[0].values;

  double total = 0;
  for (const double logit : logits) total += std::exp(logit / 2);
  for (int token = 0; token < 4; ++token) {
    EXPECT_NEAR(std::ranges::count(tokens, token), kDraws * std::exp(logits[token] / 2) / total,
                280);  // 4 sigma.
  }
}

TEST_P(Sampling, GivesAValidIdWhateverTheLogits) {
  const std::vector<SamplingControls> controls = {
      {}, {.temperature = 1}, {.temperature = 1, .top_p = 0.5, .top_k = 3}};
  Rig rig(backend(), dtype());
  rig.emit(Sample{rig.poisoned(dtype(), 3, 50), rig.records(controls),
                  rig.expect_exactly("tokens", rig.poisoned(DType::i32, 3, 1))});
  EXPECT_THAT(rig.run()[0].values, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(50))));
}

INSTANTIATE_TEST_SUITE_P(, Sampling, on_every_device(), DeviceTestName());

class Routing : public DeviceTest<> {};

// A step's padding rows may hold anything, and are routed like the others.
TEST_P(Routing, GivesValidExpertsWhateverTheLogits) {
  Rig rig(backend(), dtype());
  rig.emit(Route{rig.poisoned(dtype(), 3, 5), rig.expect_exactly("experts", rig.poisoned(DType::i32, 3, 4)),
                 rig.poisoned(DType::f32, 3, 4), true});
  EXPECT_THAT(rig.run()[0].values, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(5))));
}

INSTANTIATE_TEST_SUITE_P(, Routing, on_every_device(), DeviceTestName());

TEST(Check, NamesTheOpAndWhatItReceived) {
  const Tensor x = Tensor::unplaced(DType::bf16, 4, 8);
  EXPECT_ERROR(check(Linear{.x = x, .weight = Tensor::unplaced(DType::f32, 8, 9), .out = x}),
               "linear: weight must be bf16[8, 8], but is f32[8, 9]");
  EXPECT_ERROR(check(Norm{.x = x}), "norm: out must be bf16[4, 8], but is nothing");
}

}  // namespace
}  // namespace tonic
