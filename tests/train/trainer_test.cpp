#include "train/trainer.h"

#include <cmath>
#include <limits>

#include "backend/open.h"
#include "core/random.h"
#include "ops/host_backend.h"
#include "support/expect_error.h"
#include "train/training_run.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

const ModelSpec kSpec = {
    .vocabulary = 61,
    .hidden = 24,
    .context = 512,
    .layers = std::vector(6, LayerSpec{.attention = {.heads = 4, .kv_heads = 2, .head_dim = 6},
                                       .feed_forward = {.intermediate = 40}})};

const Settings kSettings = {.steps = 10, .batch_size = 2, .seq_len = 90, .lr = 0.01, .warmup_steps = 0};

std::vector<int32_t> random_tokens(int64_t count, uint64_t seed) {
  std::vector<int32_t> tokens(count);
  for (int64_t i = 0; i < count; ++i) tokens[i] = Random(seed).below(i, kSpec.vocabulary);
  return tokens;
}

Row row_of(Document document) { return cut_into_excerpts(document, kSpec.context); }

std::vector<float> masters_of(Trainer& trainer) {
  std::vector<float> values;
  for (int index = 0; const Parameter& parameter : trainer.model().parameters()) {
    values.resize(values.size() + parameter.count());
    trainer.optimizer().masters()(index++, 0, parameter.rows, &*(values.end() - parameter.count()));
  }
  return values;
}

class TrainerTest : public ::testing::Test {
 protected:
  std::unique_ptr<Trainer> ready(DType dtype, int64_t micro_batch, Recompute recompute = Recompute::none) {
    auto trainer =
        std::make_unique<Trainer>(*backend_, kSpec, dtype, StepPlan{2, 90, micro_batch, recompute});
    trainer->allocate();
    trainer->optimizer().load_weights(initial_weights(kSpec, 1));
    return trainer;
  }

  StepResult step(Trainer& trainer, const AdamControls& controls = adam_controls(kSettings, 1, 1)) {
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
  AdamControls controls = adam_controls(kSettings, 1, 1);
  controls.eps = controls.learning_rate = 1;

  const auto whole = ready(DType::f32, 2);
  const auto halves = ready(DType::f32, 1);
  const double mean = whole->scorer().score(std::vector<Document>{short_, long_}).loss();
  const StepResult once = step(*whole, controls);
  const StepResult twice = step(*halves, controls);

  EXPECT_EQ(twice.targets, 93);
  EXPECT_NEAR(once.loss, mean, 1e-6);
  EXPECT_NEAR(twice.loss, mean, 1e-6);
  EXPECT_NEAR(twice.gradient_norm / once.gradient_norm, 1, 1e-5);
  EXPECT_THAT(masters_of(*halves), Pointwise(FloatNear(1e-6), masters_of(*whole)));
}

TEST_F(TrainerTest, RecomputationChangesNoBit) {
  const auto keeping = ready(DType::bf16, 2);
  const auto recomputing = ready(DType::bf16, 2, Recompute::full);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(step(*keeping).loss, step(*recomputing).loss);
  EXPECT_EQ(masters_of(*keeping), masters_of(*recomputing));
}

TEST_F(TrainerTest, StagingAheadChangesNothing) {
  const auto plain = ready(DType::bf16, 1);
  const auto eager = ready(DType::bf16, 1);
  const StepResult expected = step(*plain);
  eager->stage({row_of(short_), row_of(long_)});
  eager->launch(adam_controls(kSettings, 1, 1));
  eager->stage({row_of(short_)});
  const StepResult result = eager->collect();
  EXPECT_EQ(result.loss, expected.loss);
  EXPECT_EQ(result.targets, expected.targets);
}

TEST_F(TrainerTest, NonFiniteStepLeavesNoTrace) {
  const auto clean = ready(DType::f32, 2);
  const auto upset = ready(DType::f32, 2);
  const float nan = std::numeric_limits<float>::quiet_NaN();
  backend_->upload(upset->optimizer().gradients()[3].view(0, 1, 1), &nan);

  EXPECT_FALSE(std::isfinite(step(*upset).gradient_norm));
  EXPECT_EQ(masters_of(*upset), masters_of(*clean));
  EXPECT_EQ(step(*upset).gradient_norm, step(*clean).gradient_norm);
  EXPECT_EQ(masters_of(*upset), masters_of(*clean));
}

TEST_F(TrainerTest, ScoresDoNotDependOnHowDocumentsShareBatches) {
  const auto trainer = ready(DType::bf16, 2);
  std::vector<std::vector<int32_t>> tokens;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    tokens.push_back(random_tokens(seed % 7 == 0 ? 1 : 1 + Random(seed).below(0, 250), seed));
  }
  const std::vector<Document> documents(tokens.begin(), tokens.end());
  const auto logprobs_of = [&](std::span<const Document> some) {
    std::vector<std::vector<float>> all;
    trainer->scorer().score(some, [&](Document document, std::span<const float> logprobs) {
      EXPECT_EQ(logprobs.size(), document.size() - 1);
      all.emplace_back(logprobs.begin(), logprobs.end());
    });
    return all;
  };
  const auto together = logprobs_of(documents);
  ASSERT_EQ(together.size(), documents.size());
  for (size_t i = 0; i < documents.size(); ++i) {
    EXPECT_THAT(logprobs_of({&documents[i], 1}), ElementsAre(together[i]));
  }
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
      const auto trainer = fit_trainer(device, kSpec, DType::bf16, settings);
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
  EXPECT_ERROR(fit_trainer(device, kSpec, DType::bf16,
                           {.batch_size = 8, .seq_len = 512, .micro_batch = 8, .recompute = "none"}),
               "lower --micro-batch");
  EXPECT_ERROR(fit_trainer(device, kSpec, DType::bf16, {.batch_size = 8, .seq_len = 513}), "context of 512");
  const auto trainer =
      fit_trainer(device, kSpec, DType::bf16, {.batch_size = 8, .seq_len = 16, .recompute = "full"}, 3);
  EXPECT_EQ(trainer->plan().recompute, Recompute::full);
  EXPECT_EQ(trainer->plan().micro_batch, 3);
}

TEST(UnigramEntropy, CountsTargetsOnly) {
  const std::vector<int32_t> first = {9, 1, 1};
  const std::vector<int32_t> second = {8, 2, 3};
  EXPECT_NEAR(unigram_entropy(std::vector<Document>{first, second}, 10), 1.5 * std::log(2), 1e-12);
}

}  // namespace
}  // namespace tonic
