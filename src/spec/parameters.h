#pragma once

// The one list of a model's tensors, for initialisation, import, export, quantization and the optimizer.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "spec/model_spec.h"

namespace tonic {

// A role's number seeds its initial values, so new ones go at the end.
enum class Role : uint8_t {
  embedding,
  positions,
  attention_norm,
  qkv,
  q_norm,
  k_norm,
  sinks,
  attention_out,
  feed_forward_norm,
  router,
  gate_up,  // Only `up`, where the activation has no gate.
  down,
  final_norm,
  head,

  // Where a block has a norm on both sides.
  attention_post_norm,
  feed_forward_post_norm,

  // A DeltaNet's.
  delta_in,     // Queries, keys, values and output gates.
  delta_gates,  // The strength of each head's write, and its step.
  delta_filter,
  delta_log_rates,
  delta_step_biases,
  delta_norm,
  delta_out,

  // Beside experts. The first two are any shared expert's, and the rest depend on its Join.
  shared_gate_up,
  shared_down,
  shared_gate,
  shared_post_norm,
  router_norm,
  experts_norm,
  expert_scales,
  experts_post_norm,

  // For layers' own inputs. The first three make them all.
  layer_embeddings,
  layer_projections,
  layer_inputs_norm,
  layer_input_gate,
  layer_input_out,
  layer_input_post_norm,

  result_scale,

  // A drafter's.
  state_norm,          // Of the target's states: of all of them, or with a layer's number of that one.
  feature_projection,  // Takes the states to features, or in MTP an embedding and the features to the layer.
  feature_norm,
  token_norm,
  markov_embedding,
  markov_head,
};

enum class ParameterKind : uint8_t {
  table,         // A matrix that FP8 leaves alone: embeddings, the head, a router, a few gates.
  projection,    // [outputs, inputs]; FP8 in a quantized model.
  gain,          // [1, width] of a norm.
  bias,          // Starts at zero. A norm's is [1, width], and a matrix's has a row for each of its rows.
  coefficients,  // Any other few numbers: sinks, a convolution's taps, rates and scales.
};

// The axis along which tensor parallelism may cut the parameter.
enum class ShardAxis : uint8_t { none, rows, cols };

constexpr int kNoLayer = -1;

struct Parameter {
  Role role;
  int layer;
  ParameterKind kind;
  int64_t rows;
  int64_t cols;
  std::vector<int64_t> segments;  // Rows of each stacked part: q, k, v or gate, up. Otherwise just one.
  ShardAxis shard_axis;
  float init_deviation;
  bool decays;
  float init_mean = 0;

  // Experts are stacked, each with all of its segments.
  int64_t experts = 1;
  int64_t active_experts = 1;
  bool routed = false;

  int64_t count() const { return rows * cols; }
  int64_t active_count() const { return count() / experts * active_experts; }  // What one token uses.
  std::string name() const;                                                    // "layers.3.qkv.bias"
};

// Parameters in the order that the forward pass uses them. A tied head is not listed: it is the embedding.
class ParameterTable {
 public:
  explicit ParameterTable(const ModelSpec& spec);

  int size() const { return static_cast<int>(parameters_.size()); }
  const Parameter& operator[](int index) const { return parameters_[index]; }
  auto begin() const { return parameters_.begin(); }
  auto end() const { return parameters_.end(); }

  // A role's matrix, gain or coefficients, or its bias, if the model has that.
  std::optional<int> find(Role role, int layer = kNoLayer, bool bias = false) const;
  int index_of(Role role, int layer = kNoLayer) const { return find(role, layer).value(); }

  // Scalars in the whole model.
  int64_t count() const { return count_; }

 private:
  void add(const Parameter& parameter, bool with_bias = false);
  void add_norm(Role role, int layer, const ModelSpec& spec);
  void add_drafter(const ModelSpec& spec);
  void add_layer(int index, const ModelSpec& spec);
  void add_mixer(int index, const ModelSpec& spec, const AttentionSpec& attention);
  void add_mixer(int index, const ModelSpec& spec, const DeltaNetSpec& net);
  void add_feed_forward(int index, const ModelSpec& spec);
  void add_shared_expert(int index, const ModelSpec& spec);

  std::vector<Parameter> parameters_;
  std::map<std::tuple<Role, int, bool>, int> indices_;
  int64_t count_ = 0;
};

// Writes one row of a parameter's initial value, which depends on the seed alone, not on the device.
void initial_row(const Parameter& parameter, uint64_t seed, int64_t row, float* values);

}  // namespace tonic
