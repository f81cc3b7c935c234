#include "checkpoint/regrouping.h"

#include <fmt/format.h>

#include "core/error.h"

namespace tonic {
namespace {

// Replaces `whole`, whose rows are the parameter's, by a tensor for each part.
void split(const StoredTensor& whole, const Parameter& parameter, const std::vector<StoredPart>& parts,
           TensorFiles::Tensors& tensors) {
  const size_t row_bytes = whole.bytes.size() / parameter.rows;
  for (const StoredPart& part : parts) {
    StoredTensor& piece = tensors[part.name] = whole;
    piece.shape = part.shape;
    piece.bytes = whole.bytes.substr(part.first_row * row_bytes, part.rows * row_bytes);
  }
}

void unstack_experts(const Parameter& parameter, const std::vector<StoredPart>& parts,
                     TensorFiles::Tensors& tensors) {
  const std::string& first = parts.front().name;
  const std::string name = fmt::format("{}.experts.{}_proj", first.substr(0, first.find(".experts.")),
                                       parameter.role == Role::gate_up ? "gate_up" : "down");
  if (tensors.contains(first) || !tensors.contains(name)) return;
  const StoredTensor stack = tensors.extract(name).mapped();
  const Shape shape = {parameter.experts, parameter.rows / parameter.experts, parameter.cols};
  require(stack.shape == shape, "{} has the shape [{}], but the configuration needs [{}]", stack.origin,
          fmt::join(stack.shape, ", "), fmt::join(shape, ", "));
  split(stack, parameter, parts, tensors);
}

// transformers joins the three filters as it loads them, and saves the result in equal thirds.
void recut_filter(const Parameter& parameter, const std::vector<StoredPart>& parts, TensorFiles& files,
                  TensorFiles::Tensors& tensors) {
  const std::string module = parts.front().module();
  std::vector<std::string> names = {module.substr(0, module.rfind('.')) + ".conv1d.weight"};
  for (const StoredPart& part : parts) names.push_back(part.name);
  StoredTensor whole{};
  std::string bytes;
  int64_t rows = 0;
  for (const std::string& name : names) {
    const auto piece = tensors.extract(name);
    if (!piece) continue;
    const Shape& shape = piece.mapped().shape;
    require(shape.size() == 3 && shape[1] == 1 && shape[2] == parameter.cols &&
                (rows == 0 || piece.mapped().type == whole.type),
            "{} is not a part of a filter of {} taps", piece.mapped().origin, parameter.cols);
    whole = piece.mapped();
    bytes += whole.bytes;
    rows += shape[0];
  }
  if (rows == 0) return;
  require(rows == parameter.rows, "{} and its fellows have {} channels, but the configuration needs {}",
          whole.origin, rows, parameter.rows);
  whole.bytes = files.hold(std::move(bytes));
  split(whole, parameter, parts, tensors);
}

}  // namespace

void regroup_tensors(TensorFiles& files, const ModelConfig& config) {
  TensorFiles::Tensors tensors = files.tensors();
  for (const Parameter& parameter : ParameterTable(config.spec)) {
    const bool is_filter = parameter.role == Role::delta_filter;
    if (!is_filter && !(parameter.routed && parameter.kind == ParameterKind::projection)) continue;
    const std::vector<StoredPart> parts = config.family->parts(parameter, config.spec);
    if (parts.size() == 1) continue;
    is_filter ? recut_filter(parameter, parts, files, tensors) : unstack_experts(parameter, parts, tensors);
  }
  files.replace_tensors(std::move(tensors));
}

}  // namespace tonic
