#include "model/mixers.h"

#include <cmath>

namespace tonic {
namespace {

// Where each head's query is followed by its gate: the queries (0) or the gates (1).
Splice::Columns alternate_heads(const Heads& heads, int which) {
  return {.width = heads.dim, .from = which * heads.dim, .runs = heads.query, .from_stride = 2 * heads.dim};
}

}  // namespace

MixerEmitter::Mixed MixerEmitter::emit(int layer, const Tensor& x) {
  return std::visit([&](const auto& spec) { return mix(spec, layer, x); }, spec_.layers[layer].mixer);
}

void MixerEmitter::emit_for_cache(int layer, const Tensor& x) {
  if (!spec_.layers[layer].attends()) {
    emit(layer, x);
  } else if (!spec_.layers[layer].attention().kv_source) {
    emit_qkv(layer, x);
  }
}

Tensor MixerEmitter::copied(const Tensor& x, const RowCopy& rows) {
  if (!rows.indices) return x;
  const Gather gather{.table = x,
                      .indices = rows.indices,
                      .out = activations(rows.indices.rows, x.cols),
                      .copies = rows.copies};
  return program_.emit(gather).out;
}

PageInputs MixerEmitter::page_inputs(int layer) const {
  return cache_ != nullptr ? batch_.pages[cache_->group_of(layer)] : PageInputs{};
}

// Returns what Attention takes: the queries, and without a cache the keys and values too.
Tensor MixerEmitter::prepare_qkv(int layer, const Tensor& projected) {
  const AttentionSpec& spec = spec_.layers[layer].attention();
  const Heads heads = heads_of(spec);
  const int32_t q_width = heads.q_width();
  const int32_t kv_width = heads.kv_width();
  const bool stores = cache_ != nullptr && !spec.kv_source;

  Tensor qkv = projected;
  if (spec.output_gate)
    qkv = spliced(qkv, alternate_heads(heads, 0), qkv, {.width = 2 * kv_width, .from = 2 * q_width});
  if (spec.keys_are_values && !spec.kv_source)
    qkv = spliced(qkv, {.width = q_width + kv_width}, qkv, {.width = kv_width, .from = q_width});

  QkvPrepare op{.qkv = qkv,
                .q_gain = model_.values(Role::q_norm, layer),
                .k_gain = model_.values(Role::k_norm, layer),
                .positions = batch_.positions,
                .rotary = model_.position_tables(layer).rotary,
                .slots = stores ? page_inputs(layer).slots : Tensor{},
                .cache = stores ? cache_->pages(layer) : Tensor{},
                .out = activations(qkv.rows, stores ? q_width : qkv.cols),
                .heads = {heads.query, spec.kv_source ? 0 : heads.kv, heads.dim},
                .eps = static_cast<float>(spec_.norm_eps),
                .clip = static_cast<float>(spec.clip),
                .gain_offset = spec_.gain_offset(),
                .normalises_values = spec.normalises_values,
                .query_scales = model_.position_tables(layer).query_scales};
  emit_shared_qk_norm(program_, model_.format().tensor_parallel, op);
  prepared_[layer] = program_.emit(op).out;
  if (!spec.kv_source || cache_ != nullptr) return op.out;
  return spliced(op.out, {.width = q_width}, prepared_.at(*spec.kv_source),
                 {.width = 2 * kv_width, .from = q_width});
}

MixerEmitter::Mixed MixerEmitter::mix(const AttentionSpec& spec, int layer, const Tensor& x) {
  const Heads heads = heads_of(spec);
  const bool has_gradient = model_.format().trainable && cache_ == nullptr;
  const Tensor projected = project(x, Role::qkv, layer);
  const Tensor qkv = copied(prepare_qkv(layer, projected), batch_.to_sequences);
  const int64_t window = cache_ != nullptr ? cache_->window_of(layer, spec.window) : spec.window;
  const Attention op =
      program_.emit(Attention{.qkv = qkv,
                              .tiles = spec.sees_block ? batch_.block_tiles : batch_.tiles,
                              .tile_count = spec.sees_block ? batch_.block_tile_count : batch_.tile_count,
                              .cache = cache_ != nullptr ? cache_->pages(layer) : Tensor{},
                              .page_table = page_inputs(layer).table,
                              .out = activations(qkv.rows, heads.q_width()),
                              .log_sums = has_gradient ? wide(qkv.rows, heads.query) : Tensor{},
                              .heads = heads,
                              .scale = static_cast<float>(spec.scale.value_or(1 / std::sqrt(spec.head_dim))),
                              .window = static_cast<int32_t>(window),
                              .sinks = model_.values(Role::sinks, layer),
                              .kind = batch_.kind,
                              .queries = spec.sees_block ? 1 : batch_.queries});
  const Tensor mixed = copied(op.out, batch_.from_sequences);
  return {spec.output_gate ? gated(mixed, spliced(projected, alternate_heads(heads, 1))) : mixed,
          Role::attention_out};
}

MixerEmitter::Mixed MixerEmitter::mix(const DeltaNetSpec& spec, int layer, const Tensor& x) {
  const DeltaHeads heads = heads_of(spec);
  const KvCache::State state = cache_ != nullptr ? cache_->state(layer) : KvCache::State{};
  const Tensor projected = copied(project(x, Role::delta_in, layer), batch_.to_sequences);
  const Tensor gates = copied(project(x, Role::delta_gates, layer), batch_.to_sequences);
  const DeltaNet op = program_.emit(DeltaNet{.projected = projected,
                                             .gates = gates,
                                             .filter = model_.values(Role::delta_filter, layer),
                                             .log_rates = model_.values(Role::delta_log_rates, layer),
                                             .step_biases = model_.values(Role::delta_step_biases, layer),
                                             .gain = model_.values(Role::delta_norm, layer),
                                             .spans = batch_.spans,
                                             .chunks = batch_.chunks,
                                             .counts = batch_.span_counts,
                                             .states = state.states,
                                             .histories = state.histories,
                                             .out = activations(projected.rows, heads.value_width()),
                                             .heads = heads,
                                             .max_strength = static_cast<float>(spec.max_strength),
                                             .eps = static_cast<float>(spec.norm_eps)});
  return {copied(op.out, batch_.from_sequences), Role::delta_out};
}

}  // namespace tonic
