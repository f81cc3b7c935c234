#include "model/fp8_projections.h"

#include <algorithm>

#include "core/error.h"

namespace tonic {

Fp8Projections::Fp8Projections(Pool& pool, const Model& model)
    : model_(model), guesses_(pool.add(DType::f32, model.parameters().size(), 3)) {
  require(!model.format().lora, "--dtype fp8 trains whole matrices, so it does not go with --lora");
  require(std::ranges::any_of(model.parameters(), [](const Parameter& one) { return takes(one); }),
          "--dtype fp8 needs projections whose sides are multiples of {}, and this model has none", kFp8Side);
}

bool Fp8Projections::takes(const Parameter& parameter) {
  const auto suits = [](int64_t side) { return side % kFp8Side == 0; };
  return parameter.kind == ParameterKind::projection && !parameter.routed && suits(parameter.cols) &&
         std::ranges::all_of(parameter.segments, suits);
}

bool Fp8Projections::takes(Role role, int layer) const {
  return takes(model_.parameters()[model_.parameters().index_of(role, layer)]);
}

Tensor Fp8Projections::emit(Program& program, const Tensor& x, Role role, int layer,
                            std::optional<GluShape> glu) const {
  const int parameter = model_.parameters().index_of(role, layer);
  const Tensor& weight = model_.weight(parameter).values;
  const auto guess = [&](int which) { return guesses_.view(parameter * guesses_.cols + which, 1, 1); };

  // The transpose is all that the backward pass keeps of the input.
  const Cast input = program.emit(Cast{.x = x,
                                       .glu = glu,
                                       .out = program.temporary(DType::fp8, x.rows, weight.cols),
                                       .transposed = program.temporary(DType::fp8, weight.cols, x.rows),
                                       .scale = program.temporary(DType::f32, 1, 1),
                                       .guess = guess(0)});
  const Cast factor = program.emit(Cast{.x = weight,
                                        .out = program.temporary(DType::fp8, weight.rows, weight.cols),
                                        .scale = program.temporary(DType::f32, 1, 1),
                                        .guess = guess(1)});
  return program
      .emit(Fp8Product{.a = input.out,
                       .a_scale = input.scale,
                       .b = factor.out,
                       .b_scale = factor.scale,
                       .bias = model_.bias(role, layer),
                       .out = program.temporary(x.dtype, x.rows, weight.rows),
                       .gradient_guess = guess(2)})
      .out;
}

}  // namespace tonic
