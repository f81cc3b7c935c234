#include "engine/model_runner.h"

#include <map>

#include "backend/open.h"
#include "core/random.h"
#include "engine/generate.h"
#include "engine/scheduler.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

ModelSpec small_spec() {
  const LayerSpec layer{.attention = {.heads = 4, .kv_heads = 2, .head_dim = 8},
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

Request varied_request(uint64_t seed) {
  const Random random(seed);
  Request request{.max_tokens = static_cast<int64_t>(5 + random.below(0, 30)),
                  .sampling = {.seed = seed, .temperature = seed % 3 == 0 ? 0.0F : 1.0F},
                  .score_prompt = seed % 2 == 0,
                  .alternatives = static_cast<int32_t>(seed % 4)};
  for (uint64_t i = 0; i <= random.below(1, 40); ++i) request.prompt.push_back(random.below(2 + i, 97));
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

// More than sixteen sequences, so that decode steps are padded too.
TEST_F(ModelRunnerTest, PaddingChunkingAndPreemptionChangeNoBit) {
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
    std::map<RequestId, std::vector<Token>> together;
    while (!scheduler.idle()) {
      for (const Update& update : scheduler.advance(runner.run(scheduler.plan()))) {
        std::ranges::copy(update.tokens, std::back_inserter(together[update.request]));
      }
    }
    EXPECT_EQ(together, alone);
  }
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

// A step whose page table has a row for each token is taken by the kernels to hold no prompt.
TEST_F(ModelRunnerTest, PaddingNeverDisguisesAPromptAsDecodes) {
  ModelRunner runner(model_, {});
  Scheduler scheduler(runner.limits());
  for (RequestId id = 0; id < 3; ++id)
    scheduler.add(id, {.prompt = std::vector(id == 0 ? 2 : 1, 5), .max_tokens = 2});
  const auto table_rows_of_next_step = [&] {
    scheduler.advance(runner.run(scheduler.plan()));
    for (const Executable::Step& step : runner.latest_program().steps()) {
      if (const auto* op = std::get_if<Attention>(&step.op))
        return std::pair(op->page_table.rows, op->out.rows);
    }
    fail("no attention");
  };
  EXPECT_THAT(table_rows_of_next_step(), ::testing::Pair(3, 4));
  EXPECT_THAT(table_rows_of_next_step(), ::testing::Pair(3, 3));
}

TEST_F(ModelRunnerTest, TheCacheBoundsTheContextAndTheLoadBoundsTheCache) {
  EXPECT_EQ(ModelRunner(model_, {.cache_tokens = 32}).limits().context, 32);
  EXPECT_EQ(ModelRunner(model_, {.max_sequences = 3}).limits().pages, 3 * 80 / kPageTokens);
}

}  // namespace
}  // namespace tonic
