#include "engine/model_runner.h"

#include <cmath>
#include <map>

#include "backend/open.h"
#include "core/random.h"
#include "engine/generate.h"
#include "engine/scheduler.h"
#include "grammar/grammar.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

ModelSpec small_spec() {
  const LayerSpec layer{.mixer = AttentionSpec{.heads = 4, .kv_heads = 2, .head_dim = 8},
                        .feed_forward = {.intermediate = 48}};
  return {.vocabulary = 97, .hidden = 32, .context = 80, .layers = {layer, layer}};
}

class ModelRunnerTest : public ::testing::Test {
 protected:
  ModelRunnerTest() {
    model_.allocate();
    model_.randomize(1);
  }

  std::unique_ptr<Backend> backend_ = open_backend("cpu");
  Model model_{*backend_, small_spec(), {}};
};

constexpr int32_t kEnd = 96;

// Each token but the last is a character, from the space on.
std::shared_ptr<const Grammar> grammar_of(std::string_view pattern) {
  std::vector<std::string> tokens(kEnd + 1);
  for (int32_t id = 0; id < kEnd; ++id) tokens[id] = static_cast<char>(' ' + id);
  GrammarBuilder builder(std::make_shared<Vocabulary>(tokens));
  const Rule reply = builder.regex(pattern);
  return std::move(builder).build(reply);
}

Request varied_request(uint64_t seed) {
  const Random random(seed);
  Request request{.max_tokens = static_cast<int64_t>(5 + random.below(0, 30)),
                  .sampling = {.seed = seed, .temperature = seed % 3 == 0 ? 0.0F : 1.0F},
                  .score_prompt = seed % 2 == 0,
                  .alternatives = static_cast<int32_t>(seed % 4)};
  for (uint64_t i = 0; i <= random.below(1, 40); ++i) request.prompt.push_back(Random(seed / 6).below(i, 97));
  if (seed % 4 == 1) request.sampling.top_p = 0.7F;
  if (seed % 5 == 1) request.sampling.frequency_penalty = 1;
  if (seed % 7 == 1) request.grammar = grammar_of("([a-f]+ )*");
  return request;
}

std::vector<Token> run_alone(Runner& runner, const Request& request) {
  std::vector<Token> tokens;
  generate(runner, request, [&](const Update& update) {
    tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
    return true;
  });
  return tokens;
}

std::map<RequestId, std::vector<Token>> drain(Runner& runner, Scheduler& scheduler) {
  std::map<RequestId, std::vector<Token>> replies;
  while (!scheduler.idle()) {
    while (scheduler.can_plan()) runner.start(scheduler.plan());
    for (const Update& update : scheduler.advance(runner.finish())) {
      std::ranges::copy(update.tokens, std::back_inserter(replies[update.request]));
    }
  }
  return replies;
}

bool runs_adjust_logits(const ModelRunner& runner) {
  return std::ranges::any_of(runner.latest_program().steps(), [](const Executable::Step& step) {
    return std::holds_alternative<AdjustLogits>(step.op);
  });
}

// More than sixteen sequences, so that decode steps are padded too.
TEST_F(ModelRunnerTest, PaddingChunkingSharingAndPreemptionChangeNoBit) {
  constexpr RequestId kRequests = 30;
  ModelRunner solitary(model_, {.max_sequences = 1});
  std::map<RequestId, std::vector<Token>> alone;
  for (RequestId id = 0; id < kRequests; ++id) alone[id] = run_alone(solitary, varied_request(id));

  for (const EngineOptions& options :
       {EngineOptions{.max_sequences = 21}, EngineOptions{.max_sequences = 19, .step_tokens = 23},
        EngineOptions{.step_tokens = 5, .cache_tokens = 96}}) {
    ModelRunner runner(model_, options);
    Scheduler scheduler(runner.limits());
    for (RequestId id = 0; id < kRequests; ++id) scheduler.add(id, varied_request(id));
    EXPECT_EQ(drain(runner, scheduler), alone);
    EXPECT_GT(scheduler.counters().cached_prompt_tokens, 0);
  }
}

TEST_F(ModelRunnerTest, PlanningAheadChangesNoBit) {
  ModelRunner runner(model_, {.max_sequences = 5, .step_tokens = 23});
  const auto replies = [&](bool overlaps) {
    Limits limits = runner.limits();
    limits.overlaps_steps = overlaps;
    Scheduler scheduler(limits);
    for (RequestId id = 0; id < 20; ++id) {
      Request request = varied_request(id);
      request.stop_tokens = {3, 30, 60};
      scheduler.add(id, request);
    }
    return drain(runner, scheduler);
  };
  EXPECT_EQ(replies(true), replies(false));
}

