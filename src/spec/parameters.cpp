#include "spec/parameters.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "core/sizes.h"

namespace tonic {
namespace {

constexpr float kDeviation = 0.02F;

Parameter table(Role role, int layer, int64_t rows, int64_t cols) {
  return {.role = role,
          .layer = layer,
          .kind = ParameterKind::table,
          .rows = rows,
          .cols = cols,
          .segments = {rows},
          .shard_axis = role == Role::embedding || role == Role::head ? ShardAxis::rows : ShardAxis::none,
          .init_deviation = kDeviation,
          .decays = role == Role::head || role == Role::router};
}

Parameter gain(Role role, int layer, int64_t width, float offset) {
  return {.role = role,
          .layer = layer,
          .kind = ParameterKind::gain,
          .rows = 1,
          .cols = width,
          .segments = {1},
          .init_mean = 1 - offset};
}

Parameter coefficients(Role role, int layer, const std::vector<int64_t>& segments, int64_t cols,
                       ShardAxis shard_axis, float mean, float deviation = 0) {
  return {.role = role,
          .layer = layer,
          .kind = ParameterKind::coefficients,
          .rows = std::reduce(segments.begin(), segments.end()),
          .cols = cols,
          .segments = segments,
          .shard_axis = shard_axis,
          .init_deviation = deviation,
          .init_mean = mean};
}

Parameter projection(Role role, int layer, const std::vector<int64_t>& outputs, int64_t inputs,
                     ShardAxis shard_axis, float deviation) {
  return {.role = role,
          .layer = layer,
          .kind = ParameterKind::projection,
          .rows = std::reduce(outputs.begin(), outputs.end()),
          .cols = inputs,
          .segments = outputs,
          .shard_axis = shard_axis,
          .init_deviation = deviation,
          .decays = true};
}

Parameter for_each_expert(Parameter parameter, const std::optional<RouterSpec>& router) {
  if (!router) return parameter;
  parameter.rows *= router->experts;
  parameter.experts = router->experts;
  parameter.active_experts = router->active;
  parameter.routed = true;
  return parameter;
}

Parameter bias_of(Parameter parameter) {
  if (parameter.kind != ParameterKind::gain) parameter.cols = 1;
  if (parameter.shard_axis == ShardAxis::cols) parameter.shard_axis = ShardAxis::none;
  parameter.kind = ParameterKind::bias;
  parameter.init_mean = parameter.init_deviation = 0;
  parameter.decays = false;
  return parameter;
}

// Blocks that write into the residual stream start smaller, so that its variance does not grow with depth.
float output_deviation(const ModelSpec& spec, int layer) {
  const bool is_normalised = spec.layers[layer].norm_placement != NormPlacement::pre;
  return is_normalised ? kDeviation : kDeviation / std::sqrt(2.0F * spec.layers.size());
}

}  // namespace

std::string Parameter::name() const {
  constexpr const char* kNames[] = {"embedding",
                                    "positions",
                                    "attention_norm",
                                    "qkv",
                                    "q_norm",
                                    "k_norm",
                                    "sinks",
                                    "attention_out",
                                    "feed_forward_norm",
                                    "router",
                                    "gate_up",
                                    "down",
                                    "final_norm",
                                    "head",
                                    "attention_post_norm",
                                    "feed_forward_post_norm",
                                    "delta_in",
                                    "delta_gates",
                                    "delta_filter",
                                    "delta_log_rates",
                                    "delta_step_biases",
                                    "delta_norm",
                                    "delta_out",
                                    "shared_gate_up",
                                    "shared_down",
                                    "shared_gate",
                                    "shared_post_norm",
                                    "router_norm",
                                    "experts_norm",
                                    "expert_scales",
                                    "experts_post_norm",
                                    "layer_embeddings",
                                    "layer_projections",
                                    "layer_inputs_norm",
                                    "layer_input_gate",
                                    "layer_input_out",
                                    "layer_input_post_norm",
                                    "result_scale",
                                    "state_norm",
                                    "feature_projection",
                                    "feature_norm",
                                    "token_norm",
                                    "markov_embedding",
                                    "markov_head"};
  static_assert(std::size(kNames) == static_cast<size_t>(Role::markov_head) + 1);
  return fmt::format("{}{}{}", layer == kNoLayer ? "" : fmt::format("layers.{}.", layer),
                     kNames[static_cast<int>(role)], kind == ParameterKind::bias ? ".bias" : "");
}

ParameterTable::ParameterTable(const ModelSpec& spec) {
  validate(spec);
  if (spec.drafter) {
    add_drafter(spec);
    return;
  }
  add(table(Role::embedding, kNoLayer, spec.vocabulary, spec.hidden));
  if (spec.learned_positions) add(table(Role::positions, kNoLayer, spec.context, spec.hidden));
  if (const int64_t width = std::ssize(spec.layers) * spec.layer_input_width; width > 0) {
    add(table(Role::layer_embeddings, kNoLayer, spec.vocabulary, width));
    add(projection(Role::layer_projections, kNoLayer, {width}, spec.hidden, ShardAxis::none, kDeviation));
    add(gain(Role::layer_inputs_norm, kNoLayer, spec.layer_input_width, spec.gain_offset()));
  }
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) add_layer(layer, spec);
  add_norm(Role::final_norm, kNoLayer, spec);
  if (spec.tied_head) {
    indices_[{Role::head, kNoLayer, false}] = index_of(Role::embedding);
  } else {
    add(table(Role::head, kNoLayer, spec.vocabulary, spec.hidden));
  }
}

