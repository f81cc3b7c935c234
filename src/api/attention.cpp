#include <algorithm>
#include <cmath>
#include <limits>

#include "api/call.h"
#include "core/error.h"

namespace tonic::api {
namespace {

constexpr int kHeadAxes = 2;

// A tonic_attention_args, checked.
struct AttentionArgs {
  const tonic_attention_args& given;
  Operand q{"q", given.q};
  Operand k{"k", given.k};
  Operand v{"v", given.v};
  Operand starts{"starts", given.starts};
  Operand key_mask{"key_mask", given.key_mask};
  Operand sinks{"sinks", given.sinks};
  Operand out{"out", given.out};
  Operand log_sums{"log_sums", given.log_sums};

  int64_t batch() const { return q.sizes()[0]; }
  int64_t heads() const { return q.sizes()[2]; }

  explicit AttentionArgs(const tonic_attention_args* args) : given(non_null(args)) {
    const DType dtype = q.activations().dtype();
    const int64_t queries = q.shaped(dtype, {kAny, kAny, kAny, kAny}).sizes()[1];
    const int64_t dim = q.sizes()[3];
    const int64_t keys = k.shaped(dtype, {batch(), starts ? queries : kAny, kAny, dim}).sizes()[1];
    if (std::min({queries, heads(), dim}) == 0) q.reject("empty in no axis but the batch");
    if (heads() > std::numeric_limits<int32_t>::max() / dim) q.reject("under 2^31 elements a query");
    if (keys == 0 || k.sizes()[2] == 0 || heads() % k.sizes()[2] != 0) {
      k.reject(fmt::format("some keys, with a divisor of q's {} heads", heads()));
    }
    v.like(k);
    out.like(q);
    log_sums.shaped(DType::f32, {batch(), queries, heads()});
    key_mask.absent_or_shaped(DType::u8, {batch(), keys});
    sinks.absent_or_shaped(dtype, {heads()});
    require(given.window >= 0, "window must not be negative, but is {}", given.window);
    require(std::isfinite(given.scale), "scale must be finite, but is {}", given.scale);
    if (!starts) return;

    if (batch() != 1) q.reject("a batch of one, beside starts");
    if (starts.shaped(DType::i32, {kAny}).count() < 2) starts.reject("at least two offsets");
    const auto rows = starts.integers(0, queries);
    require(!rows || (rows->front() == 0 && rows->back() == queries && std::ranges::is_sorted(*rows)),
            "starts must rise from 0 to the number of queries, {}", queries);
  }

  static const tonic_attention_args& non_null(const tonic_attention_args* args) {
    require(args != nullptr, "args is null");
    return *args;
  }

  // The forward pass writes out and log_sums, and the backward pass reads them.
  Attend bind(Call& call, Tensor (Call::*results)(const Operand&, int)) const {
    const auto heads_in = [&](const Operand& operand) {
      return call.is_on_host() ? std::pair(call.in(operand, kHeadAxes), HeadLayout{})
                               : call.heads_in(operand);
    };
    const auto [queries, q_layout] = heads_in(q);
    const auto [keys, k_layout] = heads_in(k);
    const auto [values, v_layout] = heads_in(v);
    return {.q = queries,
            .k = keys,
            .v = values,
            .starts = call.in(starts, 0),
            .key_mask = call.in(key_mask, 0),
            .sinks = call.in(sinks),
            .out = (call.*results)(out, kHeadAxes),
            .log_sums = (call.*results)(log_sums, 1),
            .sequences = starts ? starts.count() - 1 : batch(),
            .heads = {static_cast<int32_t>(heads()), static_cast<int32_t>(k.sizes()[2]),
                      static_cast<int32_t>(q.sizes()[3])},
            .scale = given.scale,
            .causal = given.causal,
            .window = given.window,
            .q_layout = q_layout,
            .k_layout = k_layout,
            .v_layout = v_layout};
  }
};

}  // namespace

extern "C" tonic_status tonic_flash_attention(tonic_call* where, const tonic_attention_args* args) {
  return Call::run("flash_attention", where, [&](Call& call) {
    const AttentionArgs checked(args);
    if (checked.batch() > 0) call.program().emit(checked.bind(call, &Call::out));
  });
}

extern "C" tonic_status tonic_flash_attention_grad(tonic_call* where, const tonic_attention_args* args,
                                                   tonic_view d_out, tonic_view d_q, tonic_view d_k,
                                                   tonic_view d_v, tonic_view d_sinks) {
  return Call::run("flash_attention_grad", where, [&](Call& call) {
    const AttentionArgs checked(args);
    if (checked.batch() == 0) return;
    const AttendGrad op =
        call.program().emit(AttendGrad{.d_out = call.in(Operand("d_out", d_out).like(checked.q), kHeadAxes),
                                       .forward = checked.bind(call, &Call::in),
                                       .d_q = call.out(Operand("d_q", d_q).like(checked.q), kHeadAxes),
                                       .d_k = call.out(Operand("d_k", d_k).like(checked.k), kHeadAxes),
                                       .d_v = call.out(Operand("d_v", d_v).like(checked.v), kHeadAxes)});
    if (const Tensor sums =
            call.in_out(Operand("d_sinks", d_sinks).absent_or_shaped(DType::f32, {checked.heads()}))) {
      call.program().emit(SinkGrad{op.d_out, op.forward.out, op.forward.log_sums, op.forward.sinks, sums});
    }
  });
}

}  // namespace tonic::api