TEST_F(ModelRunnerTest, TheGreedyTokenHeadsItsAlternatives) {
  ModelRunner runner(model_, {});
  const std::vector<Token> tokens =
      run_alone(runner, {.prompt = {1, 2, 3}, .max_tokens = 4, .alternatives = 20});
  ASSERT_EQ(tokens.size(), 4);
  for (const Token& token : tokens) {
    ASSERT_EQ(token.alternatives.size(), 20);
    EXPECT_EQ(token.alternatives.front(), (Candidate{token.id, token.logprob}));
    EXPECT_TRUE(std::ranges::is_sorted(token.alternatives, std::greater(), &Candidate::logprob));
  }
}

ModelSpec drafter_spec(const decltype(DrafterSpec::kind)& kind, std::vector<int> taps) {
  ModelSpec spec = small_spec();
  spec.drafter = {
      .kind = kind, .taps = std::move(taps), .state_width = spec.hidden, .head_rows = spec.vocabulary};
  if (spec.drafter->block() == nullptr) spec.layers.pop_back();
  spec.layers.front().attention().sees_block = spec.drafter->block() != nullptr;
  return spec;
}

ModelSpec hybrid_spec() {
  ModelSpec spec = small_spec();
  spec.layers.front().mixer = DeltaNetSpec{.key_heads = 2, .value_heads = 2, .key_dim = 16, .value_dim = 16};
  return spec;
}

