#include "train/step/shared_prompts.h"

#include "core/random.h"
#include "support/devices.h"
#include "support/tensors.h"
#include "train/step/rollout.h"
#include "train/step/trainer.h"

namespace tonic {
namespace {

constexpr int64_t kVocabulary = 64;
constexpr int64_t kLength = 100;

// Every kind of mixer, and experts.
ModelSpec mixed_spec() {
  const LayerSpec plain{.mixer = AttentionSpec{.heads = 2, .kv_heads = 1, .head_dim = 16},
                        .feed_forward = {.intermediate = 48}};
  std::vector layers(4, plain);
  layers[0].mixer =
      DeltaNetSpec{.key_heads = 1, .value_heads = 2, .key_dim = 16, .value_dim = 16, .norm_eps = 0.01};
  layers[1].attention().output_gate = layers[1].attention().sinks = true;
  layers[2].attention().window = 20;
  layers[3].attention().kv_source = 1;
  layers[3].feed_forward.router = RouterSpec{.experts = 2, .active = 2};
  return {.vocabulary = kVocabulary, .hidden = 32, .context = 128, .layers = layers};
}

// Groups of one to five replies, of any length that fits. A prompt of one token has nothing to share.
std::vector<Rollout> random_groups(const Random& random) {
  std::vector<Rollout> rollouts;
  for (int group = 0; group < 10; ++group) {
    const Random own = random.fork(group);
    std::vector<int32_t> prompt(group == 2 ? 1 : 1 + own.below(0, 70));
    for (size_t at = 0; at < prompt.size(); ++at) prompt[at] = own.fork(0).below(at, kVocabulary);
    for (int64_t member = 1 + own.below(1, 5); member > 0; --member) {
      Rollout& rollout = rollouts.emplace_back(prompt);
      for (int64_t at = 1 + own.fork(member).below(0, 30); at > 0; --at)
        rollout.add(own.fork(member).below(at, kVocabulary), 0);
    }
  }
  return rollouts;
}

class SharedPrompt : public DeviceTest<> {
 protected:
  struct Outcome {
    int passes = 0;
    std::vector<float> scores;
    std::vector<std::vector<double>> gradients;
  };

  Outcome train(std::span<const Excerpt> excerpts, const PromptSharing& sharing, Recompute recompute) {
    Trainer trainer(backend(), mixed_spec(), {.dtype = dtype(), .weighs_targets = true, .sharing = sharing},
                    {3, kLength, 3, recompute});
    trainer.allocate();
    trainer.optimizer().load_weights(initial_weights(trainer.model(), 1));
    Outcome outcome;
    for (; !excerpts.empty(); ++outcome.passes) {
      const std::span<const Excerpt> batch = trainer.batch().first_batch(excerpts);
      std::vector<float> weights(trained_targets(std::vector<Row>{Row(batch.begin(), batch.end())}));
      for (size_t at = 0; at < weights.size(); ++at)
        weights[at] = Random(2).uniform(outcome.scores.size() + at) - 0.5F;
      for (const TargetScore& target : trainer.accumulate(batch, weights, true))
        outcome.scores.push_back(target.score);
      excerpts = excerpts.subspan(batch.size());
    }
    for (const Tensor& gradient : trainer.optimizer().gradients())
      outcome.gradients.push_back(values_of(backend(), gradient));
    return outcome;
  }
};

TEST_P(SharedPrompt, KeepsEachScoresBitsAndTheGradients) {
  const ParameterTable parameters(mixed_spec());
  const double tolerance = dtype() == DType::f32 ? 1e-5 : 0x1p-5;
  for (const uint64_t seed : {1, 2}) {
    const std::vector<Rollout> rollouts = random_groups(Random(seed));
    std::vector<Excerpt> excerpts;
    std::ranges::transform(rollouts, std::back_inserter(excerpts), &Rollout::excerpt);
    const Outcome apart = train(excerpts, {}, Recompute::none);
    const Outcome shared = train(excerpts, {.group = 3, .repeats = 0.2, .most_repeats = 0.5},
                                 seed == 1 ? Recompute::none : Recompute::full);
    EXPECT_LT(shared.passes, apart.passes);
    EXPECT_EQ(shared.scores, apart.scores);
    for (int i = 0; i < parameters.size(); ++i) {
      EXPECT_LE(distance(shared.gradients[i], apart.gradients[i]), tolerance * length_of(apart.gradients[i]))
          << parameters[i].name();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, SharedPrompt, on_every_device(), DeviceTestName());

TEST(PromptSharing, IsForPromptsThatAreMuchOfTheWork) {
  EXPECT_FALSE(PromptSharing::of(8, 100, 2000).any());
  EXPECT_FALSE(PromptSharing::of(1, 2000, 100).any());
  EXPECT_DOUBLE_EQ(PromptSharing::of(4, 300, 100).repeats, 0.75 * 0.75);
}

}  // namespace
}  // namespace tonic
