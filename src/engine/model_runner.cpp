#include "engine/model_runner.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

constexpr int kRowBits = 4;

// All but the pages. A CPU is at full speed on a few hundred tokens, but those take long enough to stall a
// stream, so it takes fewer while there are any.
Limits step_limits(const Model& model, const CacheLayout& layout, const EngineOptions& options) {
  constexpr int64_t kScoredTokens = 256;  // In one step. Each takes a row of logits.
  constexpr int64_t kHostTokensBesideReplies = 64;
  const bool on_host = model.backend().info().is_host;
  const int64_t context = model.format().context;
  const int64_t sequences = options.max_sequences > 0 ? options.max_sequences : on_host ? 64 : 512;
  const int64_t tokens =
      options.step_tokens > 0 ? options.step_tokens : std::max<int64_t>(on_host ? 512 : 8192, sequences);
  const int64_t step_tokens = std::min(tokens, checked_product({sequences, context}));
  return {.vocabulary = model.spec().vocabulary,
          .context = context,
          .sequences = std::min(sequences, step_tokens),
          .step_tokens = step_tokens,
          .step_outputs = std::min(std::max(sequences, kScoredTokens), step_tokens),
          .prompt_tokens_beside_replies = on_host && options.step_tokens == 0 ? kHostTokensBesideReplies : 0,
          .groups = layout.groups,
          .caches_prefixes = options.prefix_cache,
          .overlaps_steps = !on_host,
          .drafts = {.on_host = options.drafts_on_host,
                     .fixed = static_cast<int32_t>(options.fixed_drafts),
                     .cheap_rows = on_host ? 12 : 128}};
}

// What the engine may take of a GPU, beside the weights.
int64_t gpu_share(const Model& model, const EngineOptions& options) {
  const int64_t free_bytes = model.backend().free_bytes() / options.sharers;
  return static_cast<int64_t>(options.gpu_memory_utilization * (free_bytes + model.bytes())) - model.bytes();
}

// What the cache may take by default, once `working_bytes` are set aside.
int64_t cache_budget(const Model& model, const EngineOptions& options, int64_t working_bytes) {
  constexpr int64_t kHostShare = 4;  // A host has other work to do.
  if (!model.backend().info().is_host) return gpu_share(model, options) - working_bytes;
  return (model.backend().free_bytes() / options.sharers - working_bytes) / kHostShare;
}

// Recurrent states take up to half of the budget, or all of it where the pages have a size of their own. If
// that is too little, fewer sequences run at once.
void fit_state_slots(const EngineOptions& options, int64_t slot_bytes, int64_t budget, Limits& limits) {
  constexpr int64_t kFewestSnapshots = 4;
  const bool needs_spares = limits.caches_prefixes || limits.drafts.any();
  const int64_t snapshots = needs_spares ? std::max(limits.sequences, kFewestSnapshots) : 0;
  const int64_t fitting = budget / (options.cache_tokens > 0 ? 1 : 2) / slot_bytes;
  limits.state_slots =
      std::clamp<int64_t>(fitting, std::min<int64_t>(snapshots + 1, 2), limits.sequences + snapshots);
  limits.sequences =
      std::min(limits.sequences, limits.state_slots - (snapshots > 0 ? ceil_div(limits.state_slots, 8) : 0));
}

// How many pages the KV cache gets, once `working_bytes` are set aside.
int64_t cache_pages(const Model& model, const EngineOptions& options, const Limits& limits,
                    int64_t page_bytes, int64_t working_bytes) {
  const int64_t free_bytes = model.backend().free_bytes() / options.sharers;
  const int groups = limits.groups.count();

  if (options.cache_tokens > 0) {
    const int64_t pages = ceil_div(options.cache_tokens, kPageTokens) * groups;
    const int64_t needed = checked_sum({checked_product({pages, page_bytes}), working_bytes});
    require(needed <= free_bytes, "a KV cache of {} tokens and the activations need {}, but only {} is free",
            options.cache_tokens, format_bytes(needed), format_bytes(free_bytes));
    return pages;
  }

  const int64_t budget = cache_budget(model, options, working_bytes);
  require(
      budget >= page_bytes * groups,
      "no memory is left for a KV cache: {} is free beside the weights, and the activations need {}; lower "
      "--max-num-batched-tokens or, on a GPU, raise --gpu-memory-utilization",
      format_bytes(free_bytes), format_bytes(working_bytes));
  return std::min(budget / page_bytes, limits.sequences * ceil_div(limits.context, kPageTokens) * groups);
}

int64_t longest_that_fits(const Limits& limits) {
  const auto fits = [&](int64_t length) {
    return limits.groups.most_pages(length, limits.step_tokens) <= limits.pages;
  };
  int64_t length = 0;
  for (auto stride = static_cast<int64_t>(std::bit_floor<uint64_t>(limits.context)); stride > 0;
       stride /= 2) {
    if (length + stride <= limits.context && fits(length + stride)) length += stride;
  }
  return length;
}

}  // namespace

