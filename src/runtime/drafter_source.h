#pragma once

// From --draft to what an engine drafts with.

#include <memory>
#include <optional>
#include <string>

#include "engine/model_runner.h"
#include "runtime/model_source.h"

namespace tonic {

struct DraftOptions {
  std::string drafter = "none";  // Or "auto", "ngram", or a model.
  int64_t tokens = 0;            // As DraftLimits::fixed.
  std::string dtype;             // Empty means the model's --dtype.

  // For benchmarks, with random weights. "block" is then a DSpark drafter of the published size.
  bool allows_preset = false;
};

class DrafterSource {
 public:
  // Throws unless the drafter suits the model. It reads no weights.
  DrafterSource(const ModelSource& target, DraftOptions options, const std::string& target_dtype);

  // Beside a model that has been loaded. Null if it drafts on the host alone.
  std::unique_ptr<Model> load(const LoadedModel& target);

  EngineOptions amend(EngineOptions engine) const;

  // "org/name's MTP head and lookup", or empty if it does not draft.
  std::string describe() const;

 private:
  bool is_automatic() const { return options_.drafter == "auto"; }
  void go_without(const std::exception& error);

  DraftOptions options_;
  std::optional<ModelSource> source_;
};

}  // namespace tonic
