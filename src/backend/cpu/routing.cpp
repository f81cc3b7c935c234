// Choosing experts and sorting routes. A row here has only an element for each expert.

#include <cmath>
#include <numeric>

#include "backend/cpu/kernels.h"
#include "backend/cpu/ranking.h"

namespace tonic::cpu::scalar {
namespace {

template <class T>
std::span<T> row_in(const Tensor& tensor, int64_t row) {
  return {tensor.data<T>() + row * tensor.cols, static_cast<size_t>(tensor.cols)};
}

// The softmax of one token's logits: over the experts in `only`, or if that is empty over all.
void softmax(const Tensor& logits, int64_t t, std::span<const int32_t> only, std::span<float> out) {
  visit_row(logits, t, [&](auto row) {
    std::ranges::transform(row, out.begin(),
                           [&](auto logit) { return only.empty() ? static_cast<float>(logit) : -kNoLimit; });
    for (const int32_t expert : only) out[expert] = static_cast<float>(row[expert]);
  });
  const float peak = std::ranges::max(out);
  float sum = 0;
  for (float& value : out) sum += value = std::exp(value - peak);
  for (float& value : out) value /= sum;
}

// Takes the gradient of a softmax's output, and stores that of its input in a row of d_logits.
void through_softmax(std::span<float> gradient, std::span<const float> softmax, const Tensor& d_logits,
                     int64_t t) {
  const float mean = std::inner_product(gradient.begin(), gradient.end(), softmax.begin(), 0.0F);
  for (size_t i = 0; i < gradient.size(); ++i) gradient[i] = softmax[i] * (gradient[i] - mean);
  convert(gradient.data(), DType::f32, d_logits.data() + t * d_logits.row_bytes(), d_logits.dtype,
          d_logits.cols);
}

// Calls visit(t, probabilities, gradient) for each token, with scratch for the first and zeros in the second.
template <class Visit>
void for_each_token(const Tensor& logits, Job& job, const Visit& visit) {
  constexpr int64_t kScalarCost = 16;  // Beside a vector kernel's, for an element.
  const PerWorker<float> scratch = job.per_worker<float>(2, logits.cols);
  job.for_each_row(logits.rows, kScalarCost * logits.cols, [&](int64_t t, int worker) {
    const std::span gradient(scratch[worker][1], logits.cols);
    std::ranges::fill(gradient, 0);
    visit(t, std::span(scratch[worker][0], logits.cols), gradient);
  });
}

}  // namespace

void run(const Route& op, Job& job) {
  for_each_token(op.logits, job, [&](int64_t t, std::span<float> probabilities, std::span<float>) {
    const std::span chosen = row_in<int32_t>(op.experts, t);
    visit_row(op.logits, t, [&](auto logits) { rank(logits, chosen); });
    softmax(op.logits, t, op.renormalise ? chosen : chosen.first(0), probabilities);
    std::ranges::transform(chosen, row_in<float>(op.weights, t).begin(),
                           [&](int32_t expert) { return probabilities[expert]; });
  });
}

void run(const RouteGrad& op, Job& job) {
  for_each_token(op.logits, job, [&](int64_t t, std::span<float> probabilities, std::span<float> gradient) {
    const std::span chosen = row_in<int32_t>(op.experts, t);
    softmax(op.logits, t, op.renormalise ? chosen : chosen.first(0), probabilities);
    for (size_t j = 0; j < chosen.size(); ++j) gradient[chosen[j]] = row_in<float>(op.d_weights, t)[j];
    through_softmax(gradient, probabilities, op.d_logits, t);
  });
}

void run(const BalanceGrad& op, Job& job) {
  for_each_token(op.logits, job, [&](int64_t t, std::span<float> probabilities, std::span<float> gradient) {
    if (op.targets.data<int32_t>()[t] < 0) {
      std::fill_n(op.d_logits.data() + t * op.d_logits.row_bytes(), op.d_logits.row_bytes(), std::byte{0});
      return;
    }
    const std::span counts = row_in<int32_t>(op.counts, 0);
    const float unit =
        op.weight * *op.scale.data<float>() / std::reduce(counts.begin(), counts.end(), int64_t{0});
    std::ranges::transform(counts, gradient.begin(), [&](int32_t count) { return count * unit; });
    softmax(op.logits, t, {}, probabilities);
    through_softmax(gradient, probabilities, op.d_logits, t);
  });
}

void run(const SortRoutes& op, Job& job) {
  if (job.is_rehearsal()) return;
  const std::span experts(op.experts.data<int32_t>(), op.experts.count());
  const std::span offsets(op.offsets.data<int32_t>(), op.offsets.rows);
  std::ranges::fill(offsets, 0);
  for (const int32_t expert : experts) ++offsets[expert];
  // Each offset starts at the end of its expert's rows, and reaches their start as they are filled backwards.
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (size_t route = experts.size(); route-- > 0;)
    op.places.data<int32_t>()[route] = --offsets[experts[route]];
}

void run(const CountRoutes& op, Job& job) {
  if (job.is_rehearsal()) return;
  const std::span counts = row_in<int32_t>(op.counts, 0);
  for (size_t e = 0; e < counts.size(); ++e) counts[e] = op.earlier ? op.earlier.data<int32_t>()[e] : 0;
  for (int64_t t = 0; t < op.experts.rows; ++t) {
    if (op.targets.data<int32_t>()[t] < 0) continue;
    for (const int32_t expert : row_in<int32_t>(op.experts, t)) ++counts[expert];
  }
}

}  // namespace tonic::cpu::scalar
