#pragma once

// A model with the engine around it: what the server and every command that generates text run on.

#include <functional>
#include <optional>
#include <span>

#include "engine/model_runner.h"
#include "engine/scheduler.h"
#include "runtime/drafter_source.h"
#include "server/reply/choice.h"

namespace tonic {

// The sampling settings that a caller has chosen. The rest are the model's defaults.
struct SamplingOverrides {
  std::optional<uint64_t> seed;
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int32_t> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;

  Sampling over(const Sampling& defaults) const;
};

struct GeneratorOptions {
  DeviceOptions device;
  int64_t context = 0;  // The longest prompt and reply together. Zero means the model's context.
  EngineOptions engine;
  DraftOptions draft;
};

// For one thread at a time. Its prefix cache lasts from one call to the next.
class Generator {
 public:
  // Every rank calls this, and loads its part of the model. The leader then calls use(), and the others
  // take the steps of its generator until that returns.
  static void run(const ModelSource& source, const GeneratorOptions& options, const Ranks& ranks,
                  const std::function<void(Generator&)>& use);

  const Model& model() const { return model_; }
  int64_t cache_bytes() const { return cache_bytes_; }
  const DrafterSource& drafter() const { return drafter_; }

  // For a caller that schedules requests itself, as the server does.
  Runner& runner() const { return runner_; }

  // Hands over the completion's first choice as it is written. It ends early once is_interrupted() holds.
  void stream(const Completion& completion, const Tokenizer& tokenizer,
              const std::function<void(const Delta&)>& on_delta, const std::function<bool()>& is_interrupted);

  // Runs as many completions at once as fit, and hands over each one's whole first choice, in their order.
  void complete(std::span<const Completion> completions, const Tokenizer& tokenizer,
                const std::function<void(int64_t index, const Delta&)>& on_reply);

 private:
  Generator(const Model& model, const DrafterSource& drafter, Runner& runner, int64_t cache_bytes)
      : model_(model), drafter_(drafter), runner_(runner), cache_bytes_(cache_bytes) {}

  Scheduler& scheduler() { return scheduler_ ? *scheduler_ : scheduler_.emplace(runner_.limits()); }

  const Model& model_;
  const DrafterSource& drafter_;
  Runner& runner_;
  int64_t cache_bytes_;
  std::optional<Scheduler> scheduler_;
};

}  // namespace tonic
