#include "engine/scheduler.h"

#include <cmath>
#include <map>
#include <random>

#include "engine/fake_runner.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;

constexpr Limits kRoomy{
    .vocabulary = 50, .context = 64, .pages = 64, .sequences = 4, .step_tokens = 16, .step_outputs = 16};

struct Outcome {
  std::vector<Token> tokens;
  Finish finish = Finish::none;
};

// What a request must yield, worked out with no scheduler.
Outcome expected_outcome(const FakeRunner& model, const Request& request) {
  const int64_t length = std::ssize(request.prompt);
  const int64_t end = std::min(length + request.max_tokens, model.limits().context);
  Outcome outcome{.finish = Finish::length};
  uint64_t state = FakeRunner::absorb(0, request.prompt[0]);
  for (int32_t position = 1; position < end && outcome.finish != Finish::stop; ++position) {
    const bool in_prompt = position < length;
    const Token token = model.choose(state, {.seed = request.sampling.seed,
                                             .position = position,
                                             .forced_token = in_prompt ? request.prompt[position] : -1});
    if (!in_prompt || request.score_prompt) outcome.tokens.push_back(token);
    if (!in_prompt && std::ranges::count(request.stop_tokens, token.id) > 0) outcome.finish = Finish::stop;
    state = FakeRunner::absorb(state, token.id);
  }
  return outcome;
}

struct Harness {
  explicit Harness(const Limits& limits) : runner(limits), scheduler(limits) {}

  // Returns the number of tokens in each piece.
  std::vector<int64_t> step() {
    const Step& planned = scheduler.plan();
    std::vector<int64_t> lengths;
    lengths.reserve(planned.pieces.size());
    for (const Piece& piece : planned.pieces) lengths.push_back(std::ssize(piece.tokens));
    for (const Update& update : scheduler.advance(runner.run(planned))) {
      Outcome& outcome = outcomes[update.request];
      EXPECT_EQ(outcome.finish, Finish::none) << "an update after the end";
      outcome.tokens.insert(outcome.tokens.end(), update.tokens.begin(), update.tokens.end());
      outcome.finish = update.finish;
    }
    return lengths;
  }

