#pragma once

#include <chrono>
#include <compare>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/drafts/drafter.h"
#include "engine/runner.h"
#include "engine/step_exchange.h"
#include "model/adapter/bank.h"
#include "model/serving.h"
#include "program/executable.h"

namespace tonic {

// Zero leaves a size to the runner.
struct EngineOptions {
  int64_t max_sequences = 0;
  int64_t step_tokens = 0;
  int64_t cache_tokens = 0;

  // The share of a GPU's free memory to fill, counting the weights. The KV cache takes what is left of it.
  double gpu_memory_utilization = 0.9;

  bool prefix_cache = true;
  bool fp8_cache = false;
  int sharers = 1;  // Processes that divide the device's free memory.

  bool drafts_on_host = false;  // These two as in DraftLimits.
  int64_t fixed_drafts = 0;
};

// Runs steps on a model's device. Programs are static, so each step is padded to one of a few shapes, whose
// programs are built on first use and share one arena.
class ModelRunner final : public Runner {
 public:
  // The models are allocated, and outlive the runner. Throws if there is no room beside them for a KV cache.
  ModelRunner(const Model& model, const EngineOptions& options, const Model* drafter = nullptr,
              const AdapterBank* adapters = nullptr);

  const Limits& limits() const override { return limits_; }
  void start(const Step& step) override;
  StepOutputs finish() override;

  int64_t cache_bytes() const { return limits_.pages * page_bytes(); }
  int64_t state_bytes() const { return limits_.state_slots * slot_bytes(); }

  // The latest step's program. Running it again repeats that step, if the one before had as many outputs.
  const Executable& latest_program() const { return programs_.at(latest_).executable; }
  const Executable& latest_drafter_program() const { return programs_.at(latest_drafter_).executable; }

 private:
  struct Shape {
    int64_t rows;
    int64_t sequences;
    int64_t outputs;
    StepKind kind = StepKind::prefill;
    int64_t queries = 1;
    bool adjusts = false;
    bool adapts = false;
    int64_t drafts = 0;  // Unless zero, it is the drafter's.

    auto operator<=>(const Shape&) const = default;
  };

  struct CachedProgram {
    Executable executable;
    int64_t last_step = 0;
  };

  struct Caches {
    KvCache own;
    std::optional<KvCache> drafter;
  };

  int64_t page_bytes() const {
    return layout_.page_bytes() + (drafter_ ? drafter_->layout().page_bytes() : 0);
  }
  int64_t slot_bytes() const {
    return layout_.slot_bytes() + (drafter_ ? drafter_->layout().slot_bytes() : 0);
  }
  Batch::Extras batch_extras() const;
  Caches declare_caches(Pool& pool, int64_t pages, int64_t slots) const;

  Shape shape_of(const Step& step) const;
  static Shape drafter_shape(const Drafter::Shape& own);
  Shape prefill_shape(int64_t rows, int64_t sequences, int64_t outputs) const;
  Executable build(const Shape& shape, const Caches& caches) const;
  int64_t largest_arena() const;
  void shrink_steps(int64_t bytes);
  const Executable& program_for(const Shape& shape);

  void reserve_adjustments(int64_t edits);
  void upload_adjustments(const Step& step, int64_t outputs);

  const Model& model_;
  const AdapterBank* adapters_;
  Backend& backend_;
  CacheLayout layout_;
  Limits limits_;

  Pool pool_;
  std::unique_ptr<Drafter> drafter_;
  StepExchange exchange_;
  std::optional<Caches> caches_;

  // Made on first use and grown as needed, since the most that penalties could take is far more than they do.
  std::unique_ptr<Pool> adjustment_pool_;
  LogitAdjustments adjustments_;

  int64_t arena_bytes_ = 0;
  DeviceMemory arena_;
  std::map<Shape, CachedProgram> programs_;
  Shape latest_{};
  Shape latest_drafter_{};
  int64_t steps_ = 0;

  std::chrono::steady_clock::time_point finished_at_;
  int untimed_steps_ = 0;  // Whose times will include building a program.
};

}  // namespace tonic