// Its heads count as projections, since their rounding can cost a draft but never change a reply.
void ParameterTable::add_drafter(const ModelSpec& spec) {
  const DrafterSpec& drafter = *spec.drafter;
  const auto add_projection = [&](Role role, int64_t outputs, int64_t inputs) {
    add(projection(role, kNoLayer, {outputs}, inputs, ShardAxis::none, kDeviation));
  };
  const int64_t states = drafter.tap_count() * drafter.state_width;
  const bool is_mtp = std::holds_alternative<MtpDrafting>(drafter.kind);
  if (drafter.has_embedding) add(table(Role::embedding, kNoLayer, spec.vocabulary, spec.hidden));
  if (const EagleDrafting* eagle = drafter.eagle()) {
    for (int tap = 0; eagle->norms_each_state && tap < drafter.tap_count(); ++tap)
      add(gain(Role::state_norm, tap, drafter.state_width, spec.gain_offset()));
    if (eagle->norms_joined_states) add(gain(Role::state_norm, kNoLayer, states, spec.gain_offset()));
  }
  if (is_mtp) add_norm(Role::token_norm, kNoLayer, spec);
  add_projection(Role::feature_projection, spec.hidden, is_mtp ? 2 * spec.hidden : states);
  add_norm(Role::feature_norm, kNoLayer, spec);
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) add_layer(layer, spec);
  add_norm(Role::final_norm, kNoLayer, spec);
  if (drafter.has_head) add_projection(Role::head, drafter.head_rows, spec.hidden);
  if (const BlockDrafting* block = drafter.block(); block != nullptr && block->markov_rank > 0) {
    add(table(Role::markov_embedding, kNoLayer, spec.vocabulary, block->markov_rank));
    add_projection(Role::markov_head, drafter.head_rows, block->markov_rank);
  }
}

void ParameterTable::add_layer(int index, const ModelSpec& spec) {
  const LayerSpec& layer = spec.layers[index];
  const bool has_post_norms = layer.norm_placement == NormPlacement::both;
  add_norm(Role::attention_norm, index, spec);
  std::visit([&](const auto& mixer) { add_mixer(index, spec, mixer); }, layer.mixer);
  if (has_post_norms) add_norm(Role::attention_post_norm, index, spec);

  add_norm(Role::feed_forward_norm, index, spec);
  if (layer.feed_forward.shared) add_shared_expert(index, spec);
  add_feed_forward(index, spec);
  if (has_post_norms) add_norm(Role::feed_forward_post_norm, index, spec);

  if (const int64_t width = spec.layer_input_width; width > 0) {
    add(projection(Role::layer_input_gate, index, {width}, spec.hidden, ShardAxis::none, kDeviation));
    add(projection(Role::layer_input_out, index, {spec.hidden}, width, ShardAxis::none, kDeviation));
    add_norm(Role::layer_input_post_norm, index, spec);
  }
  if (layer.scales_result) add(coefficients(Role::result_scale, index, {1}, 1, ShardAxis::none, 1));
}

void ParameterTable::add_mixer(int index, const ModelSpec& spec, const AttentionSpec& attention) {
  const int64_t q_width = attention.heads * attention.head_dim;
  const int64_t kv_width = attention.kv_heads * attention.head_dim;
  std::vector outputs = {attention.output_gate ? 2 * q_width : q_width};
  if (!attention.kv_source) outputs.insert(outputs.end(), attention.keys_are_values ? 1 : 2, kv_width);
  const int64_t inputs = (spec.drafter && spec.drafter->eagle() != nullptr ? 2 : 1) * spec.hidden;
  add(projection(Role::qkv, index, outputs, inputs, ShardAxis::rows, kDeviation), attention.qkv_bias);
  if (attention.qk_norm != QkNorm::none) {
    const bool per_head = attention.qk_norm == QkNorm::per_head;
    add(gain(Role::q_norm, index, per_head ? attention.head_dim : q_width, spec.gain_offset()));
    if (!attention.kv_source)
      add(gain(Role::k_norm, index, per_head ? attention.head_dim : kv_width, spec.gain_offset()));
  }
  if (attention.sinks) add(coefficients(Role::sinks, index, {1}, attention.heads, ShardAxis::cols, 0));
  add(projection(Role::attention_out, index, {spec.hidden}, q_width, ShardAxis::cols,
                 output_deviation(spec, index)),
      attention.out_bias);
}

