#include "bench/train.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "bench/kernels.h"
#include "bench/model_work.h"
#include "bench/op_table.h"
#include "bench/timing.h"
#include "checkpoint/peft/trained_adapter.h"
#include "core/console.h"
#include "core/error.h"
#include "core/random.h"
#include "runtime/model_source.h"
#include "train/step/fitting.h"

namespace tonic {
namespace {

Settings bench_settings(const BenchTrainOptions& options, const ModelSpec& spec, bool on_host) {
  struct Size {
    int64_t batch;
    int64_t seq;
  };
  const int64_t parameters = ParameterTable(spec).count();
  const Size host = parameters < 10'000'000 ? Size{16, 128} : Size{2, 512};
  const Size gpu = parameters < 500'000'000 ? Size{64, 1024} : Size{8, 2048};
  const Size usual = on_host ? host : gpu;
  return {.steps = options.steps > 0 ? options.steps
                   : on_host         ? 7
                                     : 20,
          .batch_size = options.batch > 0 ? options.batch : usual.batch,
          .seq_len = options.seq > 0 ? options.seq : std::min(usual.seq, spec.context),
          .lr = 3e-4,
          .warmup_steps = 0,
          .final_lr_ratio = 1,
          .optimizer = options.optimizer,
          .optimizer_state = options.optimizer_state,
          .micro_batch = options.micro_batch > 0 ? options.micro_batch : Settings::kAutomatic,
          .recompute = options.recompute};
}

double median_step_seconds(Trainer& trainer, const Settings& settings, int64_t warm_up_steps) {
  std::vector<int32_t> tokens(settings.step_tokens() + 1);
  const Random random(0);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = random.below(i, trainer.model().spec().vocabulary);
  const Excerpt text{std::span(tokens).first(tokens.size() - 1), std::span(tokens).subspan(1)};
  std::vector<Row> rows(settings.batch_size);
  for (int64_t first = 0; Row & row : rows) {
    row = {text.slice(first, settings.seq_len)};
    first += settings.seq_len;
  }

  int64_t step = 0;
  const auto take_step = [&] {
    ++step;
    trainer.launch(adam_controls(settings, step, step));
    trainer.stage(rows);
    require(std::isfinite(trainer.collect().gradient_norm), "the gradient of step {} is not finite", step);
  };
  const auto time_step = [&] { return seconds_for(take_step); };

  // Long steps warm a device up in fewer.
  constexpr double kWarmUpSeconds = 1.5;
  trainer.stage(rows);
  for (double spent = 0; step < warm_up_steps && spent < kWarmUpSeconds;) spent += time_step();
  std::vector<double> seconds(settings.steps);
  std::ranges::generate(seconds, time_step);
  return median(std::move(seconds));
}

}  // namespace

void run_bench_train(const BenchTrainOptions& options) {
  const ModelSource source = ModelSource::open_or_preset(options.model, options.arch);
  const std::unique_ptr<Backend> backend = open_device(options.device);
  const bool with_lora = options.lora > 0;
  const DType dtype = training_dtype(options.device.dtype, backend->info(), source.spec(),
                                     source.checkpoint() == nullptr && !with_lora);
  const bool on_host = backend->info().is_host;
  const Settings settings = bench_settings(options, source.spec(), on_host);
  const std::optional<Ceilings> ceilings =
      options.profile ? std::optional(measure_ceilings(*backend, dtype)) : std::nullopt;
  Method method = method_for(dtype, settings);
  if (with_lora) method.lora = new_lora(source.config(), options.lora, 2.0 * options.lora, {});
  method.frozen = frozen_encodings(source.config(), options.device.dtype, with_lora);
  const std::unique_ptr<Trainer> trainer = fit_trainer(*backend, source.spec(), method, settings);
  trainer->allocate();
  if (with_lora) source.load_into(trainer->model());
  trainer->optimizer().load_weights(source.checkpoint() != nullptr && !with_lora
                                        ? source.checkpoint()->rows()
                                        : initial_weights(trainer->model(), 0));

  const double seconds = median_step_seconds(*trainer, settings, on_host ? 2 : 5);
  const double tokens_s = settings.step_tokens() / seconds;

  // The backward pass counts as two forward passes, or one with frozen weights, and recomputation as none.
  const Model& model = trainer->model();
  const double tflops =
      (with_lora ? 2 : 3) * (layer_flops(model, settings.seq_len) + head_flops(model)) * tokens_s / 1e12;
  const std::string dtype_name =
      method.frozen.empty() ? std::string(name_of(dtype)) : model.format().dtype_name();
  const StepPlan& plan = trainer->plan();
  if (options.json) {
    print_json({{"bench", "train"},
                {"model", source.name()},
                {"arch", source.config().family->name()},
                {"dtype", dtype_name},
                {"lora", options.lora},
                {"optimizer", settings.optimizer},
                {"optimizer_state", settings.optimizer_state},
                {"batch", plan.batch_size},
                {"seq", plan.seq_len},
                {"micro_batch", plan.micro_batch},
                {"recompute", plan.recompute == Recompute::full},
                {"ms", rounded(seconds * 1e3)},
                {"tokens_s", rounded(tokens_s)},
                {"tflops", rounded(tflops)},
                {"peak_gib", rounded(trainer->bytes() / 0x1p30)}});
  } else {
    print_line(fmt::format(
        "train {} ({}) in {}, {} x {} tokens: {:.1f} ms a step, {:.0f} tokens/s, {:.3f} TFLOP/s, {}",
        source.name(), source.config().family->name(), dtype_name, plan.batch_size, plan.seq_len,
        seconds * 1e3, tokens_s, tflops, format_bytes(trainer->bytes())));
  }
  if (!ceilings) return;
  OpTable table;
  table.profile(trainer->gradient_pass(), plan.seq_len, plan.passes());
  table.profile(trainer->update_pass(), plan.seq_len);
  fmt::print(options.json ? stderr : stdout, "Ceilings: {:.0f} GB/s and {:.3f} TFLOP/s\n{}",
             ceilings->bytes / 1e9, ceilings->flops / 1e12, table.timings(ceilings));
}

}  // namespace tonic
