#include "train/run/settings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <type_traits>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "core/sizes.h"
#include "spec/model_spec.h"
#include "text/utf8.h"
#include "train/run/schedule.h"

namespace tonic {
namespace {

using enum Setting::Scope;
using Choice = Setting::Choice;
using Integer = Setting::Number<int64_t>;
using Real = Setting::Number<double>;

constexpr int64_t kMaxSteps = 1'000'000'000;
constexpr int64_t kMaxBatch = 65536;
constexpr int64_t kMaxSeed = std::numeric_limits<int64_t>::max();

constexpr Setting kSettings[] = {
    {"objective", defines_run, Choice{&Settings::objective, "sft|dpo|grpo|distill|draft"},
     "What to learn: each next token, or with --model preferences, rewards, a --teacher's distribution "
     "or a drafter for it [sft]"},
    {"steps", defines_run, Integer{&Settings::steps, 1, kMaxSteps},
     "Optimizer steps; a larger number extends a run [four passes over the data, within the preset's "
     "budget]"},
    {"epochs", may_change, Real{&Settings::epochs, 1e-6, 1e6}, "Passes over the data, in place of --steps"},
    {"batch_size", defines_run, Integer{&Settings::batch_size, 1, kMaxBatch},
     "Sequences, pairs or replies in a step [the preset's; with --model 8, or fewer for little data; 64 "
     "replies]"},
    {"seq_len", defines_run, Integer{&Settings::seq_len, 1, ModelSpec::kMaxExtent},
     "Tokens in a sequence [the preset's; with --model, enough for the longest chat]"},
    {"lr", defines_run, Real{&Settings::lr, 0, 100}, "Peak learning rate [the preset's]"},
    {"schedule", defines_run, Choice{&Settings::schedule, "cosine|linear|constant|wsd"},
     "The learning rate after the warm-up. wsd is constant at first, and linear at the end [cosine]"},
    {"warmup_steps", defines_run, Integer{&Settings::warmup_steps, 0, kMaxSteps},
     "Steps of linear warm-up [a tenth of all, at most 2000]"},
    {"decay_share", defines_run, Real{&Settings::decay_share, 0, 1},
     "Share of the steps over which wsd decays [0.2]"},
    {"final_lr_ratio", defines_run, Real{&Settings::final_lr_ratio, 0, 1},
     "Share of the peak rate at which the decay ends [0.1]"},
    {"weight_decay", defines_run, Real{&Settings::weight_decay, 0, 100},
     "Weight decay, on all but norms and the embedding [0.1, or 0 with --lora]"},
    {"beta1", defines_run, Real{&Settings::beta1, 0, 0.999999}, "Decay of Adam's first moment [0.9]"},
    {"beta2", defines_run, Real{&Settings::beta2, 0, 0.999999}, "Decay of Adam's second moment [0.95]"},
    {"adam_eps", defines_run, Real{&Settings::adam_eps, 1e-30, 1}, "Adam's epsilon [1e-8]"},
    {"clip", defines_run, Real{&Settings::clip, 0, 1e30}, "Largest gradient norm; 0 turns clipping off [1]"},
    {"seed", defines_run, Integer{&Settings::seed, 0, kMaxSeed},
     "Seed of the initial weights and the order of the data [0]"},
    {"optimizer", defines_run, Choice{&Settings::optimizer, "adamw|muon"},
     "Muon updates the layers' matrices, and leaves the rest to AdamW [muon, or adamw with --model]"},
    {"muon_momentum", defines_run, Real{&Settings::muon_momentum, 0, 0.999999}, "Muon's momentum [0.95]"},
    {"optimizer_state", defines_run, Choice{&Settings::optimizer_state, "f32|bf16"},
     "bf16 keeps no f32 masters, gradients or moments, and rounds each update stochastically [f32]"},
    {"z_loss", defines_run, Real{&Settings::z_loss, 0, 1},
     "Weight of the squared log-sum-exp of the logits, such as 1e-4 [0]"},
    {"lora", defines_run, Integer{&Settings::lora, 1, 1024},
     "With --model, train adapters of this rank and leave the weights alone"},
    {"lora_alpha", defines_run, Real{&Settings::lora_alpha, 1e-3, 1e6},
     "Adapters are scaled by this over the rank [twice the rank]"},
    {"lora_target_modules", defines_run, Choice{&Settings::lora_target_modules, ""},
     "The projections to adapt, by peft's names with commas between, such as q_proj,v_proj [all-linear]"},
    {"held_out", defines_run, Real{&Settings::held_out, 0, 0.5},
     "Largest share of the data to set aside for the held-out loss [0.02, or 0.05 with --model]"},
    {"micro_batch", may_change, Integer{&Settings::micro_batch, 1, kMaxBatch},
     "Sequences in one forward and backward pass [as many as fit]"},
    {"recompute", may_change, Choice{&Settings::recompute, "auto|none|full"},
     "Recompute each layer in the backward pass, to save memory [auto: only if needed]"},
    {"zero", may_change, Choice{&Settings::zero, "auto|0|1|2|3"},
     "What several devices divide: 1 the optimizer's state, 2 also gradients, 3 also weights [auto: the "
     "first that fits]"},
    {"max_memory", may_change, Real{&Settings::max_memory, 1e-3, 1e6},
     "GiB of the device's memory to use at most [nearly all that is free]"},
    {"eval_every", may_change, Integer{&Settings::eval_every, 1, kMaxSteps},
     "Steps between held-out losses and samples [an eighth of all, from 10 to 1000]"},
    {"sample_tokens", may_change, Integer{&Settings::sample_tokens, 0, 1024},
     "Tokens in a sample; 0 turns samples off [48]"},
    {"sample_prompt", may_change, Choice{&Settings::sample_prompt, ""},
     "Text for the samples to continue, or to answer in a chat [openings from the data]"},
    {"save_every", may_change, Integer{&Settings::save_every, 1, kMaxSteps},
     "Steps between checkpoints [every ten minutes]"},
    {"keep", may_change, Integer{&Settings::keep, 1, kMaxSteps},
     "Newest checkpoints to keep, beside the best [2]"},
    {"beta", defines_run, Real{&Settings::beta, 0, 1e6},
     "The weight of the KL divergence from the starting model [0.1 in dpo, 0 in grpo]. In distill, 0 is the "
     "forward KL, 1 the reverse, and the rest Jensen-Shannon [1]",
     "dpo|grpo|distill"},
    {"distill_on", defines_run, Choice{&Settings::distill_on, "auto|replies|data"},
     "The student's own replies to prompts, or the data's text [auto: replies, if records have prompts]",
     "distill"},
    {"max_tokens", defines_run, Integer{&Settings::max_tokens, 1, ModelSpec::kMaxExtent},
     "Tokens in a reply at most [512]", "grpo|distill|draft"},
    {"temperature", defines_run, Real{&Settings::temperature, 0.01, 100},
     "Divides the logits, in sampling and in the loss [1]", "grpo|distill|draft"},
    {"top_p", defines_run, Real{&Settings::top_p, 0, 1},
     "Sample from the likeliest tokens with this much probability [1]", "grpo|distill|draft"},
    {"top_k", defines_run, Integer{&Settings::top_k, 0, ModelSpec::kMaxExtent},
     "Sample from this many tokens [0: all]", "grpo|distill|draft"},
    {"group_size", defines_run, Integer{&Settings::group_size, 2, kMaxBatch}, "Replies to each prompt [8]",
     "grpo"},
    {"reward_weights", defines_run, Choice{&Settings::reward_weights, ""},
     "A weight for each --reward and then each --reward-command, with commas between [1 each]",
     "grpo|distill"},
    {"reward_timeout", may_change, Real{&Settings::reward_timeout, 1e-3, 1e6},
     "Seconds to wait for a reward command's next answer [60]", "grpo|distill"},
    {"scale_rewards", defines_run, Choice{&Settings::scale_rewards, "group|batch|none"},
     "Whose standard deviation divides the advantages [group]", "grpo"},
    {"loss_type", defines_run, Choice{&Settings::loss_type, "dapo|grpo|dr_grpo|cispo"},
     "The variant of the policy loss [dapo]", "grpo"},
    {"importance_sampling_level", defines_run, Choice{&Settings::importance_sampling_level, "token|sequence"},
     "Whether each token has its own probability ratio, or shares its reply's as in GSPO [token]", "grpo"},
    {"mask_truncated_completions", defines_run, Choice{&Settings::mask_truncated_completions, "false|true"},
     "Leave replies that reach --max-tokens out of the loss [false]", "grpo"},
    {"num_iterations", defines_run, Integer{&Settings::num_iterations, 1, 1024},
     "Updates on each step's replies [1, or 4 in draft]", "grpo|draft"},
    {"epsilon", defines_run, Real{&Settings::epsilon, 0, 1}, "How far below 1 a ratio is clipped [0.2]",
     "grpo"},
    {"epsilon_high", defines_run, Real{&Settings::epsilon_high, 0, 1e6},
     "How far above 1 a ratio is clipped [--epsilon], or in cispo the largest ratio [5]", "grpo"},
    {"draft_layers", defines_run, Integer{&Settings::draft_layers, 1, ModelSpec::kMaxLayers},
     "The drafter's layers [a sixth of the model's, from 1 to 5]", "draft"},
    {"draft_tokens", defines_run, Integer{&Settings::draft_tokens, 1, kMostQueries - 1},
     "Tokens that the drafter guesses at once [7]", "draft"},
};

bool is_listed(std::string_view text, std::string_view choices) {
  return fmt::format("|{}|", choices).find(fmt::format("|{}|", text)) != std::string::npos;
}

template <class T>
T parse(const Setting::Number<T>& number, std::string_view text, std::string_view origin) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  require(error == std::errc() && end == text.end() && value >= number.min && value <= number.max,
          "{} must be a {}number from {} to {}, but is \"{}\"", origin, std::is_integral_v<T> ? "whole " : "",
          number.min, number.max, text);
  return value;
}

std::string parse(const Choice& choice, std::string_view text, std::string_view origin) {
  require(find_invalid_utf8(text) == std::string_view::npos, "{} is not UTF-8", origin);
  if (choice.choices.empty()) return std::string(text);
  require(is_listed(text, choice.choices) && text.find('|') == std::string_view::npos,
          "{}: \"{}\" is not supported, only {}", origin, text, choice.choices);
  return std::string(text);
}

}  // namespace

