#include "engine/scheduler.h"

#include <cmath>
#include <map>
#include <random>

#include "engine/fake_runner.h"
#include "grammar/grammar.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;

constexpr Limits kRoomy{
    .vocabulary = 50, .context = 64, .pages = 64, .sequences = 4, .step_tokens = 16, .step_outputs = 16};

struct Outcome {
  std::vector<Token> tokens;
  Finish finish = Finish::none;
  int64_t cached_tokens = 0;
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

  // Finishes a step, and returns the number of tokens in each piece of those that it has started.
  std::vector<int64_t> step() {
    std::vector<int64_t> lengths;
    while (scheduler.can_plan()) {
      const Step& planned = scheduler.plan();
      for (const Piece& piece : planned.pieces) lengths.push_back(std::ssize(piece.tokens));
      runner.start(planned);
    }
    for (const Update& update : scheduler.advance(runner.finish())) {
      Outcome& outcome = outcomes[update.request];
      EXPECT_EQ(outcome.finish, Finish::none) << "an update after the end";
      outcome.tokens.insert(outcome.tokens.end(), update.tokens.begin(), update.tokens.end());
      outcome.finish = update.finish;
      outcome.cached_tokens = update.cached_tokens;
    }
    return lengths;
  }

  void drain() {
    for (int steps = 0; !scheduler.idle(); ++steps) {
      ASSERT_LT(steps, 100'000) << "some request never ends";
      step();
    }
    EXPECT_EQ(scheduler.counters().used_pages, 0);
  }

  void expect_as_alone(RequestId id, const Request& request) {
    const Outcome expected = expected_outcome(runner, request);
    EXPECT_EQ(outcomes[id].tokens, expected.tokens) << "request " << id;
    EXPECT_EQ(outcomes[id].finish, expected.finish) << "request " << id;
  }

  // Returns how much of the prompt came from the cache.
  int64_t run_alone(const Request& request) {
    const RequestId id = outcomes.size();
    scheduler.add(id, request);
    drain();
    expect_as_alone(id, request);
    return outcomes[id].cached_tokens;
  }

  FakeRunner runner;
  Scheduler scheduler;
  std::map<RequestId, Outcome> outcomes;
};

Request request_of(int64_t length, int64_t max_tokens, int32_t token = 7) {
  return {.prompt = std::vector<int32_t>(length, token), .max_tokens = max_tokens};
}

TEST(Scheduler, AnyLoadGivesEachRequestWhatItGetsAlone) {
  int64_t accepted = 0;
  int64_t rejected = 0;
  for (uint64_t seed = 0; seed < 1350 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto between = [&](int64_t low, int64_t high) -> int64_t {
      return low + random() % (high - low + 1);
    };
    const bool slides = seed % 3 == 0;
    const bool drafts = seed >= 450;
    Limits limits{.vocabulary = drafts ? between(2, 6) : 40,
                  .context = slides ? between(200, 500) : between(2, 90),
                  .sequences = between(1, 8),
                  .prompt_tokens_beside_replies = between(0, 1) * between(1, 20),
                  .caches_prefixes = seed % 5 != 0,
                  .overlaps_steps = seed % 4 != 0};
    if (slides)
      limits.groups = {static_cast<int>(between(0, 1)), static_cast<int>(between(1, 3)), between(2, 150)};
    limits.groups.has_states = seed % 450 >= 250;
    if (limits.groups.has_states) limits.state_slots = limits.sequences + between(1, 6);
    limits.step_outputs = limits.sequences + between(0, drafts ? 40 : 6);
    limits.step_tokens = limits.step_outputs + between(0, 30);
    limits.pages =
        limits.groups.most_pages(limits.context, limits.step_tokens) + between(0, 8) * between(0, 8);
    if (drafts) {
      const auto count = [&](int64_t low, int64_t high) { return static_cast<int32_t>(between(low, high)); };
      const int32_t by_model = count(0, 1) * count(1, kMostDrafts);
      limits.drafts = {.on_host = by_model == 0 || count(0, 1) == 0,
                       .by_model = by_model,
                       .sequences = count(1, 8),
                       .reach = by_model + count(0, 1),
                       .fixed = count(0, 1) * count(1, kMostDrafts),
                       .cheap_rows = 100};
    }

    Harness harness(limits);
    std::vector<Request> requests;
    std::map<RequestId, size_t> tokens_when_cancelled;
    GroupId group = 0;
    for (RequestId id = 0; id < 25; ++id) {
      Request request{.max_tokens = between(0, 3) == 0 ? 0 : between(1, 70),
                      .sampling = {.seed = random()},
                      .stop_tokens = {static_cast<int32_t>(between(0, 60))},
                      .score_prompt = between(0, 1) == 0};
      request.prompt.resize(between(1, limits.context - (request.max_tokens > 0 ? 1 : 0)));
      for (int32_t& token : request.prompt) token = between(0, limits.vocabulary - 1);
      if (id > 0 && between(0, 2) > 0) {  // Shares the start of an earlier exchange.
        const RequestId earlier = between(0, id - 1);
        std::vector<int32_t> exchange = requests[earlier].prompt;
        for (const Token& token : harness.outcomes[earlier].tokens) exchange.push_back(token.id);
        std::copy_n(exchange.begin(), std::min(exchange.size(), request.prompt.size()),
                    request.prompt.begin());
      }
      if (between(0, 3) == 0) group = id;
      harness.scheduler.add(id, requests.emplace_back(request), group);
      harness.scheduler.pause(between(0, id), between(0, 1) == 0);
      for (int64_t steps = between(0, 6); steps > 0 && !harness.scheduler.idle(); --steps) harness.step();
      if (between(0, 4) == 0) {
        const RequestId victim = between(0, id);
        harness.scheduler.cancel(victim);
        tokens_when_cancelled.emplace(victim, harness.outcomes[victim].tokens.size());
      }
    }
    for (GroupId id = 0; id < requests.size(); ++id) harness.scheduler.pause(id, false);
    harness.drain();
    accepted += harness.scheduler.counters().accepted_tokens;
    rejected += harness.scheduler.counters().drafted_tokens - harness.scheduler.counters().accepted_tokens;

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
  EXPECT_GT(std::min(accepted, rejected), 10'000);
}

// How much sooner drafts make some replies end.
double speed_up(int64_t sequences, double seconds_a_row, double accuracy, const DraftLimits& drafts) {
  const auto seconds_with = [&](const DraftLimits& own) {
    Harness harness({.vocabulary = 5000,
                     .context = 1024,
                     .pages = 4096,
                     .sequences = 64,
                     .step_tokens = 512,
                     .step_outputs = 256,
                     .overlaps_steps = true,
                     .drafts = own});
    harness.runner.seconds_a_row = seconds_a_row;
    harness.runner.drafter_accuracy = accuracy;
    for (int32_t id = 0; id < sequences; ++id) harness.scheduler.add(id, request_of(1, 600, id));
    harness.drain();
    return harness.runner.seconds;
  };
  return seconds_with({}) / seconds_with(drafts);
}

TEST(Speculation, DraftsAsMuchAsPays) {
  constexpr DraftLimits kMeasured{
      .on_host = true, .by_model = 7, .sequences = 64, .reach = 7, .cheap_rows = 128};
  for (const auto& [sequences, seconds_a_row, accuracy] : {std::tuple(1, 0.005, 0.8),
                                                           {1, 0.2, 0.8},
                                                           {8, 0.02, 0.6},
                                                           {1, 0.1, 0.0},
                                                           {32, 0.01, 0.1},
                                                           {32, 1.0, 0.8}}) {
    double best = 1;
    DraftLimits fixed = kMeasured;
    for (fixed.fixed = 1; fixed.fixed <= 7; ++fixed.fixed)
      best = std::max(best, speed_up(sequences, seconds_a_row, accuracy, fixed));
    EXPECT_GT(speed_up(sequences, seconds_a_row, accuracy, kMeasured), (best > 1.05 ? 0.93 : 0.97) * best)
        << sequences << " sequences, " << seconds_a_row << " s a row, accuracy " << accuracy;
  }
}

TEST(Speculation, LookupFindsThePromptTheReplyAndOtherChoices) {
  const auto guess_after = [](Lookup& lookup, const std::vector<int32_t>& tokens) {
    for (const int32_t token : tokens) lookup.append(token);
    std::vector<int32_t> drafts(5);
    drafts.resize(lookup.guess(drafts));
    return drafts;
  };
  const auto index = std::make_shared<TextIndex>(std::vector{1, 2, 3, 4, 9, 2, 3, 5, 6});
  Lookup first(index);
  EXPECT_THAT(guess_after(first, {7, 1}), ElementsAre());
  EXPECT_THAT(guess_after(first, {2, 3}), ElementsAre(4, 9, 2, 3, 5)) << "the longer match, not the later";
  EXPECT_THAT(guess_after(first, {20, 21, 20, 21}), ElementsAre(20, 21, 20, 21, 20));
  Lookup second(index);
  EXPECT_THAT(guess_after(second, {7}), ElementsAre(1, 2, 3, 20, 21));

  Lookup editing(std::make_shared<TextIndex>(std::vector{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}));
  EXPECT_THAT(guess_after(editing, {1, 2, 3, 4, 5, 30, 31}), ElementsAre());
  EXPECT_THAT(guess_after(editing, {8}), ElementsAre(9, 10, 11, 1, 2)) << "one token, just past an edit";
}

TEST(Scheduler, RecurrentStateResumesWhereRequestsBranch) {
  Harness harness({.vocabulary = 50,
                   .context = 2048,
                   .pages = 1024,
                   .sequences = 4,
                   .step_tokens = 512,
                   .step_outputs = 4,
                   .groups = {.has_states = true},
                   .state_slots = 16});
  RequestId next = 0;
  const auto cached_tokens = [&](const std::vector<int32_t>& prompt, int copies = 1) {
    const int64_t before = harness.scheduler.counters().cached_prompt_tokens;
    const Request request{.prompt = prompt, .max_tokens = 40};
    for (int copy = 0; copy < copies; ++copy) harness.scheduler.add(next++, request);
    harness.drain();
    harness.expect_as_alone(next - 1, request);
    return harness.scheduler.counters().cached_prompt_tokens - before;
  };
  const auto question = [](int32_t token) {
    std::vector<int32_t> prompt(700, 1);
    prompt.resize(800, token);
    return prompt;
  };
  EXPECT_EQ(cached_tokens(question(2), 3), 2 * 784) << "other choices, near the prompt's end";

  std::vector<int32_t> next_turn = question(2);
  for (const Token& token : harness.outcomes[0].tokens) next_turn.push_back(token.id);
  EXPECT_EQ(cached_tokens(next_turn), 832) << "the next turn, at the reply's end";
  EXPECT_EQ(cached_tokens(question(3)), 512) << "another question, along the long prompt";
  EXPECT_EQ(cached_tokens(question(4)), 688) << "a third, where the first two branched";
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
  const EngineCounters counters = harness.scheduler.counters();
  EXPECT_GT(counters.preemptions, 0);
  EXPECT_EQ(counters.prompt_tokens, kRequests * 20);
  EXPECT_EQ(counters.generated_tokens, kRequests * 80);
}

TEST(Scheduler, ALongPromptTakesOnlyWhatTheDecodesLeave) {
  Harness harness(kRoomy);
  harness.scheduler.add(0, request_of(3, 20));
  harness.scheduler.add(1, request_of(2, 20));
  EXPECT_THAT(harness.step(), ElementsAre(3, 2));
  harness.scheduler.add(2, request_of(30, 20, 8));
  harness.scheduler.add(3, request_of(9, 20));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 14));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 14));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 2, 9));
  EXPECT_THAT(harness.step(), ElementsAre(1, 1, 1, 1));
}

