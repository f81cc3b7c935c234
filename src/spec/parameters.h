#pragma once

// The one list of a model's tensors. Initialisation, import, export, quantization and the optimizer all read
// it.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "spec/model_spec.h"

namespace tonic {

enum class Role : uint8_t {
  embedding,
  attention_norm,
  qkv,
  q_norm,
  k_norm,
  attention_out,
  feed_forward_norm,
  gate_up,
  down,
  final_norm,
  head,
};

enum class ParameterKind : uint8_t {
  table,       // [vocabulary, hidden]; never quantized
  projection,  // [outputs, inputs]; FP8 in a quantized model
  gain,        // [1, width] of a norm; starts at one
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
  std::vector<int64_t> segments;  // Rows of each stacked part: q, k, v or gate, up. Otherwise just `rows`.
  ShardAxis shard_axis;
  float init_deviation;
  bool decays;

  int64_t count() const { return rows * cols; }
  std::string name() const;  // "layers.3.qkv"
};

// Parameters in the order that the forward pass uses them. A tied head is not listed: it is the embedding.
class ParameterTable {
 public:
  explicit ParameterTable(const ModelSpec& spec);

  int size() const { return static_cast<int>(parameters_.size()); }
  const Parameter& operator[](int index) const { return parameters_[index]; }
  auto begin() const { return parameters_.begin(); }
  auto end() const { return parameters_.end(); }

  int index_of(Role role, int layer = kNoLayer) const { return indices_.at({role, layer}); }

  // Scalars in the whole model.
  int64_t count() const { return count_; }

 private:
  void add(Parameter parameter);

  std::vector<Parameter> parameters_;
  std::map<std::pair<Role, int>, int> indices_;
  int64_t count_ = 0;
};

// Writes one row of a parameter's initial value, which depends on the seed alone, not on the device.
void initial_row(const Parameter& parameter, uint64_t seed, int64_t row, float* values);

}  // namespace tonic
