#include <algorithm>

#include "ops/op.h"

namespace tonic {
namespace {

double bytes_of(const auto&... tensors) { return (static_cast<double>(tensors.bytes()) + ...); }

double product_flops(const Tensor& out, double depth) { return 2.0 * out.rows * out.cols * depth; }

// Amends the first estimate, which is that each operand is moved once.
struct CostRules {
  Cost& cost;
  int64_t context;

  // How many keys the average query of a whole sequence sees.
  double mean_keys(int64_t window) const {
    const double most = window > 0 ? std::min(context, window) : context;
    return most - most * most / (2.0 * context);
  }

  void operator()(const auto& /*op*/) const {}

  void operator()(const Gather& op) const { cost.bytes = 2 * bytes_of(op.out); }
  void operator()(const Linear& op) const {
    cost.flops = product_flops(op.x, op.out.cols);
    const double idle_share = std::max(0.0, 1 - static_cast<double>(op.x.rows) / op.experts());
    cost.bytes -= idle_share * bytes_of(op.weight, op.weight.scales, op.bias);
  }

  void operator()(const QkvPrepare& op) const { cost.bytes = 2 * bytes_of(op.qkv); }

  void operator()(const Splice& op) const { cost.bytes = 2 * bytes_of(op.out); }

  // The recurrence's three products. A step reads the state of each sequence, and seldom writes it.
  void operator()(const DeltaNet& op) const {
    cost.bytes = bytes_of(op.projected, op.out) + static_cast<double>(op.spans.rows) * op.states.row_bytes();
    cost.flops = 3 * product_flops(op.out, op.heads.key_dim);
  }

  void operator()(const DeltaNetGrad& op) const {
    cost.flops = 6 * product_flops(op.d_out, op.forward.heads.key_dim);
  }

  void operator()(const ResidualNorm& op) const { cost.bytes -= bytes_of(op.before.out); }

  void operator()(const FusedLinear& op) const {
    cost = cost_of(op.linear, context);
    cost.bytes += op.has_epilogue() ? bytes_of(op.result()) : 0;
  }

  void operator()(const GluInputGrad& op) const {
    cost.bytes -= bytes_of(op.glu.gate_up);
    (*this)(op.gemm);
  }

  void operator()(const Attention& op) const {
    const bool decoding = op.is_decoding();
    const int64_t keys = op.window > 0 ? std::min<int64_t>(context, op.window) : context;
    cost.flops = 2 * product_flops(op.out, decoding ? keys : mean_keys(op.window));
    if (op.cache) {
      const double sequence_bytes =
          static_cast<double>(op.cache.row_bytes()) * (decoding ? keys : context) / kPageTokens;
      cost.bytes = bytes_of(op.qkv, op.out) + sequence_bytes * (decoding ? op.out.rows : 1);
    }
  }

  void operator()(const CrossEntropy& op) const { cost.bytes += op.gradient_scale ? bytes_of(op.logits) : 0; }
  void operator()(const TopTokens& op) const { cost.bytes = bytes_of(op.controls); }

  void operator()(const GatherGrad& op) const {
    cost.bytes = bytes_of(op.d_out) + 2.0 * op.d_out.rows * op.d_table.row_bytes();
  }

  void operator()(const LinearInputGrad& op) const { cost.flops = product_flops(op.d_out, op.weight.cols); }

  void operator()(const LinearWeightGrad& op) const {
    cost.bytes += op.overwrites ? 0 : bytes_of(op.d_weight);
    cost.flops = product_flops(op.d_out, op.x.cols);
  }

  void operator()(const QkvPrepareGrad& op) const { cost.bytes = bytes_of(op.d_out, op.qkv, op.d_qkv); }
  void operator()(const AttentionGrad& op) const {
    cost.flops = 5 * product_flops(op.out, mean_keys(op.window));
  }
  void operator()(const AdamW& op) const { cost.bytes += 4 * bytes_of(op.master); }

  void operator()(const MuonDirection& op) const { cost.bytes += bytes_of(op.gradient, op.momentum); }
  void operator()(const MuonUpdate& op) const { cost.bytes += bytes_of(op.master); }

  void operator()(const Orthogonalise& op) const {
    const auto [side, length] = std::minmax({op.rows(), op.x.cols});
    cost.bytes += bytes_of(op.x);
    cost.flops = Orthogonalise::kIterations * 2.0 * op.matrices * side * side * (2 * length + side);
  }

  void operator()(const Fp8Gemm& op) const { cost.flops = product_flops(op.out, op.a.cols); }
};

}  // namespace

Cost cost_of(const Op& op, int64_t context) {
  Cost cost;
  for_each_operand(op, [&](const Tensor& tensor) { cost.bytes += bytes_of(tensor); });
  std::visit(CostRules{cost, context}, op);
  return cost;
}

}  // namespace tonic