ModelRunner::ModelRunner(const Model& model, const EngineOptions& options, const Model* drafter,
                         const AdapterBank* adapters)
    : model_(model),
      adapters_(adapters),
      backend_(model.backend()),
      layout_(model, options.fp8_cache),
      limits_(step_limits(model, layout_, options)),
      pool_(backend_),
      drafter_(drafter != nullptr ? std::make_unique<Drafter>(*drafter, model, layout_, pool_, limits_)
                                  : nullptr),
      exchange_(backend_, pool_, limits_, batch_extras()) {
  limits_.adapters = batch_extras().adapters;
  arena_bytes_ = largest_arena();
  if (options.step_tokens == 0) shrink_steps(gpu_share(model, options));
  const int64_t working_bytes = pool_.bytes() + arena_bytes_;
  if (limits_.groups.has_states)
    fit_state_slots(options, slot_bytes(), cache_budget(model, options, working_bytes), limits_);
  limits_.pages = cache_pages(model, options, limits_, page_bytes(), working_bytes + state_bytes());
  limits_.context = longest_that_fits(limits_);
  caches_ = declare_caches(pool_, limits_.pages, limits_.state_slots);
  pool_.allocate();
  if (drafter_) drafter_->upload_constants();
  arena_ = backend_.allocate(arena_bytes_);
}

Batch::Extras ModelRunner::batch_extras() const {
  return {.next_tokens = drafter_ && drafter_->reads_next_tokens(),
          .adapters = adapters_ != nullptr ? adapters_->adapters() : 0};
}

ModelRunner::Caches ModelRunner::declare_caches(Pool& pool, int64_t pages, int64_t slots) const {
  Caches caches{KvCache(pool, layout_, pages, slots)};
  if (drafter_) caches.drafter.emplace(pool, drafter_->layout(), pages, slots);
  return caches;
}

// On a small card, the KV cache makes better use of memory than the activations of a long step do.
void ModelRunner::shrink_steps(int64_t bytes) {
  constexpr int64_t kFewestTokens = 512;
  constexpr int64_t kActivationsShare = 4;
  while (arena_bytes_ > bytes / kActivationsShare &&
         limits_.step_tokens / 2 >= std::max(kFewestTokens, limits_.step_outputs)) {
    limits_.step_tokens /= 2;
    arena_bytes_ = largest_arena();
  }
}

void ModelRunner::start(const Step& step) {
  Shape& shape = (step.drafts > 0 ? latest_drafter_ : latest_) = shape_of(step);
  shape.adjusts = !step.adjustments.empty();
  shape.adapts = step.pieces.back().adapter > 0;
  if (shape.adjusts) upload_adjustments(step, shape.outputs);
  const Executable& program = program_for(shape);
  if (step.drafts > 0) {
    exchange_.expect_drafts(std::ssize(step.pieces) * step.drafts);
    drafter_->send(step, drafter_->shape_of(step));
  } else {
    exchange_.send(step, shape.rows, shape.outputs);
  }
  program.run();
  exchange_.request_tokens();
}

StepOutputs ModelRunner::finish() {
  StepOutputs outputs{exchange_.receive()};
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> elapsed = now - std::exchange(finished_at_, now);
  if (untimed_steps_ == 0) outputs.seconds = elapsed.count();
  untimed_steps_ = std::max(untimed_steps_ - 1, 0);
  return outputs;
}

// Rows cost a whole pass, so they are padded by an eighth at most. The other sizes cost little, and round to
// a power of two. So do a GPU's first few rows, which take less time than building a graph for each count
// would.
ModelRunner::Shape ModelRunner::shape_of(const Step& step) const {
  const int64_t sequences = std::ssize(step.pieces);
  if (step.drafts > 0) return drafter_shape(drafter_->shape_of(step));
  if (step.kind == StepKind::prefill) return prefill_shape(step.rows, sequences, std::ssize(step.controls));
  if (step.kind == StepKind::decode) {
    const int64_t padded = std::min(round_up_to_bits(step.rows, kRowBits), limits_.sequences);
    return {padded, padded, padded, StepKind::decode};
  }
  const bool rows_are_cheap = !backend_.info().is_host && step.rows <= 2 * kMostQueries;
  const int64_t rows =
      std::min(round_up_to_bits(step.rows, rows_are_cheap ? 1 : kRowBits), limits_.step_tokens);
  int64_t longest = 0;
  for (const Piece& piece : step.pieces) longest = std::max(longest, std::ssize(piece.tokens));
  return {rows, std::min(round_up_to_bits(sequences, 1), limits_.sequences),
          std::min(rows, limits_.step_outputs), StepKind::verify, round_up_to_bits(longest, 1)};
}

