#include "bench/rl.h"

#include <nlohmann/json.hpp>

#include "bench/timing.h"
#include "core/console.h"
#include "core/random.h"
#include "runtime/model_source.h"
#include "train/objective/policy_update.h"

namespace tonic {
namespace {

std::vector<Request> random_groups(const BenchRlOptions& options, int64_t vocabulary, const Random& random) {
  std::vector<Request> requests(options.batch);
  for (int64_t index = 0; Request & request : requests) {
    const Random words = random.fork(index / options.group_size);
    for (int64_t at = 0; at < options.seq; ++at)
      request.prompt.push_back(static_cast<int32_t>(words.below(at, vocabulary)));
    request.max_tokens = options.max_tokens;
    request.sampling = {.seed = random.bits(index++), .temperature = 1};
  }
  return requests;
}

}  // namespace

void run_bench_rl(const BenchRlOptions& options) {
  require(options.group_size > 1 && options.batch % options.group_size == 0,
          "--batch counts replies, so it must be a multiple of --group-size, which must be at least 2");
  const ModelSource source = ModelSource::open_or_preset(options.model, options.arch);
  const std::unique_ptr<Backend> backend = open_device(options.device);
  TrainingJob job{.model = source.config(),
                  .settings = {.objective = "grpo",
                               .steps = options.steps + 1,
                               .lr = 1e-6,
                               .warmup_steps = 0,
                               .max_tokens = options.max_tokens,
                               .group_size = options.group_size,
                               .epsilon_high = 0.2},
                  .dtype = training_dtype(options.device.dtype, backend->info(), source.spec(), false),
                  .frozen = frozen_encodings(source.config(), options.device.dtype, false),
                  .base = source.shared_checkpoint()};
  job.sharing = sharing_for_replies(job.settings, static_cast<double>(options.seq));
  DataParallel replicas({*backend}, job);
  replicas.fit(options.batch, options.seq + options.max_tokens, 0);
  replicas.start({});

  std::vector<double> sampling_seconds;
  std::vector<double> step_seconds;
  double mismatch = 0;
  for (int64_t step = 1; step <= job.settings.steps; ++step) {
    const Random random = Random(0).fork(step);
    const std::vector<Request> requests = random_groups(options, source.spec().vocabulary, random);
    std::vector<double> rewards(options.batch);
    for (size_t index = 0; index < rewards.size(); ++index) rewards[index] = random.uniform(index);

    std::vector<Rollout> rollouts;
    StepRecord record{.step = step};
    const double sampling = seconds_for([&] { rollouts = replicas.sample(requests); });
    const double training =
        seconds_for([&] { reinforce(replicas, job.settings, rollouts, rewards, step - 1, record); });
    require(std::isfinite(record.grad_norm), "the gradient of step {} is not finite", step);
    mismatch = std::max(mismatch, record.measures["logprob_mismatch"]);
    if (step == 1) continue;  // It has built the engine's graphs.
    sampling_seconds.push_back(sampling);
    step_seconds.push_back(sampling + training);
  }

  const Trainer& trainer = replicas.trainer();
  if (options.json) {
    print_json({{"bench", "rl"},
                {"model", source.name()},
                {"dtype", job.dtype_name()},
                {"batch", options.batch},
                {"group_size", options.group_size},
                {"seq", options.seq},
                {"max_tokens", options.max_tokens},
                {"micro_batch", trainer.plan().micro_batch},
                {"step_s", median(step_seconds)},
                {"sampling_s", median(sampling_seconds)},
                {"logprob_mismatch", mismatch},
                {"peak_gib", rounded(trainer.bytes() / 0x1p30)}});
    return;
  }
  print_line(fmt::format(
      "rl {} in {}, {} replies of {} tokens to {} prompts of {}: {:.3f} s a step, of which {:.3f} sampling; "
      "log-probability mismatch {}; {}",
      source.name(), job.dtype_name(), options.batch, options.max_tokens, options.batch / options.group_size,
      options.seq, median(step_seconds), median(sampling_seconds), mismatch, format_bytes(trainer.bytes())));
}

}  // namespace tonic