// A drafter with its target's own weights is always right, unless a request steers its tokens.
TEST(Speculation, NoDrafterChangesABit) {
  constexpr RequestId kRequests = 24;
  const std::unique_ptr<Backend> backend = open_backend("cpu");
  const auto random_model = [&](const ModelSpec& spec) {
    auto model = std::make_unique<Model>(*backend, spec, ModelFormat{});
    model->allocate();
    model->randomize(1);
    return model;
  };
  const auto replies = [](ModelRunner& runner, bool overlaps, EngineCounters& counters) {
    Limits limits = runner.limits();
    limits.overlaps_steps = overlaps;
    Scheduler scheduler(limits);
    for (RequestId id = 0; id < kRequests; ++id) {
      Request request = varied_request(id);
      request.stop_tokens = {3, kEnd};
      request.min_tokens = id % 6 == 2 ? 4 : 0;
      if (id % 8 == 3) request.grammar = grammar_of(R"(\{"name": "[a-c]+", "age": \d\})");
      scheduler.add(id, request, id / 6);
    }
    auto all = drain(runner, scheduler);
    counters = scheduler.counters();
    return all;
  };

  for (const ModelSpec& spec : {small_spec(), hybrid_spec()}) {
    const std::unique_ptr<Model> target = random_model(spec);
    EngineCounters counters;
    ModelRunner plain(*target, {});
    const auto expected = replies(plain, false, counters);
    for (const std::optional<ModelSpec>& own :
         {std::optional<ModelSpec>(),
          {small_spec()},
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

TEST_F(ModelRunnerTest, TheCacheBoundsTheContextAndTheLoadBoundsTheCache) {
  EXPECT_EQ(ModelRunner(model_, {.cache_tokens = 32}).limits().context, 32);
  EXPECT_EQ(ModelRunner(model_, {.max_sequences = 3}).limits().pages, 3 * 80 / kPageTokens);
}

TEST_F(ModelRunnerTest, AnFp8CacheIsHalfTheSizeAndStillIgnoresChunking) {
  ModelRunner exact(model_, {.cache_tokens = 80});
  ModelRunner rounded(model_, {.cache_tokens = 80, .fp8_cache = true});
  ModelRunner chunked(model_, {.step_tokens = 3, .fp8_cache = true});
  EXPECT_EQ(2 * rounded.cache_bytes(), exact.cache_bytes());

  Request request{.prompt = std::vector<int32_t>(60), .score_prompt = true};
  for (size_t i = 0; i < request.prompt.size(); ++i) request.prompt[i] = Random(0).below(i, 97);
  const std::vector<Token> expected = run_alone(exact, request);
  const std::vector<Token> scored = run_alone(rounded, request);
  EXPECT_EQ(scored, run_alone(chunked, request));
  EXPECT_NE(scored, expected);
  for (size_t i = 0; i < scored.size(); ++i) EXPECT_NEAR(scored[i].logprob, expected[i].logprob, 0.02);
}

TEST(SlidingWindow, GivingPagesBackChangesNoBit) {
  const std::unique_ptr<Backend> backend = open_backend("cpu");
  for (const std::vector<int64_t>& windows :
       {std::vector<int64_t>{40, 40}, {40, 0, 40, 0}, {40, 40, 40, 0}}) {
    ModelSpec spec = small_spec();
    spec.context = 700;
    spec.layers.resize(windows.size(), spec.layers.front());
    for (size_t i = 0; i < windows.size(); ++i) spec.layers[i].attention().window = windows[i];
    Model model(*backend, spec, {});
    model.allocate();
    model.randomize(1);

    // One piece of a whole sequence is computed before any of its pages is given back.
    ModelRunner roomy(model, {.max_sequences = 700, .step_tokens = 700, .cache_tokens = 704});
    ModelRunner tight(model, {.step_tokens = 24, .cache_tokens = 512});
    ASSERT_EQ(tight.limits().context, 700);
    Scheduler scheduler(tight.limits());
    std::vector<Request> requests;
    for (RequestId id = 0; id < 3; ++id) {
      Request request{.max_tokens = 150, .sampling = {.seed = id, .temperature = 1}};
      for (uint64_t i = 0; i < 300 + 100 * id; ++i) request.prompt.push_back(Random(0).below(i, 97));
      scheduler.add(id, requests.emplace_back(request));
    }
    for (const auto& [id, reply] : drain(tight, scheduler)) {
      Request whole{.prompt = requests[id].prompt, .score_prompt = true};
      for (const Token& token : reply) whole.prompt.push_back(token.id);
      const std::vector<Token> scored = run_alone(roomy, whole);
      EXPECT_EQ(reply, std::vector(scored.end() - 150, scored.end()));
    }
    EXPECT_GT(scheduler.counters().cached_prompt_tokens, 0);
  }
}

TEST_F(ModelRunnerTest, OnlyRequestsThatNeedItRunAdjustLogits) {
  ModelRunner runner(model_, {});
  const std::vector<Token> biased =
      run_alone(runner, {.prompt = {1}, .max_tokens = 1, .logit_bias = {{5, 100}}});
  EXPECT_TRUE(runs_adjust_logits(runner));
  const std::vector<Token> scored = run_alone(runner, {.prompt = {1, 5}, .score_prompt = true});
  EXPECT_FALSE(runs_adjust_logits(runner));
  EXPECT_EQ(biased, scored) << "the log-probability is the model's own";
}

TEST_F(ModelRunnerTest, PresenceAndFrequencyPenaltiesCountOnlyTheReply) {
  ModelRunner runner(model_, {});
  const Request request{.prompt = {1, 2, 3, 3},
                        .max_tokens = 70,
                        .sampling = {.presence_penalty = -0.25F, .frequency_penalty = 0.0625F},
                        .alternatives = 20};
  std::map<int32_t, int> counts;
  int diverted = 0;
  for (const Token& token : run_alone(runner, request)) {
    const auto score = [&](int32_t id, float logprob) {
      return logprob + (counts[id] > 0) * 0.25 - counts[id] * 0.0625;
    };
    for (const auto [id, logprob] : token.alternatives) {
      EXPECT_GE(score(token.id, token.logprob) + 1e-5, score(id, logprob));
    }
    diverted += token.id != token.alternatives.front().id;
    ++counts[token.id];
  }
  EXPECT_GT(diverted, 5);
}

TEST_F(ModelRunnerTest, MinPAppliesAfterTheTemperature) {
  ModelRunner runner(model_, {});
  const Request request{
      .prompt = {1}, .max_tokens = 70, .sampling = {.temperature = 0.25F, .min_p = 0.5F}, .alternatives = 1};
  double lowest = 1;
  for (const Token& token : run_alone(runner, request)) {
    lowest = std::min(lowest, std::exp((token.logprob - token.alternatives.front().logprob) / 0.25));
  }
  EXPECT_THAT(lowest, ::testing::AllOf(::testing::Ge(0.4999), ::testing::Lt(0.6)));
}

TEST_F(ModelRunnerTest, MinTokensHoldsBackAStopTokenUnlessNothingElseIsAllowed) {
  ModelRunner runner(model_, {});
  Request request{
      .prompt = {1}, .max_tokens = 20, .stop_tokens = {kEnd}, .logit_bias = {{kEnd, 100}}, .min_tokens = 7};
  EXPECT_EQ(run_alone(runner, request).size(), 8);
  request.grammar = grammar_of(R"(\d{2,3})");
  EXPECT_EQ(run_alone(runner, request).size(), 4);
  request.stop_tokens.clear();
  EXPECT_EQ(run_alone(runner, request).size(), 3);
}

TEST_F(ModelRunnerTest, RoomForEditsGrowsWithTheLoad) {
  ModelRunner runner(model_, {.max_sequences = 200});
  Request request{.prompt = {1}, .max_tokens = 3};
  for (int32_t id = 0; id < 97; ++id) request.logit_bias.push_back({id, id % 5 * 0.25F});
  const std::vector<Token> alone = run_alone(runner, request);
  Scheduler scheduler(runner.limits());
  for (RequestId id = 0; id < 200; ++id) scheduler.add(id, request);
  for (const auto& [id, reply] : drain(runner, scheduler)) EXPECT_EQ(reply, alone);
  EXPECT_EQ(run_alone(runner, request), alone);
}

}  // namespace
}  // namespace tonic
