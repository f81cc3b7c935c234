#pragma once

#include "ops/forward.h"

namespace tonic {

// A dense Linear with the ops on either side of it, for a back end to run as fewer kernels: a decoding step
// spends longer between such ops than in them. See DeviceInfo::fused_projections.
//
// It gives the bits of its parts run in turn, where each takes the output of the one before. A part with no
// `out` is absent. What `quantize` writes, and linear.out where `rotation` reads it, may be left unwritten.
struct Projection {
  static constexpr std::string_view kName = "projection";
  Norm norm{};
  Quantize quantize{};
  Linear linear{};
  QkvPrepare rotation{};

  // Calls visit(part) on those that are present, in order.
  template <class Visit>
  void for_each_part(const Visit& visit) const {
    if (norm.out) visit(norm);
    if (quantize.out) visit(quantize);
    visit(linear);
    if (rotation.out) visit(rotation);
  }

  auto operands() {
    return std::tuple_cat(norm.operands(), quantize.operands(), linear.operands(), rotation.operands());
  }
};

}  // namespace tonic
