#pragma once

// The README.md that the Hub shows for a repo. Of a local path, it gives only the last name.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model_config.h"
#include "runtime/evaluate.h"
#include "train/report/step_record.h"

namespace tonic {

struct TrainingSummary {
  struct Source {
    std::string name;
    double share;
  };

  std::vector<Source> sources;
  StepRecord last_step;
};

// What an export cost.
struct ExportScores {
  std::vector<std::string> sources;
  Evaluation before;
  Evaluation after;

  double percent_change() const { return 100 * (after.perplexity() / before.perplexity() - 1); }
};

struct ModelSummary {
  bool is_adapter = false;
  std::string description;  // One sentence.
  std::string base;         // A Hub id or an absolute path. Empty for a model trained from scratch.
  std::optional<TrainingSummary> training;
  std::optional<ExportScores> scores;
};

// A sentence on its family and size. `weights` names their format, unless it is empty.
std::string describe(const ModelConfig& config, std::string_view weights);

// Of MODEL and its model_folder(). A checkpoint that is still in its run tells how it was trained. It checks
// a model's files, but not an adapter's base.
ModelSummary summarize_folder(const std::string& model, const Path& folder);

std::string model_card(const ModelSummary& summary);
std::string kernel_card();

// Whether it is still exactly as one of those wrote it.
bool is_unedited_card(std::string_view card);

}  // namespace tonic