// As in Mamba, rates start between about 1 and 16 and steps between 0.001 and 0.1, evenly in their
// logarithms. The heads then remember from a few tokens to a few hundred.
void ParameterTable::add_mixer(int index, const ModelSpec& spec, const DeltaNetSpec& net) {
  const int64_t keys = net.key_heads * net.key_dim;
  const int64_t values = net.value_heads * net.value_dim;
  const auto stacked = [&](Role role, const std::vector<int64_t>& outputs) {
    const std::vector whole = {std::reduce(outputs.begin(), outputs.end())};
    return projection(role, index, net.interleaved ? whole : outputs, spec.hidden, ShardAxis::rows,
                      kDeviation);
  };
  add(stacked(Role::delta_in, {keys, keys, values, values}));
  Parameter gates = stacked(Role::delta_gates, {net.value_heads, net.value_heads});
  gates.kind = ParameterKind::table;
  add(gates);
  add(coefficients(Role::delta_filter, index, {keys, keys, values}, net.taps, ShardAxis::rows, 0, 0.3F));
  add(coefficients(Role::delta_log_rates, index, {1}, net.value_heads, ShardAxis::cols, 1.4F, 0.8F));
  add(coefficients(Role::delta_step_biases, index, {1}, net.value_heads, ShardAxis::cols, -4.6F, 1.3F));
  add(gain(Role::delta_norm, index, net.value_dim, 0));
  add(projection(Role::delta_out, index, {spec.hidden}, values, ShardAxis::cols,
                 output_deviation(spec, index)));
}

void ParameterTable::add_feed_forward(int index, const ModelSpec& spec) {
  const FeedForwardSpec& feed_forward = spec.layers[index].feed_forward;
  const auto& router = feed_forward.router;
  const std::vector gate_up(feed_forward.activation == Activation::glu ? 2 : 1, feed_forward.intermediate);
  if (router) add(table(Role::router, index, router->experts, spec.hidden), router->bias);
  add(for_each_expert(projection(Role::gate_up, index, gate_up, spec.hidden, ShardAxis::rows, kDeviation),
                      router),
      feed_forward.bias);
  add(for_each_expert(projection(Role::down, index, {spec.hidden}, feed_forward.intermediate, ShardAxis::cols,
                                 output_deviation(spec, index)),
                      router),
      feed_forward.bias);
}

void ParameterTable::add_shared_expert(int index, const ModelSpec& spec) {
  const FeedForwardSpec& feed_forward = spec.layers[index].feed_forward;
  const auto [width, join] = *feed_forward.shared;
  add(projection(Role::shared_gate_up, index, {width, width}, spec.hidden, ShardAxis::rows, kDeviation));
  add(projection(Role::shared_down, index, {spec.hidden}, width, ShardAxis::cols,
                 output_deviation(spec, index)));
  if (join == SharedExpertSpec::Join::gated) return add(table(Role::shared_gate, index, 1, spec.hidden));
  for (const Role role :
       {Role::shared_post_norm, Role::router_norm, Role::experts_norm, Role::experts_post_norm})
    add_norm(role, index, spec);
  add(coefficients(Role::expert_scales, index, {feed_forward.router->experts}, 1, ShardAxis::none, 1));
}

void ParameterTable::add_norm(Role role, int layer, const ModelSpec& spec) {
  if (spec.norm_kind == NormKind::bare_layer) return;
  add(gain(role, layer, spec.hidden, spec.gain_offset()), spec.norm_kind == NormKind::layer);
}

void ParameterTable::add(const Parameter& parameter, bool with_bias) {
  count_ = checked_sum({count_, checked_product({parameter.rows, parameter.cols})});
  indices_[{parameter.role, parameter.layer, parameter.kind == ParameterKind::bias}] = size();
  parameters_.push_back(parameter);
  if (with_bias) add(bias_of(parameter));
}

std::optional<int> ParameterTable::find(Role role, int layer, bool bias) const {
  const auto found = indices_.find({role, layer, bias});
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

void initial_row(const Parameter& parameter, uint64_t seed, int64_t row, float* values) {
  const Random random = Random(seed).fork(static_cast<int>(parameter.role)).fork(parameter.layer).fork(row);
  for (int64_t col = 0; col < parameter.cols; ++col)
    values[col] = parameter.init_mean + parameter.init_deviation * random.bell(col);
}

}  // namespace tonic
