#include "model/serving.h"

#include "model/drafter/emitter.h"
#include "model/tensor_parallel.h"

namespace tonic {

SamplingHead SamplingHead::in(Pool& pool, const Model& model, int64_t outputs) {
  const DType wide = wide_type(model.format().activations);
  return {.rows = pool.add(DType::i32, outputs, 1),
          .controls = pool.add_records<SamplingControls>(outputs),
          .tokens = pool.add(DType::i32, outputs, 1),
          .logprobs = pool.add(wide, outputs, 1),
          .top_tokens = pool.add(DType::i32, outputs, SamplingControls::kMaxTopTokens),
          .top_logprobs = pool.add(wide, outputs, SamplingControls::kMaxTopTokens)};
}

SamplingHead SamplingHead::first(int64_t outputs) const {
  return {rows.slice(0, outputs),     controls.slice(0, outputs),   tokens.slice(0, outputs),
          logprobs.slice(0, outputs), top_tokens.slice(0, outputs), top_logprobs.slice(0, outputs)};
}

LogitAdjustments LogitAdjustments::in(Pool& pool, int64_t vocabulary, int64_t outputs, int64_t edits) {
  return {.controls = pool.add_records<LogitControls>(outputs),
          .edits = pool.add_records<LogitEdit>(edits),
          .masks = pool.add(DType::i32, outputs, ceil_div(vocabulary, 32))};
}

namespace {

void emit_sampling(Program& program, const Model& model, const Tensor& hidden, const SamplingHead& head,
                   const LogitAdjustments* adjustments) {
  const int64_t outputs = head.rows.rows;
  const Tensor logits =
      emit_whole_logits(program, model.format().tensor_parallel, emit_logits(program, model, hidden).values,
                        model.spec().vocabulary);
  Tensor adjusted = logits;
  if (adjustments != nullptr) {
    adjusted = program.temporary(wide_type(logits.dtype), outputs, logits.cols);
    program.emit(AdjustLogits{logits, adjustments->controls.slice(0, outputs), adjustments->edits,
                              adjustments->masks, adjusted});
  }
  program.emit(Sample{adjusted, head.controls, head.tokens});
  const CrossEntropy scored = program.emit(CrossEntropy{.logits = logits,
                                                        .targets = head.tokens,
                                                        .logprobs = head.logprobs,
                                                        .log_sums = program.temporary_like(head.logprobs)});
  program.emit(TopTokens{logits, scored.log_sums, head.controls, head.top_tokens, head.top_logprobs});
}

}  // namespace

Program serving_program(const Model& model, const BatchInputs& batch, const KvCache& cache,
                        const SamplingHead& head, const LogitAdjustments* adjustments,
                        const DrafterState* drafter) {
  Program program;
  if (batch.token_sources)
    program.emit(Gather{.table = batch.words, .indices = batch.token_sources, .out = batch.tokens});
  Taps taps = drafter != nullptr ? taps_for(drafter->model.spec(), model.spec()) : Taps({});
  const Tensor hidden = emit_decoder_rows(program, model, batch, cache, head.rows, &taps);
  if (head.rows.rows > 0) emit_sampling(program, model, hidden, head, adjustments);
  if (drafter != nullptr) emit_following(program, *drafter, model, batch, taps, head.rows);
  return all_gather_weights(model, std::move(program));
}

}  // namespace tonic
