#pragma once

// A model with the engine around it: what the server and every command that generates text run on.

#include <functional>
#include <optional>
#include <span>

#include "engine/model_runner.h"
#include "engine/scheduler.h"
#include "runtime/adapter_set.h"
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
  AdapterSetOptions adapters;
};

// For one thread at a time. Its prefix cache lasts from one call to the next.
class Generator {
 public:
  // Every rank calls this, and loads its part of the model. The leader then calls use(), and the others
  // take the steps of its generator until that returns.
  static void run(const ModelSource& source, const GeneratorOptions& options, const Ranks& ranks,
                  const std::function<void(Generator&)>& use);

  const Model& model() const { return *parts_.loaded.model; }
  int64_t cache_bytes() const { return parts_.runner.cache_bytes(); }
  const DrafterSource& drafter() const { return parts_.drafter; }
  const AdapterSet& adapters() const { return parts_.adapters; }
  const AdapterBank* adapter_bank() const { return parts_.bank.get(); }

  // For a caller that schedules requests itself, as the server does.
  Runner& runner() const { return runner_; }

  // Hands over the completion's first choice as it is written. It ends early once is_interrupted() holds.
  void stream(const Completion& completion, const Tokenizer& tokenizer,
              const std::function<void(const Delta&)>& on_delta, const std::function<bool()>& is_interrupted);

  // Runs as many completions at once as fit, and hands over each one's whole first choice, in their order.
  void complete(std::span<const Completion> completions, const Tokenizer& tokenizer,
                const std::function<void(int64_t index, const Delta&)>& on_reply);

 private:
  // This rank's. Whatever can be refused is opened before any weights are read.
  struct Parts {
    DrafterSource drafter;
    AdapterSet adapters;
    LoadedModel loaded;
    std::unique_ptr<AdapterBank> bank;
    std::unique_ptr<Model> drafter_model;
    ModelRunner runner;

    Parts(const ModelSource& source, const GeneratorOptions& options, const Ranks& ranks);
  };

  Generator(const Parts& parts, Runner& runner) : parts_(parts), runner_(runner) {}

  Scheduler& scheduler() { return scheduler_ ? *scheduler_ : scheduler_.emplace(runner_.limits()); }

  const Parts& parts_;
  Runner& runner_;
  std::optional<Scheduler> scheduler_;
};

}  // namespace tonic
