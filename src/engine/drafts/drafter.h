#pragma once

#include <optional>
#include <vector>

#include "engine/runner.h"
#include "model/drafter/serving.h"

namespace tonic {

// A runner's drafter: its memory on the device, and the inputs of its steps. See model/drafter/serving.h.
class Drafter {
 public:
  // The sizes of one of its steps, with any padding. `rows` are those of the step's pieces.
  struct Shape {
    int64_t sequences;
    int64_t rows;
    int64_t drafts;
  };

  // Both models outlive it. It fills in the limits on its drafts, and amends the groups of the cache.
  Drafter(const Model& model, const Model& target, const CacheLayout& target_layout, Pool& pool,
          Limits& limits);

  const CacheLayout& layout() const { return layout_; }
  bool reads_next_tokens() const { return static_cast<bool>(features_); }

  // Once the pool has been allocated.
  void upload_constants() const;

  DrafterState state(const KvCache& cache) const { return {model_, cache, features_, logit_columns_}; }

  Shape shape_of(const Step& step) const;
  Shape largest_shape() const { return {limits_.sequences, most_rows(limits_.sequences), limits_.by_model}; }

  // It leaves the drafts in `out`, a sequence at a time.
  Program program(const Shape& shape, const KvCache& cache, const Tensor& out) const;

  // No earlier step may be unfinished.
  void send(const Step& step, const Shape& shape);

 private:
  struct Pass {
    Batch batch;
    DeviceMemory mirror;
  };

  // The word of the first pass's header at which each of DraftInputs starts. The controls come first.
  struct Header {
    int64_t newest, source_rows, block_rows, order, end;

    explicit Header(const Shape& shape);
  };

  const BlockDrafting* block() const {
    return model_.spec().drafter ? model_.spec().drafter->block() : nullptr;
  }
  int64_t most_rows(int64_t sequences) const;
  int64_t rows_of_pass(const Shape& shape, int64_t pass) const;
  int64_t passes_of(const Shape& shape) const { return block() != nullptr ? 1 : shape.drafts; }
  Piece piece_in_pass(const Piece& piece, int64_t pass);
  void stage_header(const Step& step, const Shape& shape, int32_t* words) const;

  const Model& model_;
  const Model& target_;
  CacheLayout layout_;
  DraftLimits limits_;
  Tensor features_;
  Tensor logit_columns_;
  std::vector<Pass> passes_;
  std::vector<int32_t> blocks_;  // The tokens of a step's blocks.
};

}  // namespace tonic