TEST(Fairness, AShortPromptOvertakesALongOneWithHalfOfEachStep) {
  Harness harness(kRoomy);
  harness.scheduler.add(0, request_of(60, 1));
  harness.scheduler.add(1, request_of(60, 1, 8));
  EXPECT_THAT(harness.step(), ElementsAre(16));
  harness.scheduler.add(2, request_of(11, 1, 9));
  EXPECT_THAT(harness.step(), ElementsAre(8, 8));
  EXPECT_THAT(harness.step(), ElementsAre(3, 13));
  harness.expect_as_alone(2, request_of(11, 1, 9));
}

TEST(Fairness, AGroupYieldsSlotsAndPagesToANewcomer) {
  for (const int64_t pages : {1000, 12}) {
    Harness harness({.vocabulary = 50,
                     .context = 64,
                     .pages = pages,
                     .sequences = 32,
                     .step_tokens = 64,
                     .step_outputs = 64});
    for (RequestId id = 0; id < 64; ++id) harness.scheduler.add(id, request_of(2, 60), 0);
    harness.step();
    harness.scheduler.add(64, request_of(2, 1, 9));
    for (int step = 0; step < 3; ++step) harness.step();
    harness.expect_as_alone(64, request_of(2, 1, 9));
    harness.drain();
    for (RequestId id = 0; id < 64; ++id) harness.expect_as_alone(id, request_of(2, 60));
  }
}