  void drain() {
    for (int steps = 0; !scheduler.idle(); ++steps) {
      ASSERT_LT(steps, 100'000) << "some request never ends";
      step();
    }
    EXPECT_EQ(scheduler.free_pages(), runner.limits().pages);
  }

  void expect_as_alone(RequestId id, const Request& request) {
    const Outcome expected = expected_outcome(runner, request);
    EXPECT_EQ(outcomes[id].tokens, expected.tokens) << "request " << id;
    EXPECT_EQ(outcomes[id].finish, expected.finish) << "request " << id;
  }

  FakeRunner runner;
  Scheduler scheduler;
  std::map<RequestId, Outcome> outcomes;
};

Request request_of(int64_t length, int64_t max_tokens) {
  return {.prompt = std::vector<int32_t>(length, 7), .max_tokens = max_tokens};
}

TEST(Scheduler, AnyLoadGivesEachRequestWhatItGetsAlone) {
  for (uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto between = [&](int64_t low, int64_t high) -> int64_t {
      return low + random() % (high - low + 1);
    };
    Limits limits{.vocabulary = 40, .context = between(2, 90), .sequences = between(1, 8)};
    limits.pages = ceil_div(limits.context, kPageTokens) + between(0, 8);
    limits.step_outputs = limits.sequences + between(0, 6);
    limits.step_tokens = limits.step_outputs + between(0, 30);

    Harness harness(limits);
    std::vector<Request> requests;
    std::map<RequestId, size_t> tokens_when_cancelled;
    for (RequestId id = 0; id < 25; ++id) {
      Request request{.max_tokens = between(0, 3) == 0 ? 0 : between(1, 70),
                      .sampling = {.seed = random()},
                      .stop_tokens = {static_cast<int32_t>(between(0, 60))},
                      .score_prompt = between(0, 1) == 0};
      request.prompt.resize(between(1, limits.context - (request.max_tokens > 0 ? 1 : 0)));
      for (int32_t& token : request.prompt) token = between(0, limits.vocabulary - 1);
      harness.scheduler.add(id, requests.emplace_back(request));
      for (int64_t steps = between(0, 6); steps > 0 && !harness.scheduler.idle(); --steps) harness.step();
      if (between(0, 4) == 0) {
        const RequestId victim = between(0, id);
        harness.scheduler.cancel(victim);
        tokens_when_cancelled.emplace(victim, harness.outcomes[victim].tokens.size());
      }
    }
    harness.drain();

    for (RequestId id = 0; id < requests.size(); ++id) {
      if (!tokens_when_cancelled.contains(id)) {
        harness.expect_as_alone(id, requests[id]);
        continue;
      }
      std::vector<Token> start = expected_outcome(harness.runner, requests[id]).tokens;
      start.resize(tokens_when_cancelled[id]);
      EXPECT_EQ(harness.outcomes[id].tokens, start) << "request " << id;
    }
  }
}

TEST(Scheduler, ASmallCachePreemptsButEveryRequestEnds) {
  constexpr int kRequests = 1000;
  Harness harness(
      {.vocabulary = 50, .context = 256, .pages = 16, .sequences = 8, .step_tokens = 64, .step_outputs = 8});
  const auto request = [](uint64_t seed) {
    return Request{.prompt = std::vector<int32_t>(20, 3), .max_tokens = 80, .sampling = {.seed = seed}};
  };
  for (RequestId id = 0; id < kRequests; ++id) harness.scheduler.add(id, request(id));
  harness.drain();
  for (RequestId id = 0; id < kRequests; ++id) harness.expect_as_alone(id, request(id));
  EXPECT_GT(harness.runner.rows_computed(), kRequests * 99) << "nothing was computed twice";
}

TEST(Scheduler, ALongPromptTakesOnlyWhatTheDecodesLeave) {
  Harness harness(kRoomy);
  harness.scheduler.add(0, request_of(3, 20));
  harness.scheduler.add(1, request_of(2, 20));
  EXPECT_THAT(harness.step(), ElementsAre(3, 2));
  harness.scheduler.add(2, request_of(30, 20));
  harness.scheduler.add(3, request_of(5, 20));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 14));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 14));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 2, 5));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 1, 1));
}

TEST(Scheduler, TheContextEndsAReplyAndRefusesAPrompt) {
  Harness harness(kRoomy);
  harness.scheduler.add(0, request_of(63, 10));
  EXPECT_ERROR(harness.scheduler.add(1, request_of(64, 1)), "no room for a reply");
  EXPECT_ERROR(harness.scheduler.add(2, request_of(65, 0)),
               "65 tokens, but the maximum context length is 64");
  harness.drain();
  EXPECT_EQ(harness.outcomes[0].tokens.size(), 1);
  EXPECT_EQ(harness.outcomes[0].finish, Finish::length);
}

TEST(Scheduler, RefusesWhatKernelsMustNotSee) {
  Scheduler scheduler(kRoomy);
  EXPECT_ERROR(scheduler.add(0, {}), "empty");
  EXPECT_ERROR(scheduler.add(0, {.prompt = {1, 50}}), "token 50");
  EXPECT_ERROR(scheduler.add(0, {.prompt = {-1}}), "token -1");
  EXPECT_ERROR(scheduler.add(0, {.prompt = {1}, .sampling = {.temperature = NAN}}), "temperature");
  EXPECT_ERROR(scheduler.add(0, {.prompt = {1}, .sampling = {.top_p = 1.5}}), "top_p");
  EXPECT_ERROR(scheduler.add(0, {.prompt = {1}, .alternatives = 21}), "alternatives");
  EXPECT_TRUE(scheduler.idle());
}

}  // namespace
}  // namespace tonic
