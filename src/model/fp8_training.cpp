#include "model/fp8_training.h"

#include <algorithm>

#include "core/error.h"

namespace tonic {

Fp8Training::Fp8Training(Pool& pool, const Model& model)
    : model_(model), guesses_(pool.add(DType::f32, model.parameters().size(), 3)) {
  require(!model.format().lora, "--dtype fp8 trains whole matrices, so it does not go with --lora");
  require(std::ranges::any_of(model.parameters(), takes),
          "--dtype fp8 needs projections whose sides are multiples of {}, and this model has none", kFp8Side);
}

bool Fp8Training::takes(const Parameter& parameter) {
  const auto suits = [](int64_t side) { return side % kFp8Side == 0; };
  return parameter.kind == ParameterKind::projection && !parameter.routed && suits(parameter.cols) &&
         std::ranges::all_of(parameter.segments, suits);
}

void Fp8Training::rewrite(Program& program) const {
  struct Projection {
    Tensor guesses;
    Cast input;  // Its transpose is all that the backward pass keeps of the input.
  };
  std::unordered_map<const Storage*, Projection> projections;  // By their weights.
  for (int index = 0; index < model_.parameters().size(); ++index) {
    if (takes(model_.parameters()[index]))
      projections[model_.weight(index).values.storage.get()].guesses = guesses_.slice(index, 1);
  }

  // Each cast is made both ways, since an FP8 GEMM reads only along rows. What goes unread is dropped later.
  Projection* projection = nullptr;
  const auto cast = [&](const Tensor& x, int guess) {
    return program.emit(Cast{.x = x,
                             .out = program.temporary(DType::fp8, x.rows, x.cols),
                             .transposed = program.temporary(DType::fp8, x.cols, x.rows),
                             .scale = program.temporary(DType::f32, 1, 1),
                             .guess = projection->guesses.view(guess, 1, 1)});
  };
  const auto turn_to = [&](const Tensor& weight) {
    const auto found = projections.find(weight.storage.get());
    projection = found != projections.end() ? &found->second : nullptr;
    return projection != nullptr;
  };

  Cast d_out;  // A weight's gradient follows its input's, and shares this with it.
  for (const Op& op : program.take_ops()) {
    if (const auto* forward = std::get_if<Linear>(&op); forward != nullptr && turn_to(forward->weight)) {
      const Cast& x = projection->input = cast(forward->x, 0);
      const Cast weight = cast(forward->weight, 1);
      program.emit(Fp8Gemm{x.out, x.scale, weight.out, weight.scale, forward->bias, {}, forward->out});
    } else if (const auto* back = std::get_if<LinearInputGrad>(&op);
               back != nullptr && turn_to(back->weight)) {
      d_out = cast(back->d_out, 2);
      const Cast weight = cast(back->weight, 1);
      program.emit(
          Fp8Gemm{d_out.out, d_out.scale, weight.transposed, weight.scale, {}, back->addend, back->d_x});
    } else if (const auto* own = std::get_if<LinearWeightGrad>(&op);
               own != nullptr && projection != nullptr) {
      const Cast& x = projection->input;
      program.emit(
          Fp8Gemm{d_out.transposed, d_out.scale, x.transposed, x.scale, {}, own->d_weight, own->d_weight});
    } else {
      program.emit(op);
    }
  }
}

}  // namespace tonic
