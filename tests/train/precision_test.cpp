// Training in less than the usual precision: FP8 products, and optimizer state in bf16.

#include <numeric>

#include "core/random.h"
#include "support/devices.h"
#include "support/expect_error.h"
#include "support/tensors.h"
#include "train/step/trainer.h"

namespace tonic {
namespace {

// Each way in which a projection meets its neighbours, and each kind of parameter.
ModelSpec varied_spec() {
  const LayerSpec plain{.mixer = AttentionSpec{.heads = 2, .kv_heads = 1, .head_dim = 16},
                        .feed_forward = {.intermediate = 48}};
  std::vector layers(4, plain);
  layers[1].norm_placement = NormPlacement::post;
  layers[1].attention().qk_norm = QkNorm::whole_projection;
  layers[1].attention().qkv_bias = layers[1].feed_forward.bias = true;
  layers[2].feed_forward.activation = Activation::gelu_tanh;
  layers[3].attention().sinks = true;
  layers[3].feed_forward.router = RouterSpec{.experts = 2, .active = 2};
  return {.vocabulary = 64, .hidden = 32, .context = 64, .tied_head = true, .layers = layers};
}

class Precision : public DeviceTest<> {
 protected:
  static constexpr int64_t kLength = 37;

  std::unique_ptr<Trainer> staged(const Method& method, Recompute recompute = Recompute::none) {
    auto trainer =
        std::make_unique<Trainer>(backend(), varied_spec(), method, StepPlan{2, kLength, 1, recompute});
    trainer->allocate();
    trainer->optimizer().load_weights(initial_weights(trainer->model(), 1));
    for (size_t i = 0; i < tokens_.size(); ++i) tokens_[i] = static_cast<int32_t>(Random(0).below(i, 64));
    const Excerpt text{std::span(tokens_).first(2 * kLength), std::span(tokens_).subspan(1)};
    trainer->stage({{text.slice(0, kLength)}, {text.slice(kLength, kLength)}});
    return trainer;
  }

  std::vector<std::vector<double>> gradients(const Method& method, Recompute recompute = Recompute::none) {
    const auto trainer = staged(method, recompute);
    trainer->gradient_pass().run();
    std::vector<std::vector<double>> values;
    for (const Tensor& gradient : trainer->optimizer().gradients())
      values.push_back(values_of(backend(), gradient));
    return values;
  }

  void expect_near_the_usual_gradients(const Method& method, double tolerance) {
    const auto wanted = gradients({});
    const auto got = gradients(method);
    const ParameterTable parameters(varied_spec());
    for (int i = 0; i < parameters.size(); ++i)
      EXPECT_LE(distance(got[i], wanted[i]), tolerance * length_of(wanted[i])) << parameters[i].name();
    EXPECT_NE(got, wanted);
    EXPECT_EQ(got, gradients(method, Recompute::full));
  }

  std::vector<int32_t> tokens_ = std::vector<int32_t>(2 * kLength + 1);
};

// A gradient comes through a few dozen casts, each off by at most 2^-4 and independently of the others.
TEST_P(Precision, Fp8GivesTheGradientsWithinItsRounding) {
  if (device() == "cpu") {
    EXPECT_ERROR(staged({DType::fp8}), "the CPU does not multiply in FP8");
    return;
  }
  expect_near_the_usual_gradients({DType::fp8}, 4 * 0x1p-4);
  expect_near_the_usual_gradients({.dtype = DType::fp8, .state = DType::bf16}, 4 * 0x1p-4);
}

TEST_P(Precision, NarrowGradientsAreTheWideOnesRounded) {
  expect_near_the_usual_gradients({.state = DType::bf16}, 0x1p-8);
}

// A step's decay is a fortieth of the way to a weight's neighbour at most, so rounding to nearest would undo
// each one.
TEST_P(Precision, ChangesFarBelowBf16StillAddUp) {
  constexpr int kSteps = 40;
  constexpr double kDecay = 1e-4;
  const Settings settings{
      .steps = kSteps, .lr = 1e-9, .warmup_steps = 0, .final_lr_ratio = 1, .weight_decay = kDecay / 1e-9};
  for (const std::optional<float> muon : {std::optional<float>(), {0.95F}}) {
    const auto trainer = staged({.muon_momentum = muon, .state = DType::bf16});
    const Tensor& weight = trainer->model().weight(Role::gate_up, 3).values;
    const double before = length_of(values_of(backend(), weight));
    for (int step = 1; step <= kSteps; ++step) {
      trainer->optimizer().set_controls(adam_controls(settings, step, step));
      trainer->update_pass().run();
    }
    EXPECT_NEAR(1 - length_of(values_of(backend(), weight)) / before, kSteps * kDecay, kSteps * kDecay / 10);
  }
}

INSTANTIATE_TEST_SUITE_P(, Precision,
                         testing::Combine(testing::Values("reference", "cpu", gpu_kind()),
                                          testing::Values(DType::bf16)),
                         DeviceTestName());

TEST(TrainingDtype, AutoTakesFp8OnlyToPretrainWideDenseModels) {
  const DeviceInfo cuda{.kind = "cuda", .fp8_gemms = true};
  ModelSpec spec = varied_spec();
  spec.hidden = 1536;
  EXPECT_EQ(training_dtype("auto", cuda, spec, true), DType::bf16);
  spec.layers.pop_back();
  EXPECT_EQ(training_dtype("auto", cuda, spec, true), DType::fp8);
  EXPECT_EQ(training_dtype("auto", cuda, spec, false), DType::bf16);
  EXPECT_EQ(training_dtype("auto", {.kind = "cuda"}, spec, true), DType::bf16);
  EXPECT_EQ(training_dtype("auto", {.kind = "cpu"}, spec, true), DType::bf16);
  spec.hidden = 768;
  EXPECT_EQ(training_dtype("auto", cuda, spec, true), DType::bf16);
  EXPECT_EQ(training_dtype("fp8", cuda, spec, false), DType::fp8);
}

}  // namespace
}  // namespace tonic
