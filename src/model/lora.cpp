#include "model/lora.h"

#include <cmath>

#include "core/random.h"

namespace tonic {

std::vector<int64_t> LoraSpec::blocks(const Parameter& parameter) const {
  const bool is_attention = parameter.role == Role::qkv || parameter.role == Role::attention_out;
  if (parameter.kind != ParameterKind::projection || parameter.routed || !(is_attention || feed_forward))
    return {};
  return by_segment ? parameter.segments : std::vector{parameter.rows};
}

int64_t LoraSpec::count(const ParameterTable& table) const {
  int64_t scalars = 0;
  for (const Parameter& parameter : table) {
    for (const int64_t rows : blocks(parameter)) scalars += rank * (rows + parameter.cols);
  }
  return scalars;
}

std::vector<TrainedTensor> trained_tensors(const ParameterTable& table, const std::optional<LoraSpec>& lora) {
  std::vector<TrainedTensor> tensors;
  for (int index = 0; index < table.size(); ++index) {
    const Parameter& parameter = table[index];
    if (!lora) {
      tensors.push_back({index, TrainedTensor::whole, parameter.name(), parameter.rows, parameter.cols});
    } else if (const int64_t width = lora->width(parameter); width > 0) {
      tensors.push_back({index, TrainedTensor::lora_a, parameter.name() + ".lora_a", width, parameter.cols});
      tensors.push_back({index, TrainedTensor::lora_b, parameter.name() + ".lora_b", parameter.rows, width});
    }
  }
  return tensors;
}

void initial_row(const ParameterTable& table, const TrainedTensor& tensor, uint64_t seed, int64_t row,
                 float* values) {
  if (tensor.kind == TrainedTensor::whole) {
    initial_row(table[tensor.parameter], seed, row, values);
    return;
  }
  const Random random = Random(seed).fork(tensor.parameter).fork(row);
  const float bound = 1 / std::sqrt(static_cast<float>(tensor.cols));
  for (int64_t col = 0; col < tensor.cols; ++col) {
    values[col] = tensor.kind == TrainedTensor::lora_a ? bound * (2 * random.uniform(col) - 1) : 0;
  }
}

}  // namespace tonic
