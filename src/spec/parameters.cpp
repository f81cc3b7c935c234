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

Parameter row_vector(Role role, int layer, ParameterKind kind, int64_t width) {
  return {.role = role, .layer = layer, .kind = kind, .rows = 1, .cols = width, .segments = {1}};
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
  parameter.init_deviation = 0;
  parameter.decays = false;
  return parameter;
}

}  // namespace

std::string Parameter::name() const {
  constexpr const char* kNames[] = {
      "embedding",     "positions",         "attention_norm", "qkv",     "q_norm", "k_norm",     "sinks",
      "attention_out", "feed_forward_norm", "router",         "gate_up", "down",   "final_norm", "head"};
  return fmt::format("{}{}{}", layer == kNoLayer ? "" : fmt::format("layers.{}.", layer),
                     kNames[static_cast<int>(role)], kind == ParameterKind::bias ? ".bias" : "");
}

ParameterTable::ParameterTable(const ModelSpec& spec) {
  validate(spec);
  add(table(Role::embedding, kNoLayer, spec.vocabulary, spec.hidden));
  if (spec.learned_positions) add(table(Role::positions, kNoLayer, spec.context, spec.hidden));
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) add_layer(layer, spec);
  add_norm(Role::final_norm, kNoLayer, spec);
  if (spec.tied_head) {
    indices_[{Role::head, kNoLayer, false}] = index_of(Role::embedding);
  } else {
    add(table(Role::head, kNoLayer, spec.vocabulary, spec.hidden));
  }
}

void ParameterTable::add_layer(int index, const ModelSpec& spec) {
  const auto& [placement, attention, feed_forward] = spec.layers[index];
  const int64_t q_width = attention.heads * attention.head_dim;
  const int64_t kv_width = attention.kv_heads * attention.head_dim;

  // Blocks that write into the residual stream start smaller, so that its variance does not grow with depth.
  const float output_deviation =
      placement == NormPlacement::pre ? kDeviation / std::sqrt(2.0F * spec.layers.size()) : kDeviation;

  add_norm(Role::attention_norm, index, spec);
  add(projection(Role::qkv, index, {q_width, kv_width, kv_width}, spec.hidden, ShardAxis::rows, kDeviation),
      attention.qkv_bias);
  if (attention.qk_norm != QkNorm::none) {
    const bool per_head = attention.qk_norm == QkNorm::per_head;
    add(row_vector(Role::q_norm, index, ParameterKind::gain, per_head ? attention.head_dim : q_width));
    add(row_vector(Role::k_norm, index, ParameterKind::gain, per_head ? attention.head_dim : kv_width));
  }
  if (attention.sinks) add(row_vector(Role::sinks, index, ParameterKind::sinks, attention.heads));
  add(projection(Role::attention_out, index, {spec.hidden}, q_width, ShardAxis::cols, output_deviation),
      attention.out_bias);

  const auto& router = feed_forward.router;
  const std::vector gate_up(feed_forward.activation == Activation::swiglu ? 2 : 1, feed_forward.intermediate);
  add_norm(Role::feed_forward_norm, index, spec);
  if (router) add(table(Role::router, index, router->experts, spec.hidden), router->bias);
  add(for_each_expert(projection(Role::gate_up, index, gate_up, spec.hidden, ShardAxis::rows, kDeviation),
                      router),
      feed_forward.bias);
  add(for_each_expert(projection(Role::down, index, {spec.hidden}, feed_forward.intermediate, ShardAxis::cols,
                                 output_deviation),
                      router),
      feed_forward.bias);
}

void ParameterTable::add_norm(Role role, int layer, const ModelSpec& spec) {
  if (spec.norm_kind == NormKind::bare_layer) return;
  add(row_vector(role, layer, ParameterKind::gain, spec.hidden), spec.norm_kind == NormKind::layer);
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
  if (parameter.kind == ParameterKind::gain) {
    std::fill_n(values, parameter.cols, 1.0F);
    return;
  }
  const Random random = Random(seed).fork(static_cast<int>(parameter.role)).fork(parameter.layer).fork(row);
  for (int64_t col = 0; col < parameter.cols; ++col)
    values[col] = parameter.init_deviation * random.bell(col);
}

}  // namespace tonic
