#include "program/fusion.h"

#include <optional>

namespace tonic {
namespace {

// Whether one op's result is the other's input.
bool feeds(const Tensor& result, const Tensor& input) {
  return result && result.storage == input.storage && result.offset == input.offset &&
         result.rows == input.rows && result.cols == input.cols;
}

// A plain op is the simplest case of the fused one.
std::optional<ResidualNorm> as_norm(const Op& op) {
  if (const auto* norm = std::get_if<Norm>(&op)) return ResidualNorm{.norm = *norm};
  const auto* fused = std::get_if<ResidualNorm>(&op);
  return fused != nullptr ? std::optional(*fused) : std::nullopt;
}

std::optional<FusedLinear> as_linear(const Op& op) {
  if (const auto* linear = std::get_if<Linear>(&op)) return FusedLinear{.linear = *linear};
  const auto* fused = std::get_if<FusedLinear>(&op);
  return fused != nullptr ? std::optional(*fused) : std::nullopt;
}

// Takes the ops in order, and offers each to the ops just before it, which may be fused already. There is an
// overload of absorb() for each kind of op that can be taken in, and it returns whether it was.
class Fuser {
 public:
  Fuser(const Program& program, const Backend& backend)
      : program_(program), backend_(backend), uses_(uses_in(program.ops())) {}

  std::vector<Op> run() {
    ops_.reserve(program_.ops().size());
    for (const Op& op : program_.ops()) {
      if (ops_.empty() || !std::visit([&](const auto& typed) { return absorb(typed); }, op))
        ops_.push_back(op);
    }
    return std::move(ops_);
  }

 private:
  bool absorb(const auto& /*op*/) { return false; }

  bool absorb(const Norm& norm) {
    const auto* sum = std::get_if<Add>(&ops_.back());
    return sum != nullptr && feeds(sum->out, norm.x) && sum->out.storage != sum->a.storage &&
           replace(1, ResidualNorm{.before = *sum, .norm = norm});
  }

  bool absorb(const Add& sum) {
    const auto* norm = std::get_if<Norm>(&ops_.back());
    if (norm == nullptr) return false;
    ResidualNorm fused{.norm = *norm, .after = sum};
    return elide(fused.norm.out, fused.after.b) && replace(1, fused);
  }

  bool absorb(const Quantize& quantize) {
    const std::optional<ResidualNorm> norm = as_norm(ops_.back());
    return norm && feeds(norm->out(), quantize.x) && replace(1, QuantizedNorm{*norm, quantize});
  }

  bool absorb(const Linear& linear) {
    FusedLinear fused{.linear = linear};
    if (const std::optional<ResidualNorm> norm = as_norm(ops_.back())) {
      fused.pre_norm = *norm;
      return feeds(norm->out(), linear.x) && replace(1, fused);
    }
    if (const auto* quantize = std::get_if<Quantize>(&ops_.back())) fused.quantize = *quantize;
    if (const auto* both = std::get_if<QuantizedNorm>(&ops_.back())) {
      fused.pre_norm = both->pre_norm;
      fused.quantize = both->quantize;
    }
    return elide(fused.quantize.out, fused.linear.x) && elide(fused.quantize.scales, fused.linear.x.scales) &&
           replace(1, fused);
  }

  // Training keeps the gates and the ups for the backward pass, so they need not be elided.
  bool absorb(const Glu& glu) {
    std::optional<FusedLinear> fused = as_linear(ops_.back());
    if (!fused || fused->has_epilogue() || glu.up || !feeds(fused->linear.out, glu.gate_up)) return false;
    fused->glu = glu;
    elide(fused->linear.out, fused->glu.gate_up);
    return replace(1, *fused);
  }

  bool absorb(const QkvPrepare& rope) {
    std::optional<FusedLinear> fused = as_linear(ops_.back());
    if (!fused || fused->has_epilogue()) return false;
    fused->rope = rope;
    return elide(fused->linear.out, fused->rope.qkv) && replace(1, *fused);
  }

  bool absorb(const Dispatch& dispatch) {
    const auto* sort = std::get_if<SortRoutes>(&ops_.back());
    const auto* route = ops_.size() > 1 ? std::get_if<Route>(&ops_.end()[-2]) : nullptr;
    return sort != nullptr && route != nullptr && feeds(route->experts, sort->experts) &&
           feeds(sort->places, dispatch.places) && replace(2, RouteAndDispatch{*route, *sort, dispatch});
  }

  bool absorb(const Cast& cast) {
    GluCast fused{.cast = cast};
    if (const auto* glu = std::get_if<Glu>(&ops_.back())) fused.glu = *glu;
    if (const auto* gradient = std::get_if<GluGrad>(&ops_.back())) fused.glu_grad = *gradient;
    if (fused.glu.up || fused.glu_grad.up) return false;
    return elide(fused.glu.out ? fused.glu.out : fused.glu_grad.d_gate_up, fused.cast.x) && replace(1, fused);
  }

  // The gradients of the GEMM's parameters lie in between. This one depends on none of them, and moves up.
  bool absorb(const GluGrad& gradient) {
    auto at = ops_.end() - 1;
    while (at != ops_.begin() && !std::holds_alternative<LinearInputGrad>(*at)) --at;
    const auto* gemm = std::get_if<LinearInputGrad>(&*at);
    const auto* again = at + 1 != ops_.end() ? std::get_if<Glu>(&at[1]) : nullptr;
    if (gemm == nullptr || again == nullptr || gradient.up || !feeds(again->gate_up, gradient.gate_up))
      return false;
    GluInputGrad fused{*gemm, gradient, *again};
    return elide(fused.gemm.d_x, fused.glu_grad.d_out) && replace(at, 2, fused);
  }

  // Takes the storage from a temporary that one op writes and one other reads, if that is what it is.
  bool elide(Tensor& result, Tensor& input) const {
    if (!feeds(result, input) || !program_.is_temporary(result) || uses_.at(result.storage.get()).ops != 2)
      return false;
    result.storage = input.storage = nullptr;
    return true;
  }

  // Puts a fused op in place of `count` ops, which are the last unless `first` is given.
  bool replace(int count, Op fused) { return replace(ops_.end() - count, count, std::move(fused)); }

  bool replace(std::vector<Op>::iterator first, int count, Op fused) {
    if (!backend_.can_fuse(fused)) return false;
    *first = std::move(fused);
    ops_.erase(first + 1, first + count);
    return true;
  }

  const Program& program_;
  const Backend& backend_;
  std::unordered_map<const Storage*, Uses> uses_;
  std::vector<Op> ops_;
};

}  // namespace

std::vector<Op> fuse(const Program& program, const Backend& backend) { return Fuser(program, backend).run(); }

}  // namespace tonic