TEST(Fairness, ABatchOfPromptsTakesTurnsWithOthers) {
  Harness harness(kRoomy);
  for (int32_t id = 0; id < 40; ++id) harness.scheduler.add(id, request_of(16, 1, id), 0);
  harness.scheduler.add(40, request_of(16, 1, 40));
  for (int step = 0; step < 2; ++step) harness.step();
  harness.expect_as_alone(40, request_of(16, 1, 40));
}

TEST(Fairness, GroupsNoLargerThanAShareRunTogetherInOrder) {
  Harness harness({.vocabulary = 50,
                   .context = 64,
                   .pages = 999,
                   .sequences = 64,
                   .step_tokens = 256,
                   .step_outputs = 64});
  for (RequestId id = 0; id < 400; ++id) harness.scheduler.add(id, request_of(2, 10), id / 4);
  harness.step();
  EXPECT_EQ(harness.outcomes.size(), 64);
  EXPECT_EQ(harness.outcomes.rbegin()->first, 63);
  harness.drain();
  EXPECT_EQ(harness.scheduler.counters().preemptions, 0);
}

TEST(Fairness, APausedGroupHoldsNothing) {
  Harness harness(kRoomy);
  for (RequestId id = 0; id < 6; ++id) harness.scheduler.add(id, request_of(2, 20), 0);
  harness.step();
  harness.scheduler.pause(0, true);
  EXPECT_TRUE(harness.scheduler.idle());
  EXPECT_EQ(harness.scheduler.counters().used_pages, 0);
  harness.scheduler.pause(0, false);
  harness.drain();
  for (RequestId id = 0; id < 6; ++id) harness.expect_as_alone(id, request_of(2, 20));
}