ModelRunner::Shape ModelRunner::drafter_shape(const Drafter::Shape& own) {
  return {.rows = own.rows,
          .sequences = own.sequences,
          .outputs = own.sequences * own.drafts,
          .kind = StepKind::verify,
          .drafts = own.drafts};
}

ModelRunner::Shape ModelRunner::prefill_shape(int64_t rows, int64_t sequences, int64_t outputs) const {
  const int64_t padded = std::min(round_up_to_bits(rows, kRowBits), limits_.step_tokens);
  return {.rows = padded,
          .sequences = std::min({round_up_to_bits(sequences, 1), limits_.sequences, padded}),
          .outputs = std::min({round_up_to_bits(outputs, 1), limits_.step_outputs, padded})};
}

Executable ModelRunner::build(const Shape& shape, const Caches& caches) const {
  if (shape.drafts > 0) {
    const Drafter::Shape own{shape.sequences, shape.rows, shape.drafts};
    return {backend_, drafter_->program(own, *caches.drafter, exchange_.drafts(shape.outputs))};
  }
  const auto drafter = drafter_ ? std::optional(drafter_->state(*caches.drafter)) : std::nullopt;
  BatchInputs batch = exchange_.batch().inputs(shape.rows, shape.sequences, shape.kind, shape.queries);
  if (!shape.adapts) batch.adapter_offsets = {};
  Program program = serving_program(model_, batch, caches.own, exchange_.head(shape.outputs),
                                    shape.adjusts ? &adjustments_ : nullptr, drafter ? &*drafter : nullptr);
  if (shape.adapts) program = adapters_->adapting(std::move(program), batch.adapter_offsets);
  return {backend_, program};
}

int64_t ModelRunner::largest_arena() const {
  Pool never_allocated(backend_);
  const Caches caches = declare_caches(never_allocated, 1, 1);
  const int64_t sequences = limits_.sequences;
  std::vector<Shape> shapes = {prefill_shape(limits_.step_tokens, sequences, limits_.step_outputs),
                               {sequences, sequences, sequences, StepKind::decode}};
  for (Shape& shape : shapes) shape.adapts = adapters_ != nullptr;
  if (drafter_) shapes.push_back(drafter_shape(drafter_->largest_shape()));
  int64_t largest = 0;
  for (const Shape& shape : shapes) largest = std::max(largest, build(shape, caches).arena_bytes());
  return largest;
}

const Executable& ModelRunner::program_for(const Shape& shape) {
  constexpr size_t kMaxPrograms = 256;
  auto found = programs_.find(shape);
  if (found == programs_.end()) {
    Executable executable = build(shape, *caches_);
    untimed_steps_ = 2;

    // A smaller shape can need more than the largest, where its kernels use a workspace to fill the device.
    if (executable.any_rank_recaptures(executable.arena_bytes() > arena_bytes_)) {
      backend_.synchronize();
      programs_.clear();
      arena_.reset();
      arena_bytes_ = std::max(arena_bytes_, executable.arena_bytes());
      arena_ = backend_.allocate(arena_bytes_);
    }
    if (programs_.size() == kMaxPrograms) {
      programs_.erase(
          std::ranges::min_element(programs_, {}, [](const auto& entry) { return entry.second.last_step; }));
    }

    executable.bind(arena_.get());
    if (shape.kind != StepKind::prefill) executable.capture();
    found = programs_.emplace(shape, CachedProgram{std::move(executable)}).first;
  }
  found->second.last_step = ++steps_;
  return found->second.executable;
}

void ModelRunner::reserve_adjustments(int64_t edits) {
  constexpr int64_t kFewestEdits = 1 << 14;
  if (adjustment_pool_ && edits <= adjustments_.edits.rows) return;
  backend_.synchronize();
  std::erase_if(programs_, [](const auto& entry) { return entry.first.adjusts; });
  adjustment_pool_ = std::make_unique<Pool>(backend_);
  adjustments_ = LogitAdjustments::in(*adjustment_pool_, limits_.vocabulary, limits_.step_outputs,
                                      std::max(2 * edits, kFewestEdits));
  adjustment_pool_->allocate();
}

void ModelRunner::upload_adjustments(const Step& step, int64_t outputs) {
  reserve_adjustments(std::ssize(step.edits));
  std::vector<LogitControls> padded = step.adjustments;
  padded.resize(outputs);
  backend_.upload_rows(adjustments_.controls, 0, outputs, padded.data());
  if (!step.edits.empty())
    backend_.upload_rows(adjustments_.edits, 0, std::ssize(step.edits), step.edits.data());
  if (!step.masks.empty()) {
    backend_.upload_rows(adjustments_.masks, 0, std::ssize(step.masks) / adjustments_.masks.cols,
                         step.masks.data());
  }
}

}  // namespace tonic
