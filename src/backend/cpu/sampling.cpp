// The ops that choose tokens, a row to a task. None sorts the vocabulary.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "backend/cpu/kernels.h"
#include "backend/cpu/ranking.h"
#include "ops/gumbel.h"

namespace tonic::cpu::scalar {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Integers that are ordered as the floats are.
uint32_t key_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // The addition turns -0 into +0.
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

float value_of(uint32_t key) { return std::bit_cast<float>((key >> 31) != 0 ? key & 0x7fffffffU : ~key); }

// The highest logit that, with those above it, weighs at least wanted(total). Those below `floor` weigh zero.
//
// This is a radix selection: each pass fixes one more digit of the answer's key. Weights are integers, so
// that the passes agree exactly.
template <class T, class Weigh, class Wanted>
float threshold(std::span<const T> logits, float floor, const Weigh& weigh, const Wanted& wanted) {
  constexpr int kDigitBits = 11;
  constexpr uint32_t kDigitMask = (1U << kDigitBits) - 1;
  constexpr int kTopShift = 2 * kDigitBits;

  uint64_t prefix = 0;
  uint64_t missing = 0;
  for (int shift = kTopShift; shift >= 0; shift -= kDigitBits) {
    std::array<uint64_t, kDigitMask + 1> weights{};
    for (const T& stored : logits) {
      const auto logit = static_cast<float>(stored);
      const uint32_t digits = key_of(logit) >> shift;
      if (digits >> kDigitBits == prefix && logit >= floor) weights[digits & kDigitMask] += weigh(logit);
    }
    if (shift == kTopShift) {
      missing = std::max<uint64_t>(wanted(std::reduce(weights.begin(), weights.end())), 1);
    }
    uint32_t digit = kDigitMask;
    for (; digit > 0 && weights[digit] < missing; --digit) missing -= weights[digit];
    prefix = prefix << kDigitBits | digit;
  }
  return value_of(static_cast<uint32_t>(prefix));
}

template <class T>
int32_t likeliest(std::span<const T> logits) {
  int32_t best = 0;
  float largest = -kInfinity;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (const auto logit = static_cast<float>(logits[token]); logit > largest) [[unlikely]] {
      best = token;
      largest = logit;
    }
  }
  return best;
}

template <class T>
int32_t draw(std::span<const T> logits, const SamplingControls& controls) {
  int32_t best = likeliest(logits);
  const auto largest = static_cast<float>(logits[best]);
  if (!(controls.temperature > 0) || !std::isfinite(largest)) return best;
  const auto tempered = [&](float logit) { return (logit - largest) / controls.temperature; };

  float floor = -kInfinity;
  if (controls.top_k > 0 && controls.top_k < std::ssize(logits)) {
    const auto one = [](float) { return 1; };
    floor = threshold(logits, floor, one, [&](uint64_t) { return controls.top_k; });
  }
  if (controls.top_p < 1) {
    // In fixed point, with room to add up 2^24 tokens.
    const auto mass = [&](float logit) { return static_cast<int64_t>(std::exp(tempered(logit)) * 0x1p38F); };
    const auto share = [&](uint64_t total) { return std::ceil(static_cast<double>(total) * controls.top_p); };
    floor = threshold(logits, floor, mass, share);
  }

  // Noise is costly and bounded, so a token that even the most noise could not lift to the lead gets none.
  constexpr float kMostNoise = 17;  // -ln(-ln(1 - 2^-24)) is 16.6.
  const GumbelNoise noise(controls);
  float best_score = noise(best);
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    const auto logit = static_cast<float>(logits[token]);
    if (logit < floor || tempered(logit) + kMostNoise < best_score) continue;
    const float score = tempered(logit) + noise(token);
    if (score > best_score || (score == best_score && token < best)) {
      best = token;
      best_score = score;
    }
  }
  return best;
}

// Calls visit(row, logits, controls) for each of the op's rows.
template <class Visit>
void for_each_distribution(const Tensor& logits, const Tensor& controls, Job& job, const Visit& visit) {
  job.for_each_row(logits.rows, logits.cols, [&](int64_t row, int) {
    visit_row(logits, row, [&](auto values) { visit(row, values, controls.data<SamplingControls>()[row]); });
  });
}

}  // namespace

void run(const GatherColumns& op, Job& job) {
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t row, int) {
    visit_row(op.x, row, [&]<class T>(std::span<const T> x) {
      std::ranges::transform(std::span(op.columns.data<int32_t>(), op.out.cols),
                             op.out.data<T>() + row * op.out.cols,
                             [&](int32_t source) { return source < 0 ? T(-kInfinity) : x[source]; });
    });
  });
}

void run(const AdjustLogits& op, Job& job) {
  job.for_each_row(op.logits.rows, op.logits.cols, [&](int64_t row, int) {
    const LogitControls controls = op.controls.data<LogitControls>()[row];
    const std::span out(op.out.data<float>() + row * op.out.cols, op.out.cols);
    visit_row(op.logits, row, [&](auto logits) {
      std::ranges::transform(logits, out.begin(), [](auto logit) { return static_cast<float>(logit); });
    });
    for (const LogitEdit& edit :
         std::span(op.edits.data<LogitEdit>() + controls.first_edit, controls.edits)) {
      float& logit = out[edit.token];
      logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.offset;
    }
    if (controls.mask >= 0) {
      const uint32_t* allowed = op.masks.data<uint32_t>() + controls.mask * op.masks.cols;
      for (size_t token = 0; token < out.size(); ++token) {
        out[token] = (allowed[token / 32] >> token % 32 & 1) != 0 ? out[token] : -kInfinity;
      }
    }
    if (controls.max_gap == kNoLimit) return;
    const float floor = out[likeliest<float>(out)] - controls.max_gap;
    for (float& logit : out) logit = logit < floor ? -kInfinity : logit;
  });
}

void run(const Sample& op, Job& job) {
  for_each_distribution(op.logits, op.controls, job, [&](int64_t row, auto logits, const auto& controls) {
    op.tokens.data<int32_t>()[row] =
        controls.forced_token >= 0 ? controls.forced_token : draw(logits, controls);
  });
}

void run(const TopTokens& op, Job& job) {
  for_each_distribution(op.logits, op.controls, job, [&](int64_t row, auto logits, const auto& controls) {
    const int64_t wanted = std::min({int64_t{controls.top_tokens}, op.tokens.cols, op.logits.cols});
    if (wanted <= 0) return;
    const std::span top(op.tokens.data<int32_t>() + row * op.tokens.cols, wanted);
    rank(logits, top);
    std::ranges::transform(top, op.logprobs.data<float>() + row * op.logprobs.cols, [&](int32_t token) {
      return static_cast<float>(logits[token]) - op.log_sums.data<float>()[row];
    });
  });
}

}  // namespace tonic::cpu::scalar
