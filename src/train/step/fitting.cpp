#include "train/step/fitting.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>

#include <fmt/format.h>
#include <unistd.h>

#include "core/error.h"
#include "core/host.h"

namespace tonic {
namespace {

constexpr int64_t kShortestSequence = 64;

// Past this, a larger micro-batch costs memory and gains no speed. Sequences with weights are not packed into
// full rows beforehand, so a step's last pass is partly padding, and smaller passes waste less. But a prompt
// is shared only within a pass.
int64_t largest_useful_micro_batch(const Backend& backend, const Method& method, int64_t seq_len) {
  const double rows = (backend.info().is_host ? 4096.0 : 131072.0) / (method.weighs_targets ? 8 : 1);
  return round_up(ceil_div(std::llround(rows / (1 - method.sharing.repeats)), seq_len), method.sharing.group);
}

// The smallest micro-batch that takes no more passes than `limit` does.
int64_t balanced(int64_t batch_size, int64_t limit) {
  return ceil_div(batch_size, ceil_div(batch_size, limit));
}

int64_t within_max_memory(int64_t bytes, const Settings& settings) {
  return settings.max_memory > 0 ? std::min(bytes, static_cast<int64_t>(settings.max_memory * 0x1p30))
                                 : bytes;
}

// The rest of the free memory is left for the data, the samples and whatever else is running.
int64_t budget_of(const Backend& backend, const ModelSpec& spec, const Method& method,
                  const Settings& settings, int64_t data_bytes) {
  const int64_t free = backend.free_bytes() / method.sharers;
  if (!backend.info().is_host) return within_max_memory(free / 100 * 95, settings);

  // A run that starts has to be able to resume, for which it maps the file of its moments.
  const ParameterTable table(spec);
  const int64_t moments =
      checked_product({2, method.lora ? method.lora->count(table) : table.count(), size_of(method.state)});
  const int64_t mappable = std::max<int64_t>(available_address_bytes() - moments, 0);
  const int64_t spare = std::min(free, mappable) / 100 * 85;
  return std::max<int64_t>(within_max_memory(spare + data_bytes, settings) - data_bytes, 0);
}

// ZeRO's stages that may be taken, of which the first moves least and the last holds least.
std::vector<int> stages_of(const Method& method, const Settings& settings) {
  if (method.ranks == nullptr) return {0};
  if (settings.zero != "auto") return {std::stoi(settings.zero)};
  return method.frozen.empty() ? std::vector{1, 2, 3} : std::vector{1, 2};
}

// What no plan can save: the weights and, for those that are trained, masters, gradients and moments.
int64_t state_bytes(Backend& backend, const ModelSpec& spec, const Method& method, const Settings& settings) {
  Model model(backend, spec, method.format(1, stages_of(method, settings).back()));
  Pool pool(backend);
  const Optimizer optimizer(pool, model, method.muon_momentum, method.state);
  return checked_sum({model.bytes(), pool.bytes()});
}

class Fitter {
 public:
  Fitter(Backend& backend, const ModelSpec& spec, int64_t budget)
      : backend_(backend), spec_(spec), budget_(budget) {}

  bool fits(const Trainer& trainer) const { return trainer.bytes() <= budget_; }

  // The fastest trainer that fits, or else the smallest that the settings allow.
  std::unique_ptr<Trainer> best(const Method& method, const Settings& settings, int64_t hint = 0) const {
    const bool is_fixed = settings.micro_batch != Settings::kAutomatic;
    int64_t largest =
        balanced(settings.batch_size, largest_useful_micro_batch(backend_, method, settings.seq_len));
    if (is_fixed || hint > 0) largest = std::min(is_fixed ? settings.micro_batch : hint, settings.batch_size);

    const int64_t cache_bytes = method.samples ? budget_ / 4 : 0;
    std::unique_ptr<Trainer> trainer;
    for (const Recompute recompute : {Recompute::none, Recompute::full}) {
      if (settings.recompute == (recompute == Recompute::none ? "full" : "none")) continue;
      for (const int zero : stages_of(method, settings)) {
        trainer = largest_within(
            method, {settings.batch_size, settings.seq_len, largest, recompute, zero, cache_bytes},
            is_fixed ? largest : 1);
        if (fits(*trainer)) return trainer;
      }
    }
    return trainer;
  }

  std::optional<StepPlan> longest_plan(const Method& method, Settings settings) const {
    if (state_bytes(backend_, spec_, method, settings) > budget_) return std::nullopt;
    while (true) {
      if (const auto trainer = best(method, settings); fits(*trainer)) return trainer->plan();
      if (settings.seq_len <= kShortestSequence) return std::nullopt;
      settings.seq_len = static_cast<int64_t>(std::bit_floor<uint64_t>(settings.seq_len - 1));
    }
  }

