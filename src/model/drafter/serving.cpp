#include "model/drafter/serving.h"

#include "model/drafter/emitter.h"
#include "model/mixers.h"

namespace tonic {
namespace {

Tensor gathered(Program& program, const Tensor& table, const Tensor& indices, const Tensor& out = {}) {
  const Tensor result = out ? out : program.temporary(table.dtype, indices.rows, table.cols);
  return program.emit(Gather{.table = table, .indices = indices, .out = result}).out;
}

class DraftingEmitter {
 public:
  DraftingEmitter(Program& program, const DrafterState& drafter, const Model& target,
                  const DraftInputs& inputs)
      : program_(program),
        drafter_(drafter),
        target_(target),
        inputs_(inputs),
        drafted_(program.temporary_like(inputs.out)) {}

  void emit() {
    const std::optional<DrafterSpec>& spec = drafter_.model.spec().drafter;
    if (!spec) {
      run_smaller_model();
    } else if (spec->block() != nullptr) {
      run_block(*spec->block());
    } else {
      run_chain(spec->eagle() == nullptr || spec->eagle()->feeds_back_normed);
    }
    gathered(program_, drafted_, inputs_.order, inputs_.out);
  }

 private:
  void run_smaller_model() {
    for (int64_t draft = 0; draft < inputs_.drafts; ++draft) {
      const Model& model = drafter_.model;
      const Tensor hidden =
          draft == 0 ? emit_decoder_rows(program_, model, pass(draft), drafter_.cache, inputs_.source_rows)
                     : emit_decoder(program_, model, pass(draft), &drafter_.cache);
      draw(draft, emit_logits(program_, model, hidden).values);
    }
  }

  void run_block(const BlockDrafting& block) {
    DrafterEmitter parts(program_, drafter_.model, target_);
    const Tensor hidden = run_layers(parts, {parts.embedding(pass(0))}, pass(0)).hidden;
    const Tensor logits = parts.logits(gathered(program_, hidden, inputs_.block_rows));
    if (block.markov_rank == 0) return sample(logits, inputs_.controls, drafted_);
    for (int64_t draft = 0; draft < inputs_.drafts; ++draft) {
      const Tensor previous = draft == 0 ? inputs_.newest : of_draft(drafted_, draft - 1);
      draw(draft, parts.with_markov_term(of_draft(logits, draft), parts.markov_embedding(previous)));
    }
  }

  void run_chain(bool feeds_back_normed) {
    DrafterEmitter parts(program_, drafter_.model, target_);
    Tensor features = gathered(program_, drafter_.features, inputs_.source_rows);
    for (int64_t draft = 0; draft < inputs_.drafts; ++draft) {
      const BatchInputs batch = pass(draft);
      const auto [residual, hidden] =
          run_layers(parts, parts.chain_start(features, parts.embedding(batch)), batch);
      draw(draft, parts.logits(hidden));
      features = feeds_back_normed ? hidden : residual;
    }
  }

  DrafterEmitter::Result run_layers(DrafterEmitter& parts, const DrafterEmitter::Start& start,
                                    const BatchInputs& batch) {
    MixerEmitter mixers(program_, drafter_.model, batch, &drafter_.cache);
    return parts.layers(start, [&](int layer, const Tensor& x) { return mixers.emit(layer, x).values; });
  }

  BatchInputs pass(int64_t draft) const {
    BatchInputs batch = inputs_.passes[draft];
    if (draft > 0) batch.tokens = of_draft(drafted_, draft - 1);
    return batch;
  }

  Tensor of_draft(const Tensor& all, int64_t draft) const {
    return all.slice(draft * inputs_.newest.rows, inputs_.newest.rows);
  }

  void draw(int64_t draft, const Tensor& logits) {
    sample(logits, of_draft(inputs_.controls, draft), of_draft(drafted_, draft));
  }

  // The noise is keyed by the target's ids.
  void sample(Tensor logits, const Tensor& controls, const Tensor& tokens) {
    if (const Tensor& columns = drafter_.logit_columns) {
      const Tensor spread = program_.temporary(logits.dtype, logits.rows, columns.rows);
      logits = program_.emit(GatherColumns{logits, columns, spread}).out;
    }
    program_.emit(Sample{logits, controls, tokens});
  }

  Program& program_;
  const DrafterState& drafter_;
  const Model& target_;
  const DraftInputs& inputs_;
  Tensor drafted_;
};

}  // namespace

void emit_following(Program& program, const DrafterState& drafter, const Model& target,
                    const BatchInputs& batch, const Taps& taps, const Tensor& output_rows) {
  const ModelSpec& spec = drafter.model.spec();
  if (!spec.drafter) {
    BatchInputs plain = batch;
    plain.adapter_offsets = {};
    emit_decoder_rows(program, drafter.model, plain, drafter.cache, output_rows.slice(0, 0));
    return;
  }
  DrafterEmitter parts(program, drafter.model, target);
  MixerEmitter mixers(program, drafter.model, batch, &drafter.cache);
  const Tensor features = parts.features(taps.states);
  if (spec.drafter->block() != nullptr) {
    for (int layer = 0; layer < std::ssize(spec.layers); ++layer) mixers.emit_for_cache(layer, features);
    return;
  }

  // With one layer, the keys and values need only its input.
  if (output_rows.rows > 0)
    gathered(program, features, output_rows, drafter.features.slice(0, output_rows.rows));
  const Tensor embedded = parts.embedding({.tokens = gathered(program, batch.words, batch.next_sources)});
  mixers.emit_for_cache(0, parts.attention_input(0, parts.chain_start(features, embedded)));
}

Program drafting_program(const DrafterState& drafter, const Model& target, const DraftInputs& inputs) {
  Program program;
  DraftingEmitter(program, drafter, target, inputs).emit();
  return program;
}

}  // namespace tonic
