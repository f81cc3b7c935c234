#pragma once

#include <cmath>

#include "core/portable.h"

namespace tonic {

// One token's part in the divergence between a student's distribution p and a teacher's q.
struct DivergenceTerm {
  float value;

  // The value's derivative by ln p, up to a multiple of p that all tokens share. The gradient of a token's
  // logit is its slope, less p times the sum of all the slopes.
  float slope;
};

// Beta 0 gives KL(q || p), and 1 gives KL(p || q). In between lies the generalized Jensen-Shannon divergence,
// beta KL(q || m) + (1 - beta) KL(p || m), with the mixture m = beta q + (1 - beta) p.
TONIC_PORTABLE DivergenceTerm divergence_term(float log_p, float log_q, float beta) {
  if (beta == 0) {
    const float q = expf(log_q);
    return {q * (log_q - log_p), -q};
  }
  const float p = expf(log_p);
  if (beta == 1) return {p * (log_p - log_q), p * (log_p - log_q)};
  const float q = expf(log_q);
  const float mixture = beta * q + (1 - beta) * p;
  if (mixture == 0) return {0, 0};
  const float log_m = logf(mixture);
  const float students = (1 - beta) * p * (log_p - log_m);
  return {students + beta * q * (log_q - log_m), students};
}

}  // namespace tonic
