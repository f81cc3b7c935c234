#pragma once

#include "backend/cpu/simd/vectors.h"

namespace tonic::cpu::TONIC_ISA {

// Sums over all rows, such as a gain's gradient. The rows are cut into shares by their number alone. One task
// sums each share in order, and then the shares are added in order. Fewer rows never take more scratch.
class ColumnSums {
 public:
  ColumnSums(Job& job, int64_t rows, int64_t width)
      : job_(job),
        rows_(rows),
        share_rows_(std::max(kMinShareRows, ceil_div(rows, kMaxShares))),
        shares_(ceil_div(rows, share_rows_)),
        sums_(job.shared<float>(std::min(kMaxShares, ceil_div(rows, kMinShareRows)), width)) {}

  // Calls visit(row, sums, worker) for each row, to add that row's terms to `sums`.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    job_.for_each(shares_, [&](int64_t share, int worker) {
      std::memset(sums_[share], 0, sums_.stride * sizeof(float));
      const int64_t end = std::min(rows_, (share + 1) * share_rows_);
      for (int64_t row = share * share_rows_; row < end; ++row) visit(row, sums_[share], worker);
    });
  }

  // Adds `width` of the sums, from `first_column` on, to a gradient.
  void add_into(float* gradient, int64_t width, int64_t first_column = 0) const {
    job_.for_each_run(width, [&](int64_t first, int64_t count) {
      for (int64_t share = 0; share < shares_; ++share)
        add_to(gradient + first, sums_[share] + first_column + first, count);
    });
  }

  // The gradient may be absent.
  void add_into(const Tensor& gradient, int64_t first_column = 0) const {
    if (!job_.is_rehearsal()) add_into(gradient.data<float>(), gradient.cols, first_column);
  }

 private:
  static constexpr int64_t kMinShareRows = 16;
  static constexpr int64_t kMaxShares = 64;

  Job& job_;
  int64_t rows_;
  int64_t share_rows_;
  int64_t shares_;
  View<float> sums_;
};

}  // namespace tonic::cpu::TONIC_ISA
