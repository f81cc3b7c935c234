#include "model/adapter/bank.h"

#include <algorithm>
#include <unordered_map>

#include "core/sizes.h"
#include "model/decoder.h"

namespace tonic {

AdapterBank::AdapterBank(const Model& base, int adapters, std::span<const LoraSpec> shapes)
    : base_(base), adapters_(adapters), pool_(base.backend()) {
  constexpr int64_t kAlignedWidth = 16;  // Zeros after a pair's own columns change no sum.
  const int64_t slots = adapters + 1;
  const auto stack = [&](int64_t rows, int64_t cols) {
    return pool_.add_packed(base.format().activations, slots * rows, cols, slots);
  };
  for (int index = 0; index < base.parameters().size(); ++index) {
    int64_t width = 0;
    for (const LoraSpec& lora : shapes)
      width = std::max(width, round_up(lora.width(base.parameters()[index]), kAlignedWidth));
    const Cut& cut = base.cut(index);
    if (width > 0)
      stacks_[index] = {stack(width, cut.cols.count), stack(width, width), stack(cut.rows(), width)};
  }
}

bool AdapterBank::has_room_for(const LoraSpec& lora) const {
  for (int index = 0; index < base_.parameters().size(); ++index) {
    const auto found = stacks_.find(index);
    if (lora.width(base_.parameters()[index]) > (found == stacks_.end() ? 0 : found->second.b.cols))
      return false;
  }
  return true;
}

AdapterBank::Contents AdapterBank::contents_of(const LoraSpec& lora, const FactorReader& read) const {
  const DType dtype = base_.format().activations;
  const auto padded = [&](std::span<const float> values, int64_t cols, int64_t all_rows, int64_t all_cols) {
    std::vector<std::byte> bytes(all_rows * all_cols * size_of(dtype));
    for (int64_t row = 0; row * cols < std::ssize(values); ++row)
      convert(&values[row * cols], DType::f32, &bytes[row * all_cols * size_of(dtype)], dtype, cols);
    return bytes;
  };

  Contents contents;
  for (const auto& [index, stack] : stacks_) {
    const Parameter& parameter = base_.parameters()[index];
    const int64_t room = stack.b.cols;
    std::vector<float> scale(room * room);
    for (int64_t row = 0; row < lora.width(parameter); ++row)
      scale[row * (room + 1)] =
          static_cast<float>(lora.blocks(parameter)[row / lora.block_width(parameter)].scale);
    contents[index] = {padded({}, 1, room, parameter.cols), padded(scale, room, room, room),
                       padded({}, 1, parameter.rows, room)};
  }
  for (int index = 0; const TrainedTensor& factor : trained_tensors(base_.parameters(), lora)) {
    std::vector<float> values(factor.rows * factor.cols);
    read(index++, 0, factor.rows, values.data());
    const int64_t room = stacks_.at(factor.parameter).b.cols;
    if (factor.kind == TrainedTensor::lora_a) {
      contents[factor.parameter].a = padded(values, factor.cols, room, factor.cols);
    } else {
      contents[factor.parameter].b = padded(values, factor.cols, factor.rows, room);
    }
  }
  return contents;
}

// Under tensor parallelism, A is cut as the projection's inputs are, and B as its outputs.
void AdapterBank::upload(int slot, const Contents& contents) const {
  const auto upload_slot = [&](const Tensor& stack, const Cut& cut, int64_t rows,
                               const std::vector<std::byte>& bytes) {
    Cut stacked{.cols = cut.cols, .whole_cols = cut.whole_cols};
    for (int64_t first = 0; first <= adapters_ * rows; first += rows) {
      for (const Cut::Run& run : cut.row_runs) stacked.row_runs.push_back({first + run.first, run.count});
    }
    stacked.upload(base_.backend(), stack, slot * rows, rows, bytes.data());
  };
  for (const auto& [index, factors] : contents) {
    const LoraWeights& stack = stacks_.at(index);
    const Cut& cut = base_.cut(index);
    const int64_t room = stack.b.cols;
    upload_slot(stack.a, {{{0, room}}, cut.cols, cut.whole_cols}, room, factors.a);
    upload_slot(stack.scale, Cut::whole(room, room), room, factors.scale);
    upload_slot(stack.b, {cut.row_runs, {0, room}, room}, base_.parameters()[index].rows, factors.b);
  }
}

// The adapter's GEMMs go before any quantization of their input, which then stays next to the projection.
Program AdapterBank::adapting(Program program, const Tensor& offsets) const {
  std::unordered_map<const Storage*, const LoraWeights*> by_weight;
  for (const auto& [index, stack] : stacks_) by_weight[base_.weight(index).values.storage.get()] = &stack;

  const std::vector<Op> ops = program.take_ops();
  for (size_t index = 0; index < ops.size(); ++index) {
    const auto* quantize = std::get_if<Quantize>(&ops[index]);
    const auto* linear = std::get_if<Linear>(&ops[index + (quantize != nullptr ? 1 : 0)]);
    const auto found = linear != nullptr ? by_weight.find(linear->weight.storage.get()) : by_weight.end();
    if (found == by_weight.end()) {
      program.emit(ops[index]);
      continue;
    }
    const Tensor adaptation =
        emit_lora(program, *found->second, quantize != nullptr ? quantize->x : Tensor(linear->x), offsets);
    if (quantize != nullptr) program.emit(ops[index++]);
    Linear own = *linear;
    own.out = program.temporary_like(linear->out);
    program.emit(Add{program.emit(own).out, adaptation, linear->out});
  }
  return program;
}

}  // namespace tonic
