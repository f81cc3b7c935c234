#pragma once

// What the decoder's blocks are written in: each call emits one op, and returns its result.

#include "model/decoder.h"
#include "model/tensor_parallel.h"

namespace tonic {

class Emitter {
 public:
  Emitter(Program& program, const Model& model) : program_(program), model_(model), spec_(model.spec()) {}

 protected:
  Tensor project(const Tensor& x, Role role, int layer, const Tensor& offsets = {}) {
    return emit_linear(program_, model_, x, role, layer, offsets);
  }

  Tensor normalised(const Tensor& x, Role role, int layer) {
    const Norm norm{.x = x,
                    .gain = model_.values(role, layer),
                    .bias = model_.bias(role, layer),
                    .out = program_.temporary_like(x),
                    .eps = static_cast<float>(spec_.norm_eps),
                    .centered = spec_.is_centered(),
                    .gain_offset = spec_.gain_offset()};
    return program_.emit(norm).out;
  }

  Tensor sum(const Tensor& a, const Tensor& b) {
    return program_.emit(Add{a, b, program_.temporary_like(a)}).out;
  }

  Tensor scaled(const Tensor& x, double factor) {
    return factor == 1 ? x
                       : program_.emit(Scale{x, program_.temporary_like(x), static_cast<float>(factor)}).out;
  }

  // By a parameter that has one number, or with offsets one for each expert.
  Tensor scaled(const Tensor& x, Role role, int layer, const Tensor& offsets = {}) {
    const Scale scale{
        .x = x, .out = program_.temporary_like(x), .weights = model_.values(role, layer), .offsets = offsets};
    return program_.emit(scale).out;
  }

  Tensor gated(const Tensor& x, const Tensor& gates) {
    return program_.emit(Scale{.x = x, .out = program_.temporary_like(x), .gates = gates}).out;
  }

  // The columns of `a`, and then any of `b`, which land end to end.
  Tensor spliced(const Tensor& a, Splice::Columns of_a, const Tensor& b = {}, Splice::Columns of_b = {}) {
    of_b.to = of_a.runs * of_a.width;
    return program_.emit(Splice{a, of_a, b, of_b, activations(a.rows, of_b.to + of_b.width)}).out;
  }

  // Under tensor parallelism, a projection that is cut by its inputs gives this rank's share of its output.
  Tensor summed_over_ranks(const Tensor& share) {
    return emit_rank_sum(program_, model_.format().tensor_parallel, share);
  }

  Tensor activations(int64_t rows, int64_t cols) {
    return program_.temporary(model_.format().activations, rows, cols);
  }
  Tensor wide(int64_t rows, int64_t cols) {
    return program_.temporary(wide_type(model_.format().activations), rows, cols);
  }
  Tensor integers(int64_t rows, int64_t cols) { return program_.temporary(DType::i32, rows, cols); }

  // NOLINTBEGIN(*-non-private-member-variables-in-classes)
  Program& program_;
  const Model& model_;
  const ModelSpec& spec_;
  // NOLINTEND(*-non-private-member-variables-in-classes)
};

}  // namespace tonic