TEST(Fairness, CostlyMasksAreSpreadOverSteps) {
  std::vector<std::string> tokens(kRoomy.vocabulary);
  for (size_t id = 0; id < tokens.size(); ++id) tokens[id].assign(1 + 5 * id, 'a');
  GrammarBuilder builder(std::make_shared<Vocabulary>(tokens));
  const Rule ambiguous = builder.regex(R"((\w+ ?){1,700})");
  Request costly = request_of(2, 1);
  costly.grammar = std::move(builder).build(ambiguous);

  Harness harness(kRoomy);
  for (RequestId id = 0; id < 3; ++id) harness.scheduler.add(id, costly, 0);
  harness.scheduler.add(3, request_of(3, 2));
  EXPECT_THAT(harness.step(), ElementsAre(2, 3));
  EXPECT_THAT(harness.step(), ElementsAre(1));
  harness.drain();
  EXPECT_EQ(harness.outcomes.size(), 4);
}

TEST(Scheduler, ANanEndsItsRequestAlone) {
  Harness harness(kRoomy);
  for (RequestId id = 0; id < 2; ++id) harness.scheduler.add(id, request_of(2, 5));
  harness.runner.start(harness.scheduler.plan());
  StepOutputs outputs = harness.runner.finish();
  outputs.tokens[0].logprob = NAN;
  const std::vector<Update> updates = harness.scheduler.advance(outputs);
  ASSERT_EQ(updates[0].finish, Finish::error);
  EXPECT_TRUE(updates[0].tokens.empty());
  EXPECT_ERROR(std::rethrow_exception(updates[0].failure), "NaN");
  harness.drain();
  EXPECT_EQ(harness.outcomes[1].tokens.size(), 4);
}

TEST(Scheduler, StepsAreShortOnlyWhileSomeoneIsWaitingForAToken) {
  Limits limits = kRoomy;
  limits.prompt_tokens_beside_replies = 4;
  Harness harness(limits);
  harness.scheduler.add(0, request_of(3, 3));
  harness.scheduler.add(1, request_of(40, 1, 8));
  EXPECT_THAT(harness.step(), ElementsAre(3, 13));
  EXPECT_THAT(harness.step(), ElementsAre(1, 4));
  EXPECT_THAT(harness.step(), ElementsAre(1, 4));
  EXPECT_THAT(harness.step(), ElementsAre(16));
}

