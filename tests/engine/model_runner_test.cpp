#include "engine/model_runner.h"

#include <cmath>
#include <map>

#include "backend/open.h"
#include "core/random.h"
#include "engine/varied_requests.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

class ModelRunnerTest : public ::testing::Test {
 protected:
  ModelRunnerTest() {
    model_.allocate();
    model_.randomize(1);
  }

  std::unique_ptr<Backend> backend_ = open_backend("cpu");
  Model model_{*backend_, small_spec(), {}};
};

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
