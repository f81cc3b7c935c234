#pragma once

#include <compare>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/runner.h"
#include "engine/step_exchange.h"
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
};

// Runs steps on a model's device. Programs are static, so each step is padded to one of a few shapes, whose
// programs are built on first use and share one arena.
class ModelRunner final : public Runner {
 public:
  // The model is allocated, and outlives the runner. Throws if there is no room beside it for a KV cache.
  ModelRunner(const Model& model, const EngineOptions& options);

  const Limits& limits() const override { return limits_; }
  void start(const Step& step) override;
  std::vector<Token> finish() override { return exchange_.receive(); }

  int64_t cache_bytes() const { return limits_.pages * layout_.page_bytes(); }
  int64_t state_bytes() const { return limits_.state_slots * layout_.slot_bytes(); }

  // The latest step's program. Running it again repeats that step, if the one before had as many outputs.
  const Executable& latest_program() const { return programs_.at(latest_).executable; }

 private:
  struct Shape {
    int64_t rows;
    int64_t sequences;
    int64_t outputs;
    bool adjusts = false;

    bool decodes() const { return rows == sequences; }
    auto operator<=>(const Shape&) const = default;
  };

  struct CachedProgram {
    Executable executable;
    int64_t last_step = 0;
  };

  Shape shape_for(int64_t rows, int64_t sequences, int64_t outputs) const;
  Executable build(const Shape& shape, const KvCache& cache) const;
  int64_t largest_arena() const;
  void shrink_steps(int64_t bytes);
  const Executable& program_for(const Shape& shape);

  void reserve_adjustments(int64_t edits);
  void upload_adjustments(const Step& step, int64_t outputs);

  const Model& model_;
  Backend& backend_;
  CacheLayout layout_;
  Limits limits_;

  Pool pool_;
  StepExchange exchange_;
  std::optional<KvCache> cache_;

  // Made on first use and grown as needed, since the most that penalties could take is far more than they do.
  std::unique_ptr<Pool> adjustment_pool_;
  LogitAdjustments adjustments_;

  int64_t arena_bytes_ = 0;
  DeviceMemory arena_;
  std::map<Shape, CachedProgram> programs_;
  Shape latest_{};
  int64_t steps_ = 0;
};

}  // namespace tonic