TEST(Scheduler, PlansAheadButNotPastAReplyNorBesideALogitProcessor) {
  Limits limits = kRoomy;
  limits.overlaps_steps = true;
  Harness harness(limits);
  harness.run_alone(request_of(3, 30));
  EXPECT_EQ(harness.runner.steps_ahead(), 29);
  EXPECT_EQ(harness.runner.rows_computed(), 3 + 29);

  Request request = request_of(3, 30);
  for (const Token& token : harness.outcomes[0].tokens) request.prompt.push_back(token.id);
  request.sampling.presence_penalty = 1;
  EXPECT_EQ(harness.run_alone(request), 32) << "a token that was fed back on the device can end a page";
  EXPECT_EQ(harness.runner.steps_ahead(), 29);
}

TEST(Scheduler, CancellingFreesThePagesAtOnce) {
  Harness harness(kRoomy);
  for (RequestId id = 0; id < 5; ++id) harness.scheduler.add(id, request_of(2, 60));
  harness.step();
  EXPECT_THAT(harness.scheduler.counters(), ::testing::FieldsAre(4, 1, 4, 0, 64, 1, 0, 8, 0, 4, 0, 0, 0));
  for (RequestId id = 0; id < 5; ++id) harness.scheduler.cancel(id);
  EXPECT_TRUE(harness.scheduler.idle());
  EXPECT_EQ(harness.scheduler.counters().used_pages, 0);
}

TEST(PrefixCache, GivesWholePagesOfPromptsAndReplies) {
  Harness harness(kRoomy);
  Request request = request_of(40, 12);
  EXPECT_EQ(harness.run_alone(request), 0);
  EXPECT_EQ(harness.run_alone(request), 32);
  EXPECT_EQ(harness.run_alone(request_of(32, 1)), 16) << "the last token must be computed";

  for (const Token& token : harness.outcomes[0].tokens) request.prompt.push_back(token.id);
  EXPECT_EQ(harness.run_alone(request), 48);
  request.prompt[20] = 1;
  EXPECT_EQ(harness.run_alone(request), 16);
  request.score_prompt = true;
  EXPECT_EQ(harness.run_alone(request), 0);
}

TEST(PrefixCache, RequestsThatArriveTogetherComputeTheirPromptOnce) {
  Limits limits = kRoomy;
  limits.step_tokens = 64;
  Harness harness(limits);
  for (RequestId id = 0; id < 4; ++id) harness.scheduler.add(id, request_of(33, 5));
  EXPECT_THAT(harness.step(), ElementsAre(33, 1, 1, 1));
  EXPECT_EQ(harness.scheduler.counters().used_pages, 2 + 4);
}

TEST(PrefixCache, LosesTheEndOfTheLeastRecentPromptFirst) {
  Limits limits = kRoomy;
  limits.pages = 7;
  Harness harness(limits);
  for (const int32_t token : {1, 2, 1, 3, 4}) harness.run_alone(request_of(token == 4 ? 17 : 33, 1, token));
  EXPECT_EQ(harness.run_alone(request_of(33, 1, 1)), 32);
  EXPECT_EQ(harness.run_alone(request_of(33, 1, 2)), 16);
}

TEST(SlidingWindow, ALongSequenceHoldsOnlyItsWindowAndCanBeResumed) {
  Harness harness({.vocabulary = 50,
                   .context = 4096,
                   .pages = 14,
                   .sequences = 1,
                   .step_tokens = 32,
                   .step_outputs = 1,
                   .groups = {.full = 0, .windowed = 1, .window = 64}});
  EXPECT_EQ(harness.run_alone(request_of(3000, 5)), 0);
  EXPECT_EQ(harness.run_alone(request_of(3000, 1000)), 2992);
  EXPECT_EQ(harness.run_alone(request_of(3000, 5)), 0);
  EXPECT_EQ(harness.scheduler.counters().preemptions, 0);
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
  EXPECT_ERROR(scheduler.add(0, {.prompt = {1}, .logit_bias = {{50, 1}}}), "logit_bias holds token 50");
  EXPECT_ERROR(scheduler.add(0, {.prompt = {1}, .logit_bias = {{1, NAN}}}), "logit_bias");
  EXPECT_ERROR(scheduler.add(0, {.prompt = {1}, .sampling = {.repetition_penalty = 0}}),
               "repetition_penalty");
  EXPECT_TRUE(scheduler.idle());
}

}  // namespace
}  // namespace tonic
