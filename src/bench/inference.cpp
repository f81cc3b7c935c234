#include "bench/inference.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include <nlohmann/json.hpp>

#include "bench/model_work.h"
#include "bench/op_table.h"
#include "bench/timing.h"
#include "core/console.h"
#include "core/error.h"
#include "core/random.h"
#include "core/sizes.h"
#include "engine/model_runner.h"
#include "engine/scheduler.h"

namespace tonic {
namespace {

// Rounds of work repeat for at least this long, so that a fast device reaches its steady clock.
constexpr double kLeastSeconds = 2;

ModelSource open_source(const InferenceBenchOptions& options, std::string_view length_flag) {
  ModelSource source = ModelSource::open_or_preset(options.model, options.arch);
  require(options.length <= source.spec().context, "{} {} is past the context of {}, which is {}",
          length_flag, options.length, source.name(), source.spec().context);
  return source;
}

int64_t cache_tokens(int64_t batch, int64_t context) { return batch * round_up(context, kPageTokens); }

Scheduler with_random_prompts(const Limits& limits, const InferenceBenchOptions& options, int64_t length,
                              int64_t max_tokens) {
  Scheduler scheduler(limits);
  for (int64_t id = 0; id < options.batch; ++id) {
    Request request{.max_tokens = max_tokens, .sampling = options.sampling.over({})};
    request.sampling.seed += id;
    for (int64_t i = 0; i < length; ++i) request.prompt.push_back(Random(id).below(i, limits.vocabulary));
    scheduler.add(id, std::move(request));
  }
  return scheduler;
}

Json describe(const char* bench, const ModelSource& source, const Model& model, int64_t batch) {
  return {{"bench", bench},
          {"model", source.name()},
          {"device", model.backend().info().description},
          {"dtype", model.format().dtype_name()},
          {"batch", batch}};
}

void print_profile(const ModelRunner& runner, int64_t context, bool json) {
  OpTable table;
  table.profile(runner.latest_program(), context);
  fmt::print(json ? stderr : stdout, "The last step, op by op:\n{}", table.timings());
}

}  // namespace

void run_prefill_bench(const InferenceBenchOptions& options) {
  constexpr size_t kLeastRounds = 3;
  const ModelSource source = open_source(options, "--seq");
  const LoadedModel loaded = load_model(source, options.device, options.length);
  ModelRunner runner(*loaded.model, {.max_sequences = options.batch,
                                     .step_tokens = options.step_tokens,
                                     .cache_tokens = cache_tokens(options.batch, options.length)});
  Limits limits = runner.limits();
  ++limits.context;  // For the one token sampled, which is never fed back.

  const auto time_round = [&] {
    Scheduler scheduler = with_random_prompts(limits, options, options.length, 1);
    return seconds_for([&] {
      while (!scheduler.idle()) {
        while (scheduler.can_plan()) runner.start(scheduler.plan());
        scheduler.advance(runner.finish());
      }
    });
  };
  time_round();
  std::vector<double> times;
  for (double spent = 0; times.size() < kLeastRounds || spent < kLeastSeconds;)
    spent += times.emplace_back(time_round());

  const double seconds = median(times);
  const double tokens_s = options.batch * options.length / seconds;
  const double tflops = options.batch * prefill_flops(*loaded.model, options.length) / seconds / 1e12;
  if (options.json) {
    Json result = describe("prefill", source, *loaded.model, options.batch);
    result.update({{"seq", options.length},
                   {"ms", rounded(seconds * 1e3)},
                   {"tokens_s", rounded(tokens_s)},
                   {"tflops", rounded(tflops)}});
    print_json(result);
  } else {
    print_line(fmt::format("prefill {}, {} x {} tokens: {:.2f} ms, {:.1f} tokens/s, {:.3f} TFLOP/s",
                           source.name(), options.batch, options.length, seconds * 1e3, tokens_s, tflops));
  }
  if (options.profile) print_profile(runner, options.length, options.json);
}

// A round prefills to just short of the stated context and decodes to just past it.
void run_decode_bench(const InferenceBenchOptions& options) {
  constexpr int64_t kReplyTokens = 48;
  constexpr int64_t kWarmUpSteps = 4;
  constexpr int64_t kPrefillSteps = 8;  // Few, since the first sequences decode meanwhile and get ahead.
  const ModelSource source = open_source(options, "--context");
  const int64_t prompt =
      std::max<int64_t>(std::min(options.length - kReplyTokens / 2, source.spec().context - kReplyTokens), 1);
  const int64_t context = std::min(prompt + kReplyTokens, source.spec().context);
  const LoadedModel loaded = load_model(source, options.device, context);
  ModelRunner runner(*loaded.model, {.max_sequences = options.batch,
                                     .step_tokens = options.batch * (ceil_div(prompt, kPrefillSteps) + 1),
                                     .cache_tokens = cache_tokens(options.batch, context)});

  std::vector<double> times;
  std::vector<double> cached;
  for (double spent = 0; spent < kLeastSeconds;) {
    Scheduler scheduler = with_random_prompts(runner.limits(), options, prompt, kReplyTokens);
    // For each unfinished step: how many it reads, or zero unless it is a full decode.
    std::queue<int64_t> keys;
    for (int64_t full_steps = 0, running = options.batch; running == options.batch; keys.pop()) {
      std::vector<Update> updates;
      const double seconds = seconds_for([&] {
        while (scheduler.can_plan()) {
          const Step& step = scheduler.plan();
          const bool is_full = step.rows == options.batch && std::ssize(step.pieces) == options.batch;
          if (!is_full && !keys.empty() && keys.back() > 0)
            break;  // Leaves a full step as the one to profile.
          keys.push(0);
          if (is_full) {
            for (const Piece& piece : step.pieces) keys.back() += piece.first_position + 1;
          }
          runner.start(step);
        }
        updates = scheduler.advance(runner.finish());
      });
      spent += seconds;
      running -= std::ranges::count(updates, Finish::length, &Update::finish);
      if (keys.front() == 0 || ++full_steps <= kWarmUpSteps) continue;
      times.push_back(seconds);
      cached.push_back(keys.front());
    }
    require(!times.empty(), "the context of {} is too short to time decoding", source.name());
  }

  const double seconds = median(times);
  const double tokens_s = options.batch / seconds;
  const double gb_s =
      decode_bytes(*loaded.model, options.batch, median(cached) / options.batch) / seconds / 1e9;
  const auto measured_context = std::llround(median(cached) / options.batch);
  if (options.json) {
    Json result = describe("decode", source, *loaded.model, options.batch);
    result.update({{"context", options.length},
                   {"measured_context", measured_context},
                   {"ms", rounded(seconds * 1e3)},
                   {"tokens_s", rounded(tokens_s)},
                   {"gb_s", rounded(gb_s)}});
    print_json(result);
  } else {
    print_line(fmt::format("decode {}, batch {}, context {}: {:.3f} ms a step, {:.1f} tokens/s, {:.1f} GB/s",
                           source.name(), options.batch, measured_context, seconds * 1e3, tokens_s, gb_s));
  }
  if (options.profile) print_profile(runner, measured_context, options.json);
}

}  // namespace tonic