std::string Setting::flag() const {
  std::string flag = fmt::format("--{}", name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

bool Setting::applies_to(const Settings& settings) const {
  return objectives.empty() || is_listed(settings.objective, objectives);
}

void Setting::assign(Settings& settings, std::string_view text, std::string_view origin) const {
  require(applies_to(settings), "{} is for --objective {}", origin, objectives);
  std::visit([&](const auto& typed) { settings.*typed.field = parse(typed, text, origin); }, value);
}

std::span<const Setting> all_settings() { return kSettings; }

Json defining_settings(const Settings& settings) {
  Json values = Json::object();
  for (const Setting& setting : kSettings) {
    if (setting.scope != defines_run || !setting.applies_to(settings)) continue;
    Json& value = values[std::string(setting.name)];
    std::visit([&](const auto& typed) { value = settings.*typed.field; }, setting.value);
    if (value == "") value = nullptr;
  }
  return values;
}

void settle_schedule(Settings& settings, int64_t rows_per_epoch, double rows_in_epochs) {
  // Text that is seen up to four times teaches about as much as new text would.
  constexpr int64_t kEpochs = 4;
  const auto settle = [](int64_t& count, int64_t value) {
    if (count == Settings::kAutomatic) count = value;
  };
  // A small file is learned in many small steps, not in a few large ones.
  settle(settings.batch_size, std::clamp<int64_t>(rows_per_epoch / 25, 1, settings.largest_batch));
  if (settings.epochs > 0) {
    const double steps = std::ceil(rows_in_epochs / settings.batch_size);
    require(steps <= kMaxSteps, "{} epochs are over the limit of {} steps", settings.epochs, kMaxSteps);
    settings.steps = static_cast<int64_t>(steps);
  }
  settle(settings.steps, std::clamp(ceil_div(kEpochs * rows_per_epoch, settings.batch_size),
                                    settings.fewest_steps, settings.step_budget));
  settle(settings.warmup_steps, std::min<int64_t>(ceil_div(settings.steps, 10), 2000));
  settle(settings.eval_every, std::clamp<int64_t>(ceil_div(settings.steps, 8), 10, 1000));
}

AdamControls adam_controls(const Settings& settings, int64_t step, int64_t update) {
  // The corrections undo the averaging that the device does, with the betas as it has them.
  const auto beta1 = static_cast<float>(settings.beta1);
  const auto beta2 = static_cast<float>(settings.beta2);
  const auto correction = [&](double beta) { return static_cast<float>(1 - std::pow(beta, update)); };
  return {.learning_rate = static_cast<float>(learning_rate(settings, step)),
          .beta1 = beta1,
          .beta2 = beta2,
          .eps = static_cast<float>(settings.adam_eps),
          .weight_decay = static_cast<float>(settings.weight_decay),
          .first_correction = correction(beta1),
          .second_correction = correction(beta2),
          .max_gradient_norm =
              settings.clip > 0 ? static_cast<float>(settings.clip) : std::numeric_limits<float>::infinity(),
          .rounding_seed = static_cast<uint32_t>(Random(settings.seed).bits(0) + step)};
}

}  // namespace tonic
