#include <algorithm>
#include <limits>

#include "api/call.h"

namespace tonic::api {
namespace {

// How many logits exist at a time. Each chunk reads the weight again, and adds to its gradient again.
constexpr int64_t kCpuChunkLogits = int64_t{1} << 25;
constexpr int64_t kGpuChunkLogits = int64_t{1} << 28;

// A chunk of more rows than this has a multiple of it, which fills the tiles of its products.
constexpr int64_t kTileRows = 256;

struct Loss {
  Tensor x;
  Tensor weight;
  Tensor targets;
  Tensor logprobs;
  Tensor gradient_scale;
  Tensor d_x;
  Tensor d_weight;

  void emit(Program& program, int64_t chunk_logits) const {
    const int64_t most_rows = std::max<int64_t>(chunk_logits / weight.rows, 1);
    const int64_t chunk_rows = most_rows > kTileRows ? most_rows / kTileRows * kTileRows : most_rows;
    for (int64_t first = 0; first < x.rows; first += chunk_rows) {
      const int64_t rows = std::min(chunk_rows, x.rows - first);
      const Tensor logits = program.temporary(x.dtype, rows, weight.rows);
      program.emit(Linear{.x = x.slice(first, rows), .weight = weight, .out = logits, .any_order = true});
      program.emit(
          CrossEntropy{logits, targets.slice(first, rows), gradient_scale, logprobs.slice(first, rows)});
      if (d_x)
        program.emit(LinearInputGrad{.d_out = logits, .weight = weight, .d_x = d_x.slice(first, rows)});
      if (d_weight) program.emit(LinearWeightGrad{logits, x.slice(first, rows), d_weight});
    }
  }
};

}  // namespace

extern "C" tonic_status tonic_linear_cross_entropy(tonic_call* where, tonic_view x, tonic_view weight,
                                                   tonic_view targets, tonic_view logprobs,
                                                   tonic_view gradient_scale, tonic_view d_x,
                                                   tonic_view d_weight) {
  return Call::run("linear_cross_entropy", where, [&](Call& call) {
    const Operand inputs = Operand("x", x).activations();
    const int64_t tokens = inputs.shaped(inputs.dtype(), {kAny, kAny}).sizes()[0];
    const Operand classes = Operand("weight", weight).shaped(inputs.dtype(), {kAny, inputs.sizes()[1]});
    if (classes.count() == 0) classes.reject("non-empty");
    const Operand ids = Operand("targets", targets).shaped(DType::i32, {tokens});
    ids.integers(std::numeric_limits<int32_t>::min(), classes.sizes()[0] - 1);
    if (tokens == 0) return;

    Loss loss{
        .x = call.in(inputs),
        .weight = call.in(classes),
        .targets = call.in(ids, 0),
        .logprobs = call.out(Operand("logprobs", logprobs).shaped(DType::f32, {tokens}), 0),
        .d_x = call.out(Operand("d_x", d_x).absent_or_shaped(inputs.dtype(), inputs.sizes())),
        .d_weight = call.in_out(Operand("d_weight", d_weight).absent_or_shaped(DType::f32, classes.sizes()))};
    if (loss.d_x || loss.d_weight)
      loss.gradient_scale = call.in(Operand("gradient_scale", gradient_scale).shaped(DType::f32, {1}));
    loss.emit(call.program(), call.is_on_host() ? kCpuChunkLogits : kGpuChunkLogits);
  });
}

}  // namespace tonic::api
