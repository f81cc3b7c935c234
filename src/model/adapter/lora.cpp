#include "model/adapter/lora.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"

namespace tonic {

std::vector<LoraBlock> LoraSpec::blocks(const Parameter& parameter) const {
  if (parameter.kind != ParameterKind::projection || parameter.routed) return {};
  if (chosen) {
    const auto found = chosen->find(parameter.name());
    return found == chosen->end() ? std::vector<LoraBlock>() : found->second;
  }
  std::vector<LoraBlock> all;
  all.reserve(parameter.segments.size());
  for (const int64_t rows : parameter.segments)
    all.push_back({rows, rank, alpha / static_cast<double>(rank)});
  return all;
}

int64_t LoraSpec::block_width(const Parameter& parameter) const {
  int64_t widest = 0;
  for (const LoraBlock& block : blocks(parameter)) widest = std::max(widest, block.rank);
  return widest;
}

int64_t LoraSpec::count(const ParameterTable& table) const {
  int64_t scalars = 0;
  for (const Parameter& parameter : table) {
    const std::string name = parameter.name();
    if (whole.contains(name)) scalars += parameter.count();
    if (tokens.contains(name)) scalars += std::ssize(tokens.at(name)) * parameter.cols;
    for (const LoraBlock& block : blocks(parameter)) scalars += block.rank * (block.rows + parameter.cols);
  }
  return scalars;
}

std::vector<TrainedTensor> trained_tensors(const ParameterTable& table, const std::optional<LoraSpec>& lora) {
  std::vector<TrainedTensor> tensors;
  for (int index = 0; index < table.size(); ++index) {
    const Parameter& parameter = table[index];
    const std::string name = parameter.name();
    if (!lora || lora->whole.contains(name)) {
      tensors.push_back({index, TrainedTensor::whole, name, parameter.rows, parameter.cols});
    } else if (lora->tokens.contains(name)) {
      tensors.push_back({index, TrainedTensor::token_rows, name + ".token_rows",
                         std::ssize(lora->tokens.at(name)), parameter.cols});
    } else if (const int64_t width = lora->width(parameter); width > 0) {
      tensors.push_back({index, TrainedTensor::lora_a, name + ".lora_a", width, parameter.cols});
      tensors.push_back({index, TrainedTensor::lora_b, name + ".lora_b", parameter.rows, width});
    }
  }
  return tensors;
}

void initial_row(const LoraSpec& lora, const Parameter& parameter, const TrainedTensor& factor, uint64_t seed,
                 int64_t row, float* values) {
  std::fill_n(values, factor.cols, 0.0F);
  if (factor.kind != TrainedTensor::lora_a) return;
  const int64_t width = lora.block_width(parameter);
  if (row % width >= lora.blocks(parameter)[row / width].rank) return;
  const Random random = Random(seed).fork(factor.parameter).fork(row);
  const float bound = 1 / std::sqrt(static_cast<float>(factor.cols));
  for (int64_t col = 0; col < factor.cols; ++col) values[col] = bound * (2 * random.uniform(col) - 1);
}

}  // namespace tonic
