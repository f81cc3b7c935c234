// The kernels that treat each row alone. With no rows there is nothing to do.

#include "api/call.h"
#include "core/error.h"

namespace tonic::api {
namespace {

// Checks a kernel's first operand, and calls describe(call, first) unless it is empty.
template <class Describe>
tonic_status run_on_rows(std::string_view name, tonic_call* where, std::string_view first_name,
                         const tonic_view& first_view, const Describe& describe) {
  return Call::run(name, where, [&](Call& call) {
    const Operand first(first_name, first_view);
    if (first.activations().count() > 0) describe(call, first);
  });
}

// An optional vector as wide as the rows of x.
Operand along_rows(std::string_view name, const tonic_view& view, DType dtype, const Operand& x) {
  return Operand(name, view).absent_or_shaped(dtype, {x.sizes().back()});
}

float checked_eps(float eps) {
  require(eps >= 0, "eps must not be negative, but is {}", eps);
  return eps;
}

GluShape checked_shape(const tonic_glu_shape& shape) {
  require(shape.limit > 0, "limit must be positive, but is {}", shape.limit);
  return {shape.slope, shape.limit, shape.shift};
}

// A Glu's gate_up and up. The two halves of one projection stay where they are.
std::pair<Tensor, Tensor> gates_and_ups(Call& call, const Operand& gates, const tonic_view& up) {
  const Operand ups = Operand("up", up).like(gates);
  if (const std::optional<Operand> both = gates.joined_with(ups)) return {call.in(*both), {}};
  return {call.in(gates), call.in(ups)};
}

}  // namespace

extern "C" tonic_status tonic_softmax(tonic_call* where, tonic_view x, tonic_view out) {
  return run_on_rows("softmax", where, "x", x, [&](Call& call, const Operand& rows) {
    call.program().emit(Softmax{call.in(rows), call.out(Operand("out", out).like(rows))});
  });
}

extern "C" tonic_status tonic_softmax_grad(tonic_call* where, tonic_view d_out, tonic_view out,
                                           tonic_view d_x) {
  return run_on_rows("softmax_grad", where, "out", out, [&](Call& call, const Operand& rows) {
    call.program().emit(SoftmaxGrad{call.in(Operand("d_out", d_out).like(rows)), call.in(rows),
                                    call.out(Operand("d_x", d_x).like(rows))});
  });
}

extern "C" tonic_status tonic_norm(tonic_call* where, tonic_view x, tonic_view weight, tonic_view bias,
                                   float eps, bool centered, tonic_view out) {
  const std::string_view name = centered ? "layer_norm" : "rms_norm";
  return run_on_rows(name, where, "x", x, [&](Call& call, const Operand& rows) {
    call.program().emit(Norm{.x = call.in(rows),
                             .gain = call.in(along_rows("weight", weight, rows.dtype(), rows)),
                             .bias = call.in(along_rows("bias", bias, rows.dtype(), rows)),
                             .out = call.out(Operand("out", out).like(rows)),
                             .eps = checked_eps(eps),
                             .centered = centered});
  });
}

extern "C" tonic_status tonic_norm_grad(tonic_call* where, tonic_view d_out, tonic_view x, tonic_view weight,
                                        float eps, bool centered, tonic_view d_x, tonic_view d_weight,
                                        tonic_view d_bias) {
  const std::string_view name = centered ? "layer_norm_grad" : "rms_norm_grad";
  return run_on_rows(name, where, "x", x, [&](Call& call, const Operand& rows) {
    call.program().emit(NormGrad{.d_out = call.in(Operand("d_out", d_out).like(rows)),
                                 .x = call.in(rows),
                                 .gain = call.in(along_rows("weight", weight, rows.dtype(), rows)),
                                 .d_x = call.out(Operand("d_x", d_x).like(rows)),
                                 .d_gain = call.in_out(along_rows("d_weight", d_weight, DType::f32, rows)),
                                 .eps = checked_eps(eps),
                                 .centered = centered,
                                 .d_bias = call.in_out(along_rows("d_bias", d_bias, DType::f32, rows))});
  });
}

extern "C" tonic_status tonic_rope(tonic_call* where, tonic_view x, tonic_view cos, tonic_view sin,
                                   tonic_view positions, bool interleaved, bool inverse, tonic_view out) {
  return run_on_rows("rope", where, "x", x, [&](Call& call, const Operand& rows) {
    const Operand::Sizes& sizes = rows.shaped(rows.dtype(), {kAny, kAny, kAny, kAny}).sizes();
    if (sizes[3] % 2 != 0) rows.reject("even in its last axis");
    const Operand cosines("cos", cos);
    const Operand places = Operand("positions", positions).absent_or_shaped(DType::i32, {sizes[0], sizes[1]});
    if (places) {
      if (cosines.shaped(DType::f32, {kAny, sizes[3] / 2}).count() == 0) cosines.reject("non-empty");
      places.integers(0, cosines.sizes()[0] - 1);
    } else if (cos.rank == 3) {
      cosines.shaped(DType::f32, {sizes[0], sizes[1], sizes[3] / 2});
    } else {
      cosines.shaped(DType::f32, {sizes[1], sizes[3] / 2});
    }
    const auto [heads, layout] = call.heads_in(rows);
    call.program().emit(Rope{heads, call.in(cosines), call.in(Operand("sin", sin).like(cosines)),
                             call.in(places, 0), call.out(Operand("out", out).like(rows), 2), interleaved,
                             inverse, layout});
  });
}

extern "C" tonic_status tonic_swiglu(tonic_call* where, tonic_view gate, tonic_view up, tonic_glu_shape shape,
                                     tonic_view out) {
  return run_on_rows("swiglu", where, "gate", gate, [&](Call& call, const Operand& gates) {
    const auto [gate_up, ups] = gates_and_ups(call, gates, up);
    call.program().emit(Glu{gate_up, call.out(Operand("out", out).like(gates)), checked_shape(shape), ups});
  });
}

extern "C" tonic_status tonic_swiglu_grad(tonic_call* where, tonic_view d_out, tonic_view gate, tonic_view up,
                                          tonic_glu_shape shape, tonic_view d_gate, tonic_view d_up) {
  return run_on_rows("swiglu_grad", where, "gate", gate, [&](Call& call, const Operand& gates) {
    const auto [gate_up, ups] = gates_and_ups(call, gates, up);
    call.program().emit(GluGrad{call.in(Operand("d_out", d_out).like(gates)), gate_up,
                                call.out(Operand("d_gate", d_gate).like(gates)), checked_shape(shape), ups,
                                call.out(Operand("d_up", d_up).like(gates))});
  });
}

}  // namespace tonic::api
