#pragma once

// The training settings, and the one table from which their flags, YAML keys and stored form all come.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/json.h"
#include "ops/records.h"

namespace tonic {

// A run of `earlier_steps` was made longer when it had taken `after_step` of them.
struct Extension {
  int64_t after_step;
  int64_t earlier_steps;
};

// See all_settings() for what each means. A new setting that defines a run starts here at the value that
// leaves a run as it was without the setting, since runs that were stored before it have that value.
struct Settings {
  static constexpr int64_t kAutomatic = -1;

  std::string objective = "sft";  // A library's caller who weighs each token has "custom".
  int64_t steps = kAutomatic;
  int64_t batch_size = 0;
  int64_t seq_len = 0;
  double lr = 0;
  std::string schedule = "cosine";
  int64_t warmup_steps = kAutomatic;
  double decay_share = 0.2;
  double final_lr_ratio = 0.1;
  double weight_decay = 0.1;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double adam_eps = 1e-8;
  double clip = 1;
  int64_t seed = 0;
  std::string optimizer = "adamw";
  double muon_momentum = 0.95;
  std::string optimizer_state = "f32";
  double z_loss = 0;
  int64_t lora = 0;
  double lora_alpha = kAutomatic;
  std::string lora_target_modules;
  double held_out = 0.02;

  double beta = 0;
  std::string distill_on = "auto";
  int64_t max_tokens = 512;
  double temperature = 1;
  double top_p = 1;
  int64_t top_k = 0;
  int64_t group_size = 8;
  std::string reward_weights;
  std::string scale_rewards = "group";
  std::string loss_type = "dapo";
  std::string importance_sampling_level = "token";
  std::string mask_truncated_completions = "false";
  int64_t num_iterations = 1;
  double epsilon = 0.2;
  double epsilon_high = kAutomatic;

  int64_t draft_layers = kAutomatic;
  int64_t draft_tokens = 7;

  double epochs = 0;  // Unless zero, it sets `steps`.
  int64_t micro_batch = kAutomatic;
  std::string recompute = "auto";
  std::string zero = "auto";
  double max_memory = 0;
  int64_t eval_every = kAutomatic;
  int64_t sample_tokens = 48;
  std::string sample_prompt;
  int64_t save_every = kAutomatic;
  int64_t keep = 2;
  double reward_timeout = 60;

  // The bounds of automatic `steps`.
  int64_t fewest_steps = 100;
  int64_t step_budget = 0;
  int64_t largest_batch = 8;  // Of an automatic `batch_size`.

  std::vector<Extension> extensions;  // Oldest first.

  int64_t step_tokens() const { return batch_size * seq_len; }
  bool samples_replies() const {
    return objective == "grpo" || objective == "custom" || objective == "draft" ||
           (objective == "distill" && distill_on != "data");
  }
};

struct Setting {
  // A run resumes only with the same values for the settings that define it.
  enum Scope : uint8_t { defines_run, may_change };

  template <class T>
  struct Number {
    T Settings::*field;
    T min;
    T max;
  };

  struct Choice {
    std::string Settings::*field;
    std::string_view choices;  // "auto|none|full". Empty for any text.
  };

  std::string_view name;
  Scope scope;
  std::variant<Number<int64_t>, Number<double>, Choice> value;
  std::string_view help;
  std::string_view objectives{};  // Those that have it, as a Choice lists them. Empty for all.

  bool applies_to(const Settings& settings) const;
  std::string flag() const;  // "--batch-size"

  // Parses and checks `text`, for the objective that the settings have. `origin` names the flag, or the file
  // and the line.
  void assign(Settings& settings, std::string_view text, std::string_view origin) const;
};

std::span<const Setting> all_settings();

// The settings that define a run, by name. Text that was not given is null, as in a run that predates it.
Json defining_settings(const Settings& settings);

// Gives the automatic counts their values, for data that fills this many sequences in one pass, and in
// the settings' epochs.
void settle_schedule(Settings& settings, int64_t rows_per_epoch, double rows_in_epochs);

// `step` counts from one, and so does `update`, which leaves out the steps that were skipped.
AdamControls adam_controls(const Settings& settings, int64_t step, int64_t update);

}  // namespace tonic
