#include "model/adapter/token_rows.h"

namespace tonic {
namespace {

// gradient += transpose(picked) x, of which the rows past the gradient's own are padding.
void add_picked(Program& program, const Tensor& picked, const Tensor& x, const Tensor& gradient) {
  const Tensor padded = program.temporary(wide_type(x.dtype), picked.cols, x.cols);
  program.emit(LinearWeightGrad{.d_out = picked, .x = x, .d_weight = padded, .overwrites = true});
  Tensor addend = padded.slice(0, gradient.rows);
  if (addend.dtype != gradient.dtype)
    addend = program.emit(Convert{addend, program.temporary_like(gradient)}).out;
  program.emit(Add{gradient, addend, gradient});
}

}  // namespace

void narrow_to_token_rows(Program& program, const TokenRows& rows, const Tensor& stand_in,
                          const Tensor& gradient) {
  const Tensor& selector = rows.selector;
  const auto picked_of = [&](const Tensor& x) { return program.temporary(x.dtype, x.rows, selector.cols); };
  for (const Op& op : program.take_ops()) {
    const auto* lookup = std::get_if<GatherGrad>(&op);
    const auto* head = std::get_if<LinearWeightGrad>(&op);
    if (lookup != nullptr && lookup->d_table.storage == stand_in.storage) {
      const Gather one_hot{.table = selector, .indices = lookup->indices, .out = picked_of(lookup->d_out)};
      add_picked(program, program.emit(one_hot).out, lookup->d_out, gradient);
    } else if (head != nullptr && head->d_weight.storage == stand_in.storage) {
      const LinearInputGrad columns{.d_out = head->d_out, .weight = selector, .d_x = picked_of(head->d_out)};
      add_picked(program, program.emit(columns).d_x, head->x, gradient);
    } else {
      program.emit(op);
    }
  }
}

Program placing_token_rows(const Model& model, Program update) {
  for (const TrainedTensor& tensor : model.trained()) {
    if (tensor.kind != TrainedTensor::token_rows) continue;
    const Weight& weight = model.weight(tensor.parameter);
    const Tensor& table = weight.shard ? weight.shard->values : weight.values;
    const int64_t first_held = weight.shard ? weight.shard->bounds[model.format().sharding.ranks->rank()] : 0;
    const std::vector<int32_t>& ids = weight.tokens->ids;

    // Consecutive tokens go in one copy.
    for (int64_t first = 0, count = 1; first < std::ssize(ids); first += count) {
      const int64_t row = ids[first] - first_held;
      count = 1;
      if (row < 0 || row >= table.rows) continue;
      while (first + count < std::ssize(ids) && ids[first + count] == ids[first] + count &&
             row + count < table.rows)
        ++count;
      update.emit(Convert{weight.tokens->values.slice(first, count), table.slice(row, count)});
    }
  }
  return update;
}

}  // namespace tonic
