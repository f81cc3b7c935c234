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
    if (options.adapters > 0) request.adapter = static_cast<int32_t>(id % options.adapters + 1);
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
  if (runner.limits().drafts.by_model == 0) return;
  OpTable drafter;
  drafter.profile(runner.latest_drafter_program(), context);
  fmt::print(json ? stderr : stdout, "The drafter's:\n{}", drafter.timings());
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

namespace {

constexpr int64_t kReplyTokens = 48;

// They all have the same random values, which costs a step no less.
std::unique_ptr<AdapterBank> random_adapters(const Model& model, const InferenceBenchOptions& options) {
  if (options.adapters == 0) return nullptr;
  const LoraSpec lora{.rank = options.lora_rank, .alpha = 1};
  auto bank = std::make_unique<AdapterBank>(model, options.adapters, std::span(&lora, 1));
  require_memory(model.backend(), bank->bytes(), fmt::format("room for {} adapters", options.adapters));
  bank->allocate();
  const std::vector<TrainedTensor> factors = trained_tensors(model.parameters(), lora);
  const AdapterBank::Contents contents =
      bank->contents_of(lora, [&](int index, int64_t, int64_t rows, float* values) {
        for (int64_t i = 0; i < rows * factors[index].cols; ++i) values[i] = 0.02F * Random(index).bell(i);
      });
  for (int slot = 1; slot <= options.adapters; ++slot) bank->upload(slot, contents);
  return bank;
}

// A full step has every sequence, with all of its drafts. Its time includes that of any drafter's step.
struct FullSteps {
  std::vector<double> seconds;
  std::vector<double> contexts;  // The mean for a sequence.
  double tokens = 0;
};

// Runs the requests until the first ends, or is about to have fewer drafts, and returns how long that took.
double time_replies(ModelRunner& runner, Scheduler scheduler, int64_t batch, int64_t drafts,
                    FullSteps& full) {
  constexpr int64_t kWarmUpSteps = 4;
  constexpr int64_t kFullRounds = 24;
  struct Started {
    bool is_drafter;
    double context;  // Zero unless it is full.
  };
  std::queue<Started> started;
  const auto start_steps = [&] {
    while (scheduler.can_plan()) {
      const Step& step = scheduler.plan();
      const bool is_full =
          step.drafts == 0 && step.kind != StepKind::prefill && step.rows == batch * (1 + drafts);
      if (!is_full && !started.empty() && started.back().context > 0)
        return;  // Leaves a full one to profile.
      started.push({step.drafts > 0, 0});
      for (const Piece& piece : step.pieces)
        started.back().context += is_full ? static_cast<double>(piece.first_position + 1) / batch : 0;
      runner.start(step);
    }
  };

  double spent = 0;
  double in_round = 0;
  for (int64_t full_steps = 0, running = batch; running == batch && (drafts == 0 || full_steps < kFullRounds);
       started.pop()) {
    std::vector<Update> updates;
    in_round += seconds_for([&] {
      start_steps();
      updates = scheduler.advance(runner.finish());
    });
    if (started.front().is_drafter) continue;
    running -= std::ranges::count(updates, Finish::length, &Update::finish);
    if (started.front().context > 0 && ++full_steps > kWarmUpSteps) {
      full.seconds.push_back(in_round);
      full.contexts.push_back(started.front().context);
      full.tokens += static_cast<double>(updates.size());
    }
    spent += std::exchange(in_round, 0);
  }
  return spent;
}

}  // namespace

// Each request is prefilled to just short of the stated context, and decoded to just past it.
void run_decode_bench(const InferenceBenchOptions& options) {
  constexpr int64_t kPrefillSteps = 8;  // Few, since the first sequences decode meanwhile and get ahead.
  const ModelSource source = open_source(options, "--context");
  DrafterSource drafter(source, options.draft, options.device.dtype);
  const bool drafts_any = options.draft.drafter != "none";
  const int64_t room = kReplyTokens + (drafts_any ? kMostQueries : 0);
  const int64_t prompt =
      std::max<int64_t>(std::min(options.length - kReplyTokens / 2, source.spec().context - room), 1);
  const int64_t context = std::min(prompt + room, source.spec().context);
  const LoadedModel loaded = load_model(source, options.device, context);
  const std::unique_ptr<AdapterBank> adapters = random_adapters(*loaded.model, options);
  const std::unique_ptr<Model> drafter_model = drafter.load(loaded);
  require(!drafts_any || drafter_model,
          "lookup has nothing to find in random tokens: use --draft block or a model");
  ModelRunner runner(*loaded.model,
                     {.max_sequences = options.batch,
                      .step_tokens = options.batch * std::max<int64_t>(ceil_div(prompt, kPrefillSteps) + 1,
                                                                       drafts_any ? kMostQueries : 0),
                      .cache_tokens = cache_tokens(options.batch, context),
                      .fixed_drafts = options.draft.tokens},
                     drafter_model.get(), adapters.get());
  Limits limits = runner.limits();
  const int64_t drafts = limits.drafts.fixed =
      std::min(limits.drafts.fixed > 0 ? limits.drafts.fixed : kMostDrafts, limits.drafts.by_model);
  require(!drafts_any || (options.batch <= limits.drafts.sequences &&
                          options.batch * (1 + drafts) <= limits.step_outputs),
          "a step cannot verify {} drafts for each of {} sequences", drafts, options.batch);

  FullSteps full;
  for (double spent = 0; spent < kLeastSeconds;) {
    spent += time_replies(runner, with_random_prompts(limits, options, prompt, kReplyTokens), options.batch,
                          drafts, full);
    require(!full.seconds.empty(), "the context of {} is too short to time decoding", source.name());
  }

  const double seconds = median(full.seconds);
  const double tokens_s = full.tokens / static_cast<double>(full.seconds.size()) / seconds;
  const double gb_s = decode_bytes(*loaded.model, options.batch, median(full.contexts)) / seconds / 1e9;
  const auto measured_context = std::llround(median(full.contexts));
  if (options.json) {
    Json result = describe("decode", source, *loaded.model, options.batch);
    result.update({{"context", options.length},
                   {"measured_context", measured_context},
                   {"ms", rounded(seconds * 1e3)},
                   {"tokens_s", rounded(tokens_s)}});
    result.update(drafts_any ? Json{{"draft_tokens", drafts}} : Json{{"gb_s", rounded(gb_s)}});
    print_json(result);
  } else {
    print_line(fmt::format("decode {}, batch {}, context {}: {:.3f} ms {}", source.name(), options.batch,
                           measured_context, seconds * 1e3,
                           drafts_any ? fmt::format("a round of {} drafts", drafts)
                                      : fmt::format("a step, {:.1f} tokens/s, {:.1f} GB/s", tokens_s, gb_s)));
  }
  if (options.profile) print_profile(runner, measured_context, options.json);
}

}  // namespace tonic