  // The mildest change of flags with which the job would fit. Each has been planned, not guessed.
  std::string advice(Method method, Settings settings) const {
    constexpr int64_t kUsualRank = 8;
    const Settings asked = settings;
    settings.micro_batch = Settings::kAutomatic;
    settings.recompute = "auto";
    settings.zero = "auto";
    if (const auto plan = longest_plan(method, settings)) {
      return "it would fit with " + flags_for(*plan, asked);
    }
    Method narrow = method;
    narrow.state = method.activations();
    if (const auto plan = narrow.state != method.state ? longest_plan(narrow, settings) : std::nullopt) {
      return "it would fit with " + flags_for(*plan, asked, {"--optimizer-state bf16"});
    }
    const int64_t state = state_bytes(backend_, spec_, method, settings);
    const bool may_lower_rank = !method.lora || method.lora->rank > kUsualRank;
    method.dtype = method.activations();
    method.lora = LoraSpec{kUsualRank, 1};
    method.muon_momentum.reset();
    method.state = DType::f32;
    const auto plan = may_lower_rank ? longest_plan(method, settings) : std::nullopt;

    const auto parameters = static_cast<double>(ParameterTable(spec_).count());
    std::string text = fmt::format("a model of up to about {} parameters would fit",
                                   format_count(0.8 * parameters * std::min(1.0, 1.0 * budget_ / state)));
    if (!plan) return text;
    return fmt::format("{}, and so would fine-tuning this one with {}", text,
                       flags_for(*plan, asked, {fmt::format("--lora {}", kUsualRank)}));
  }

 private:
  // Lowers the plan's micro-batch until it fits, or is down to `least`.
  std::unique_ptr<Trainer> largest_within(const Method& method, StepPlan plan, int64_t least) const {
    while (true) {
      auto trainer = std::make_unique<Trainer>(backend_, spec_, method, plan);
      if (fits(*trainer) || plan.micro_batch == least) return trainer;

      // Activations shrink in proportion at best, so no micro-batch in between can fit.
      const int64_t fewer =
          ceil_div(trainer->bytes() - budget_, ceil_div(trainer->activation_bytes(), plan.micro_batch));
      plan.micro_batch = balanced(plan.batch_size, std::max<int64_t>(plan.micro_batch - fewer, 1));
    }
  }

  // `flags`, and then those in which the plan differs from what was asked.
  static std::string flags_for(const StepPlan& plan, const Settings& asked,
                               std::vector<std::string> flags = {}) {
    if (plan.seq_len != asked.seq_len) flags.push_back(fmt::format("--seq-len {}", plan.seq_len));
    if (asked.micro_batch > plan.micro_batch)
      flags.push_back(fmt::format("--micro-batch {}", plan.micro_batch));
    if (asked.recompute == "none" && plan.recompute == Recompute::full)
      flags.emplace_back("--recompute full");
    if (asked.zero != "auto" && plan.zero > std::stoi(asked.zero))
      flags.push_back(fmt::format("--zero {}", plan.zero));
    return fmt::to_string(fmt::join(flags, " "));
  }

  Backend& backend_;
  const ModelSpec& spec_;
  int64_t budget_;
};

}  // namespace

void require_step_size(int64_t sequences, int64_t seq_len) {
  constexpr int64_t kMaxTokens = int64_t{1} << 27;
  require(sequences * seq_len <= kMaxTokens, "{} sequences of {} are over the limit of {} tokens a step",
          sequences, seq_len, kMaxTokens);
}

std::unique_ptr<Trainer> fit_trainer(Backend& backend, const ModelSpec& spec, const Method& method,
                                     const Settings& settings, int64_t micro_batch_hint, int64_t data_bytes) {
  require(settings.seq_len <= spec.context, "a sequence length of {} is past the model's context of {}",
          settings.seq_len, spec.context);
  if (method.teacher) {
    require(settings.seq_len <= method.teacher->spec.context,
            "a sequence length of {} is past the teacher's context of {}", settings.seq_len,
            method.teacher->spec.context);
  }
  require_step_size(settings.batch_size, settings.seq_len);

  const int64_t budget = budget_of(backend, spec, method, settings, data_bytes);
  const Fitter fitter(backend, spec, budget);
  const int64_t state = state_bytes(backend, spec, method, settings);
  std::string need =
      fmt::format("training {} parameters needs {} of memory for the weights and the optimizer alone",
                  format_count(ParameterTable(spec).count()), format_bytes(state));
  if (state <= budget) {
    std::unique_ptr<Trainer> trainer = fitter.best(method, settings, micro_batch_hint);
    if (fitter.fits(*trainer)) return trainer;
    need = fmt::format("training on {} x {} tokens at a time needs {} of memory", trainer->plan().micro_batch,
                       settings.seq_len, format_bytes(trainer->bytes()));
  }
  if (backend.info().is_host && settings.max_memory > 0 && data_bytes > budget / 100)
    need += fmt::format(" beside {} for the data", format_bytes(data_bytes));
  if (method.ranks != nullptr) need += fmt::format(" on each of {} ranks", method.ranks->size());
  fail("{}, but the {} device has {} to spare: {}", need, backend.info().kind, format_bytes(budget),
       fitter.advice(method, settings));
}

int64_t longest_fitting_sequence(Backend& backend, const ModelSpec& spec, const Method& method,
                                 const Settings& settings, int64_t data_bytes) {
  const Fitter fitter(backend, spec, budget_of(backend, spec, method, settings, data_bytes));
  const std::optional<StepPlan> plan = fitter.longest_plan(method, settings);
  return plan ? plan->seq_len : std::min(settings.seq_len, kShortestSequence);
}

int64_t tokenizer_memory(const Settings& settings) {
  return within_max_memory(static_cast<int64_t>(std::bit_floor<uint64_t>(available_host_bytes())), settings);
}

int64_t expected_peak_bytes(const Trainer& trainer) {
  int64_t pages = 0;
  int64_t resident_pages = 0;
  const DeviceInfo& device = trainer.model().backend().info();
  if (device.is_host) std::ifstream("/proc/self/statm") >> pages >> resident_pages;
  return trainer.bytes() + device.runtime_bytes + resident_pages * sysconf(_SC_PAGESIZE);
}

}  // namespace tonic
