#include "train/step/trainer.h"

#include <cmath>
#include <limits>

#include "backend/open.h"
#include "core/random.h"
#include "ops/host_backend.h"
#include "support/expect_error.h"
#include "train/step/fitting.h"

namespace tonic {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

ModelSpec small_spec() {
  return {.vocabulary = 61,
          .hidden = 24,
          .context = 512,
          .layers = std::vector(6, LayerSpec{.mixer = AttentionSpec{.heads = 4, .kv_heads = 2, .head_dim = 6},
                                             .feed_forward = {.intermediate = 40}})};
}

Settings short_schedule() {
  return {.steps = 10, .batch_size = 2, .seq_len = 90, .lr = 0.01, .warmup_steps = 0};
}

std::vector<int32_t> random_tokens(int64_t count, uint64_t seed) {
  std::vector<int32_t> tokens(count);
  const int64_t vocabulary = small_spec().vocabulary;
  for (int64_t i = 0; i < count; ++i) tokens[i] = Random(seed).below(i, vocabulary);
  return tokens;
}

Row row_of(std::span<const int32_t> tokens) { return {{tokens.first(tokens.size() - 1), tokens.subspan(1)}}; }

ModelSpec with_experts(ModelSpec spec) {
  for (LayerSpec& layer : spec.layers) layer.feed_forward.router = RouterSpec{.experts = 4, .active = 2};
  spec.balancing_weight = 1;
  return spec;
}

std::vector<float> masters_of(Trainer& trainer) {
  std::vector<float> values;
  for (int index = 0; const TrainedTensor& tensor : trainer.model().trained()) {
    const int64_t count = tensor.rows * tensor.cols;
    values.resize(values.size() + count);
    trainer.optimizer().read_owned(Slot::master, index++, 0, tensor.rows, &*(values.end() - count));
  }
  return values;
}

const LoraSpec kLora = {.rank = 3, .alpha = 6};

class TrainerTest : public ::testing::Test {
 protected:
  std::unique_ptr<Trainer> ready(const Method& method, int64_t micro_batch,
                                 Recompute recompute = Recompute::none,
                                 const ModelSpec& spec = small_spec()) {
    auto trainer =
        std::make_unique<Trainer>(*backend_, spec, method, StepPlan{2, 90, micro_batch, recompute});
    trainer->allocate();
    if (method.lora) trainer->model().randomize(1);
    trainer->optimizer().load_weights(initial_weights(trainer->model(), 1));
    return trainer;
  }

  StepResult step(Trainer& trainer, const AdamControls& controls = adam_controls(short_schedule(), 1, 1)) {
    trainer.stage({row_of(short_), row_of(long_)});
    trainer.launch(controls);
    return trainer.collect();
  }

  const std::unique_ptr<Backend> backend_ = open_backend("cpu", 1);
  const std::vector<int32_t> short_ = random_tokens(4, 1);
  const std::vector<int32_t> long_ = random_tokens(91, 2);
};

TEST_F(TrainerTest, AccumulationDividesOnceByAllTargets) {
  // With an epsilon far above the gradients, the update is proportional to them.
  AdamControls controls = adam_controls(short_schedule(), 1, 1);
  controls.eps = controls.learning_rate = 1;

  // With experts, the two rows use them differently, which the balancing loss must not take row by row.
  for (const ModelSpec& spec : {small_spec(), with_experts(small_spec())}) {
    const auto whole = ready({DType::f32}, 2, Recompute::none, spec);
    const auto halves = ready({DType::f32}, 1, Recompute::none, spec);
    for (int i = 0; i < 2; ++i) {
      const double mean = whole->scorer().score(std::vector{row_of(short_)[0], row_of(long_)[0]}).loss();
      const StepResult once = step(*whole, controls);
      const StepResult twice = step(*halves, controls);

      EXPECT_EQ(twice.targets, 93);
      EXPECT_NEAR(once.loss, mean, 1e-6);
      EXPECT_NEAR(twice.loss, mean, 1e-6);
      EXPECT_NEAR(twice.gradient_norm / once.gradient_norm, 1, 1e-5);
      EXPECT_THAT(masters_of(*halves), Pointwise(FloatNear(1e-6), masters_of(*whole)));
    }
  }
}

TEST_F(TrainerTest, UntrainedTargetsCountForNothing) {
  const auto trainer = ready({DType::f32}, 1);
  std::vector<int32_t> targets(long_.begin() + 1, long_.end());
  std::fill(targets.begin() + 30, targets.end(), kNoTarget);
  const double mean = trainer->scorer().score(row_of(std::span(long_).first(31))).loss();
  trainer->stage({Row{{std::span(long_).first(90), targets}}});
  trainer->launch(adam_controls(short_schedule(), 1, 1));
  const StepResult result = trainer->collect();
  EXPECT_EQ(result.targets, 30);
  EXPECT_NEAR(result.loss, mean, 1e-6);
}

TEST_F(TrainerTest, RecomputationChangesNoBit) {
  for (const Method& method :
       {Method{}, Method{.lora = kLora}, Method{.muon_momentum = 0.95F, .z_loss = 0.1F}}) {
    for (const ModelSpec& spec : {small_spec(), with_experts(small_spec())}) {
      const auto keeping = ready(method, 1, Recompute::none, spec);
      const auto recomputing = ready(method, 1, Recompute::full, spec);
      const std::vector<float> initial = masters_of(*keeping);
      for (int i = 0; i < 3; ++i) EXPECT_EQ(step(*keeping).loss, step(*recomputing).loss);
      EXPECT_EQ(masters_of(*keeping), masters_of(*recomputing));
      EXPECT_NE(masters_of(*keeping), initial);
    }
  }
}

TEST_F(TrainerTest, StagingAheadChangesNothing) {
  const auto plain = ready({}, 1);
  const auto eager = ready({}, 1);
  const StepResult expected = step(*plain);
  eager->stage({row_of(short_), row_of(long_)});
  eager->launch(adam_controls(short_schedule(), 1, 1));
  eager->stage({row_of(short_)});
  const StepResult result = eager->collect();
  EXPECT_EQ(result.loss, expected.loss);
  EXPECT_EQ(result.targets, expected.targets);
}

TEST_F(TrainerTest, NonFiniteStepLeavesNoTrace) {
  for (const Method& method : {Method{}, Method{.muon_momentum = 0.95F}}) {
    const auto clean = ready(method, 2);
    const auto upset = ready(method, 2);
    const float nan = std::numeric_limits<float>::quiet_NaN();
    backend_->upload(upset->optimizer().gradients()[1].view(0, 1, 1), &nan);  // A gain's is added to.

    EXPECT_FALSE(std::isfinite(step(*upset).gradient_norm));
    EXPECT_EQ(masters_of(*upset), masters_of(*clean));
    EXPECT_EQ(step(*upset).gradient_norm, step(*clean).gradient_norm);
    EXPECT_EQ(masters_of(*upset), masters_of(*clean));
  }
}

TEST_F(TrainerTest, ScoresDoNotDependOnHowDocumentsShareBatches) {
  const auto trainer = ready({}, 2);
  std::vector<std::vector<int32_t>> documents;
  std::vector<Excerpt> excerpts;
  std::vector<float> alone;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Row row = row_of(documents.emplace_back(random_tokens(2 + Random(seed).below(0, 90), seed)));
    trainer->scorer().score(row, &alone);
    excerpts.push_back(row.front());
  }
  std::vector<float> together;
  EXPECT_EQ(trainer->scorer().score(excerpts, &together).targets, std::ssize(alone));
  EXPECT_EQ(together, alone);
}

