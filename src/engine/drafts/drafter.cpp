#include "engine/drafts/drafter.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/sizes.h"
#include "engine/step_exchange.h"

namespace tonic {
namespace {

// A longer block is cut short, which these drafters bear well.
DraftLimits limits_with(const Model& drafter, const Limits& limits) {
  constexpr int64_t kMostSequences = 64;
  constexpr int32_t kUsualChain = 7;
  DraftLimits drafts = limits.drafts;
  drafts.sequences = static_cast<int32_t>(std::min(limits.sequences, kMostSequences));
  drafts.reach = drafts.by_model = drafts.fixed > 0 ? drafts.fixed : kUsualChain;
  const std::optional<DrafterSpec>& spec = drafter.spec().drafter;
  if (const BlockDrafting* block = spec ? spec->block() : nullptr) {
    drafts.reach = static_cast<int32_t>(std::min<int64_t>(block->block, kMostQueries));
    drafts.by_model = std::min(drafts.reach - (block->anchor_drafts ? 0 : 1), kMostDrafts);
  }
  return drafts;
}

int64_t logits_of(const ModelSpec& spec) { return spec.drafter ? spec.drafter->head_rows : spec.vocabulary; }

}  // namespace

Drafter::Header::Header(const Shape& shape)
    : newest(shape.sequences * shape.drafts * kWordsIn<SamplingControls>),
      source_rows(newest + shape.sequences),
      block_rows(source_rows + shape.sequences),
      order(block_rows + shape.sequences * shape.drafts),
      end(order + shape.sequences * shape.drafts) {}

Drafter::Drafter(const Model& model, const Model& target, const CacheLayout& target_layout, Pool& pool,
                 Limits& limits)
    : model_(model), target_(target), layout_(model, target_layout), limits_(limits_with(model, limits)) {
  limits.drafts = limits_;
  limits.groups = layout_.groups;
  const ModelSpec& spec = model.spec();
  if (spec.drafter && block() == nullptr)
    features_ = pool.add(layout_.activations, limits.step_outputs, spec.hidden);
  if (logits_of(spec) != limits.vocabulary) logit_columns_ = pool.add(DType::i32, limits.vocabulary, 1);

  // Later passes borrow the first one's page table.
  const Shape largest = largest_shape();
  for (int64_t pass = 0; pass < passes_of(largest); ++pass) {
    Batch batch(pool, rows_of_pass(largest, pass), largest.sequences, pass == 0 ? limits.context : 0,
                limits.groups, pass == 0 ? Header(largest).end : 0, {.block_tiles = block() != nullptr});
    DeviceMemory mirror = model.backend().allocate_pinned(batch.words().bytes());
    passes_.push_back({std::move(batch), std::move(mirror)});
  }
  blocks_.reserve(largest.rows);  // Pieces point into it.
}

void Drafter::upload_constants() const {
  if (!logit_columns_) return;
  std::vector<int32_t> columns(logit_columns_.rows, -1);
  if (const std::optional<DrafterSpec>& spec = model_.spec().drafter; spec && !spec->head_tokens.empty()) {
    for (int32_t column = 0; const int32_t token : spec->head_tokens) columns[token] = column++;
  } else {
    std::iota(columns.begin(), columns.begin() + std::min(std::ssize(columns), logits_of(model_.spec())), 0);
  }
  model_.backend().upload(logit_columns_, columns.data());
}

// Only a smaller model reads the tokens that are replayed.
int64_t Drafter::most_rows(int64_t sequences) const {
  if (block() != nullptr) return sequences * limits_.reach;
  return sequences * (!model_.spec().drafter && layout_.groups.has_states ? kMostQueries : 1);
}

int64_t Drafter::rows_of_pass(const Shape& shape, int64_t pass) const {
  return pass == 0 ? shape.rows : shape.sequences;
}

Drafter::Shape Drafter::shape_of(const Step& step) const {
  const int64_t pieces = std::ssize(step.pieces);
  const int64_t sequences = std::min<int64_t>(round_up_to_bits(pieces, 2), limits_.sequences);
  const bool reads_newest_alone = block() == nullptr && step.rows == pieces;
  return {sequences, reads_newest_alone ? sequences : most_rows(sequences), step.drafts};
}

Program Drafter::program(const Shape& shape, const KvCache& cache, const Tensor& out) const {
  const Header at(shape);
  const Tensor& words = passes_.front().batch.words();
  const int64_t count = shape.sequences * shape.drafts;
  DraftInputs inputs{.drafts = shape.drafts,
                     .controls = words.view(0, count, kWordsIn<SamplingControls>),
                     .newest = words.view(at.newest, shape.sequences, 1),
                     .block_rows = words.view(at.block_rows, count, 1),
                     .source_rows = words.view(at.source_rows, shape.sequences, 1),
                     .order = words.view(at.order, count, 1),
                     .out = out};
  for (int64_t pass = 0; pass < passes_of(shape); ++pass) {
    const int64_t rows = rows_of_pass(shape, pass);
    BatchInputs batch =
        passes_[pass].batch.inputs(rows, shape.sequences, StepKind::verify, rows / shape.sequences);
    for (size_t group = 0; pass > 0 && group < batch.pages.size(); ++group)
      batch.pages[group].table = inputs.passes.front().pages[group].table;
    inputs.passes.push_back(std::move(batch));
  }
  return drafting_program(state(cache), target_, inputs);
}

// EAGLE and MTP pair a token with the features before it, and take the position of those.
Piece Drafter::piece_in_pass(const Piece& piece, int64_t pass) {
  const bool is_smaller_model = !model_.spec().drafter;
  if (is_smaller_model && pass == 0) return piece;
  Piece own = piece;
  own.tokens = piece.tokens.last(1);
  own.first_position += static_cast<int32_t>(std::ssize(piece.tokens) - 1 + pass);
  own.states.read = own.states.write;
  if (block() != nullptr) {
    blocks_.push_back(piece.tokens.back());
    blocks_.insert(blocks_.end(), limits_.reach - 1, block()->mask_token);
    own.tokens = std::span(blocks_).last(limits_.reach);
  } else if (!is_smaller_model) {
    --own.first_position;
  }
  return own;
}

void Drafter::stage_header(const Step& step, const Shape& shape, int32_t* words) const {
  const Header at(shape);
  const int first_slot = block() != nullptr && !block()->anchor_drafts ? 1 : 0;
  for (int32_t sequence = 0, rows = 0; sequence < shape.sequences; ++sequence) {
    const bool exists = sequence < std::ssize(step.pieces);
    if (exists) rows += static_cast<int32_t>(step.pieces[sequence].tokens.size());
    words[at.newest + sequence] = exists ? step.pieces[sequence].tokens.back() : 0;
    words[at.source_rows + sequence] = exists && features_ ? step.output_rows[sequence] : rows - 1;
    SamplingControls controls = exists ? step.controls[sequence] : SamplingControls{.forced_token = 0};
    for (int32_t draft = 0; draft < shape.drafts; ++draft, ++controls.position) {
      const int64_t index = draft * shape.sequences + sequence;
      std::memcpy(words + index * kWordsIn<SamplingControls>, &controls, sizeof(controls));
      words[at.block_rows + index] = sequence * limits_.reach + first_slot + draft;
      words[at.order + sequence * shape.drafts + draft] = static_cast<int32_t>(index);
    }
  }
}

void Drafter::send(const Step& step, const Shape& shape) {
  blocks_.clear();
  std::vector<Piece> pieces(step.pieces.size());
  for (int64_t pass = 0; pass < passes_of(shape); ++pass) {
    const auto& [batch, mirror] = passes_[pass];
    auto* const words = reinterpret_cast<int32_t*>(mirror.get());
    std::ranges::transform(step.pieces, pieces.begin(),
                           [&](const Piece& piece) { return piece_in_pass(piece, pass); });
    std::vector<Batch::Range> ranges = batch.stage(pieces, rows_of_pass(shape, pass), words);
    if (pass == 0) {
      stage_header(step, shape, words);
      ranges.push_back({0, Header(shape).end});
    }
    enqueue_ranges(model_.backend(), batch, mirror, ranges);
  }
}

}  // namespace tonic
