// Drafters and adapters in the engine, on every device.

#include "engine/model_runner.h"
#include "engine/varied_requests.h"
#include "support/devices.h"
#include "train/step/rollout.h"
#include "train/step/scorer.h"

namespace tonic {
namespace {

// Wide enough for a GPU's fast kernels.
ModelSpec wide_spec() {
  ModelSpec spec = small_spec();
  spec.hidden = 128;
  spec.layers.assign(2, {.mixer = AttentionSpec{.heads = 2, .kv_heads = 1, .head_dim = 64},
                         .feed_forward = {.intermediate = 128}});
  return spec;
}

class Engine : public DeviceTest<> {
 protected:
  bool is_emulated() const { return !backend().info().is_host && !is_real_gpu(backend()); }

  std::unique_ptr<Model> random_model(const ModelSpec& spec, ModelFormat format = {}) const {
    format.activations = dtype();
    auto model = std::make_unique<Model>(backend(), spec, format);
    model->allocate();
    model->randomize(1);
    return model;
  }
};

ModelSpec drafter_spec(const decltype(DrafterSpec::kind)& kind, std::vector<int> taps) {
  ModelSpec spec = wide_spec();
  spec.drafter = {
      .kind = kind, .taps = std::move(taps), .state_width = spec.hidden, .head_rows = spec.vocabulary};
  if (spec.drafter->block() == nullptr) spec.layers.pop_back();
  spec.layers.front().attention().sees_block = spec.drafter->block() != nullptr;
  return spec;
}

ModelSpec hybrid_spec() {
  ModelSpec spec = wide_spec();
  spec.layers.front().mixer = DeltaNetSpec{.key_heads = 2, .value_heads = 2, .key_dim = 64, .value_dim = 64};
  return spec;
}

// A drafter with its target's own weights is always right, unless a request steers its tokens.
TEST_P(Engine, NoDrafterChangesABit) {
  const RequestId requests = is_emulated() ? 5 : 24;
  const auto replies = [&](ModelRunner& runner, bool overlaps, EngineCounters& counters) {
    Limits limits = runner.limits();
    limits.overlaps_steps = overlaps;
    Scheduler scheduler(limits);
    for (RequestId id = 0; id < requests; ++id) {
      Request request = varied_request(id);
      request.stop_tokens = {3, kEnd};
      request.min_tokens = id % 6 == 2 ? 4 : 0;
      if (id % 8 == 4) request.grammar = grammar_of("[ab]{30}");  // Lookup finds much here, and often errs.
      if (id % 8 == 3) request.grammar = grammar_of(R"(\{"name": "[a-c]+", "age": \d\})");
      scheduler.add(id, request, id / 6);
    }
    auto all = drain(runner, scheduler);
    counters = scheduler.counters();
    return all;
  };

  for (const ModelSpec& spec : {wide_spec(), hybrid_spec()}) {
    const std::unique_ptr<Model> target = random_model(spec);
    EngineCounters counters;
    ModelRunner plain(*target, {});
    const auto expected = replies(plain, false, counters);
    for (const std::optional<ModelSpec>& own :
         {std::optional<ModelSpec>(),
          {wide_spec()},
          {hybrid_spec()},
          {drafter_spec(BlockDrafting{.block = 5}, {1, 2})},
          {drafter_spec(BlockDrafting{.block = 3, .anchor_drafts = true, .markov_rank = 8}, {0, 1})},
          {drafter_spec(EagleDrafting{}, {0, 1, 1})},
          {drafter_spec(MtpDrafting{}, {DrafterSpec::kFinalState})}}) {
      const std::unique_ptr<Model> drafter = own ? random_model(*own) : nullptr;
      for (const int64_t sequences : {1, 5}) {
        ModelRunner runner(
            *target,
            {.max_sequences = sequences, .cache_tokens = 160, .drafts_on_host = true, .fixed_drafts = 6},
            drafter.get());
        EXPECT_EQ(replies(runner, sequences > 1, counters), expected);
        EXPECT_GT(counters.accepted_tokens, own == spec ? counters.generated_tokens / 3 : 0);
        EXPECT_GT(counters.drafted_tokens, counters.accepted_tokens);
      }
    }
  }
}

AdapterBank::FactorReader random_factors(const Model& model, const LoraSpec& lora) {
  return [seed = lora.rank, factors = trained_tensors(model.parameters(), lora)](
             int index, int64_t, int64_t rows, float* values) {
    for (int64_t i = 0; i < rows * factors[index].cols; ++i)
      values[i] = 0.1F * Random(seed).fork(index).bell(i);
  };
}

TEST_P(Engine, EachAdapterOfABatchHasTheTrainersBits) {
  const std::vector<LoraSpec> loras = {
      {.rank = 8, .alpha = 12},
      {.rank = 16, .alpha = 7},
      {.rank = 24,
       .chosen = {{{"layers.1.down", {{128, 24, 0.3}}}, {"layers.0.gate_up", {{128}, {128, 24, 2}}}}}}};
  for (const Encoding& encoding : {Encoding{}, kInt4}) {
    const ModelSpec spec = wide_spec();
    ModelFormat format;
    if (!encoding.is_plain())
      format.encodings = encode_projections(spec, [&](const Parameter&) { return encoding; });
    const std::unique_ptr<Model> base = random_model(spec, format);
    AdapterBank bank(*base, 5, loras);
    bank.allocate();
    const std::vector<int32_t> slots = {4, 1, 2, 0};  // Those of the adapters, and then none.
    for (size_t i = 0; i < loras.size(); ++i)
      bank.upload(slots[i], bank.contents_of(loras[i], random_factors(*base, loras[i])));

    // Neighbours have the same prompt, so a prefix cache that ignored adapters would show.
    std::vector<Request> requests;
    for (size_t index = 0; index < (is_emulated() ? 5 : 20); ++index) {
      Request& request = requests.emplace_back(varied_request(index / 4 * 6));
      request.score_prompt = false;
      request.adapter = slots[index % 4];
    }
    ModelRunner runner(*base,
                       {.max_sequences = 7, .step_tokens = 48, .drafts_on_host = true, .fixed_drafts = 3},
                       nullptr, &bank);
    const std::vector<Rollout> rollouts = roll_out(runner, requests, {});
    EXPECT_NE(rollouts[0].logprobs, rollouts[3].logprobs);

    format.trainable = true;
    for (size_t which = 0; which < slots.size(); ++which) {
      format.lora = which < loras.size() ? loras[which] : loras[0];
      const std::unique_ptr<Model> trained = random_model(spec, format);
      for (int index = 0; which < loras.size() && index < std::ssize(trained->trained()); ++index) {
        const Tensor& factor = trained->values(trained->trained()[index]);
        std::vector<float> values(factor.count());
        random_factors(*base, loras[which])(index, 0, factor.rows, values.data());
        std::vector<std::byte> narrow(factor.bytes());
        convert(values.data(), DType::f32, narrow.data(), factor.dtype, factor.count());
        backend().upload(factor, narrow.data());
      }
      AllocatedScorer scoring(*trained, spec.context);
      for (size_t index = which; index < rollouts.size(); index += slots.size()) {
        const Excerpt excerpt = rollouts[index].excerpt();
        std::vector<float> logprobs;
        for (const TargetScore& target : scoring.scorer.score_targets({&excerpt, 1}))
          logprobs.push_back(target.logprob);
        EXPECT_EQ(rollouts[index].logprobs, logprobs) << encoding.name() << ", request " << index;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Engine, on_every_device(), DeviceTestName());

}  // namespace
}  // namespace tonic
