#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tonic {

struct TextSample {
  std::string prompt;
  std::string text;
  std::optional<double> reward;
};

// What an objective finds beside its loss. Each is a mean over a step, or over what is held out.
struct Measure {
  std::string_view key;
  std::string_view title;
};

constexpr Measure kMeasures[] = {
    {"reward", "Reward"},
    {"reward_std", "Standard deviation of the reward"},
    {"reply_tokens", "Tokens in a reply"},
    {"truncated", "Share of the replies cut short"},
    {"accuracy", "Share of the pairs ranked right"},
    {"margin", "Reward margin"},
    {"kl", "KL divergence from the starting model"},
    {"clipped", "Share of the tokens clipped"},
    {"logprob_mismatch", "Largest log-probability mismatch"},
};

using Measures = std::map<std::string, double, std::less<>>;  // By key.

// A step's line of metrics.jsonl. JSON has no NaN, so what is not finite is written as null.
struct StepRecord {
  int64_t step = 0;
  double loss = 0;
  double lr = 0;
  double grad_norm = 0;
  bool skipped = false;
  int64_t tokens = 0;                  // Up to and including this step,
  std::vector<int64_t> source_tokens;  // and of those, each source's.
  double tokens_s = 0;
  double data_wait_s = 0;
  int64_t time = 0;  // Seconds since 1970.
  Measures measures;

  std::optional<double> held_out_loss;  // These four are only for an evaluation.
  std::vector<double> source_losses;    // NaN for a source that holds nothing out.
  Measures held_out_measures;
  std::vector<TextSample> samples;

  // Only in a fine-tune's first step: the evaluation that came before it.
  std::optional<double> initial_held_out_loss;
  Measures initial_measures;
  std::vector<TextSample> initial_samples;

  std::optional<double> held_out_reward() const;

  std::string line() const;

  // Nothing, unless it is a whole line of this form.
  static std::optional<StepRecord> parse(std::string_view line);
};

}  // namespace tonic
