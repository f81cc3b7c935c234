#pragma once

#include <cmath>
#include <cstdint>

#include "core/random.h"
#include "ops/records.h"

namespace tonic {

// Adding independent Gumbel noise to the logits and taking the largest samples their softmax exactly, with no
// cumulative sum whose rounding would depend on how the row was divided among workers.
class GumbelNoise {
 public:
  TONIC_PORTABLE explicit GumbelNoise(const SamplingControls& controls)
      : random_(Random(controls.seed).fork(controls.position)) {}

  TONIC_PORTABLE float operator()(int64_t token) const { return -logf(-logf(random_.uniform(token))); }

 private:
  Random random_;
};

}  // namespace tonic
