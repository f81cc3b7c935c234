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

Parameter table(Role role, const ModelSpec& spec) {
  return {.role = role,
          .layer = kNoLayer,
          .kind = ParameterKind::table,
          .rows = spec.vocabulary,
          .cols = spec.hidden,
          .segments = {spec.vocabulary},
          .shard_axis = ShardAxis::rows,
          .init_deviation = kDeviation,
          .decays = role == Role::head};
}

Parameter gain(Role role, int layer, int64_t width) {
  return {
      .role = role, .layer = layer, .kind = ParameterKind::gain, .rows = 1, .cols = width, .segments = {1}};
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

}  // namespace

std::string Parameter::name() const {
  constexpr const char* kNames[] = {"embedding",     "attention_norm",    "qkv",     "q_norm", "k_norm",
                                    "attention_out", "feed_forward_norm", "gate_up", "down",   "final_norm",
                                    "head"};
  const char* name = kNames[static_cast<int>(role)];
  return layer == kNoLayer ? name : fmt::format("layers.{}.{}", layer, name);
}

ParameterTable::ParameterTable(const ModelSpec& spec) {
  validate(spec);
  const auto layers = static_cast<int>(spec.layers.size());
  add(table(Role::embedding, spec));
  for (int index = 0; index < layers; ++index) {
    const LayerSpec& layer = spec.layers[index];
    const int64_t q_width = layer.attention.heads * layer.attention.head_dim;
    const int64_t kv_width = layer.attention.kv_heads * layer.attention.head_dim;
    const int64_t intermediate = layer.feed_forward.intermediate;

    // Blocks that write straight into the residual stream start smaller, so that its variance does not grow
    // with depth.
    const bool unnormalised_output = layer.norm_placement == NormPlacement::pre;
    const float output_deviation = unnormalised_output ? kDeviation / std::sqrt(2.0F * layers) : kDeviation;

    add(gain(Role::attention_norm, index, spec.hidden));
    add(projection(Role::qkv, index, {q_width, kv_width, kv_width}, spec.hidden, ShardAxis::rows,
                   kDeviation));
    if (layer.attention.qk_norm == QkNorm::whole_projection) {
      add(gain(Role::q_norm, index, q_width));
      add(gain(Role::k_norm, index, kv_width));
    }
    add(projection(Role::attention_out, index, {spec.hidden}, q_width, ShardAxis::cols, output_deviation));
    add(gain(Role::feed_forward_norm, index, spec.hidden));
    add(projection(Role::gate_up, index, {intermediate, intermediate}, spec.hidden, ShardAxis::rows,
                   kDeviation));
    add(projection(Role::down, index, {spec.hidden}, intermediate, ShardAxis::cols, output_deviation));
  }
  add(gain(Role::final_norm, kNoLayer, spec.hidden));
  if (spec.tied_head) {
    indices_[{Role::head, kNoLayer}] = index_of(Role::embedding);
  } else {
    add(table(Role::head, spec));
  }
}

void ParameterTable::add(Parameter parameter) {
  count_ = checked_sum({count_, parameter.count()});
  indices_[{parameter.role, parameter.layer}] = size();
  parameters_.push_back(std::move(parameter));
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