// The CPU's kernels on a device with a chosen amount of memory, which fails any test that allocates.
class SmallDevice : public HostBackend {
 public:
  explicit SmallDevice(int64_t bytes) : bytes_(bytes) {}

  const DeviceInfo& info() const override { return cpu_->info(); }
  int64_t free_bytes() const override { return bytes_; }
  DeviceMemory allocate(int64_t /*bytes*/) override { fail("allocated while planning"); }
  Kernel prepare(const Op& op) override { return cpu_->prepare(op); }

 private:
  std::unique_ptr<Backend> cpu_ = open_backend("cpu", 1);
  int64_t bytes_;
};

TEST(FitTrainer, GivesUpBatchThenActivationsAsMemoryShrinks) {
  const Settings settings = {.batch_size = 8, .seq_len = 512};
  std::vector<std::pair<Recompute, int64_t>> plans;
  std::string refusal;
  for (int64_t bytes = 64 << 20; refusal.empty(); bytes = bytes / 10 * 9) {
    SmallDevice device(bytes);
    try {
      const auto trainer = fit_trainer(device, small_spec(), {}, settings);
      EXPECT_LE(trainer->bytes(), bytes);
      const std::pair plan(trainer->plan().recompute, trainer->plan().micro_batch);
      if (plans.empty() || plans.back() != plan) plans.push_back(plan);
    } catch (const Error& error) {
      refusal = error.what();
    }
  }
  EXPECT_EQ(plans.front(), std::pair(Recompute::none, int64_t{8}));
  EXPECT_THAT(plans, ::testing::Contains(std::pair(Recompute::none, int64_t{1})));
  EXPECT_EQ(plans.back(), std::pair(Recompute::full, int64_t{1}));
  EXPECT_THAT(refusal, ::testing::HasSubstr("1 x 512 tokens at a time needs"));
}

TEST(FitTrainer, KeepsToWhatWasAskedFor) {
  SmallDevice device(4 << 20);
  EXPECT_ERROR(fit_trainer(device, small_spec(), {},
                           {.batch_size = 8, .seq_len = 512, .micro_batch = 8, .recompute = "none"}),
               "it would fit with --micro-batch 1");
  EXPECT_ERROR(fit_trainer(device, small_spec(), {}, {.batch_size = 8, .seq_len = 513}), "context of 512");
  const auto trainer =
      fit_trainer(device, small_spec(), {}, {.batch_size = 8, .seq_len = 16, .recompute = "full"}, 3);
  EXPECT_EQ(trainer->plan().recompute, Recompute::full);
  EXPECT_EQ(trainer->plan().micro_batch, 3);
}

TEST(FitTrainer, SaysWhatWouldFit) {
  SmallDevice device(int64_t{1} << 40);
  ModelSpec spec = small_spec();
  spec.vocabulary = 20'000;
  const auto bytes_for = [&](const Method& method, int64_t seq_len) {
    return Trainer(device, spec, method, {8, seq_len, 1, Recompute::full}).bytes();
  };
  const auto fit_in = [&](int64_t bytes) {
    return fit_trainer(device, spec, {}, {.batch_size = 8, .seq_len = 512, .max_memory = bytes / 0x1p30});
  };
  EXPECT_EQ(fit_in(bytes_for({}, 512))->plan().seq_len, 512);
  EXPECT_ERROR(fit_in(bytes_for({}, 128)), "it would fit with --seq-len 128");
  EXPECT_ERROR(fit_in(bytes_for({.lora = LoraSpec{8, 16}}, 64)),
               "fine-tuning this one with --lora 8 --seq-len 64");
  EXPECT_ERROR(fit_in(1 << 20), "a model of up to about 4");
}

}  // namespace
}  // namespace tonic
