#pragma once

// The gradients of the ops in rows.h, and of Gather.

#include "backend/cpu/simd/rows.h"

namespace tonic::cpu::TONIC_ISA {

// Sums over all rows, such as a gain's gradient. The rows are cut into shares by their number alone; each
// share is summed in order by one task, and then the shares are added in order.
class ColumnSums {
 public:
  ColumnSums(Job& job, int64_t rows, int64_t width)
      : job_(job),
        rows_(rows),
        share_rows_(std::max(kMinShareRows, ceil_div(rows, kMaxShares))),
        shares_(ceil_div(rows, share_rows_)),
        sums_(job.shared<float>(shares_, width)) {}

  // Calls visit(row, sums, worker) for each row, to add that row's terms to `sums`.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    job_.for_each(shares_, [&](int64_t share, int worker) {
      std::memset(sums_[share], 0, sums_.stride * sizeof(float));
      const int64_t end = std::min(rows_, (share + 1) * share_rows_);
      for (int64_t row = share * share_rows_; row < end; ++row) visit(row, sums_[share], worker);
    });
  }

  // Adds the sums from `first_column` on to a gradient.
  void add_into(const Tensor& gradient, int64_t first_column = 0) const {
    job_.for_each_run(gradient.cols, [&](int64_t first, int64_t count) {
      for (int64_t share = 0; share < shares_; ++share) {
        add_to(gradient.data<float>() + first, sums_[share] + first_column + first, count);
      }
    });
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

// The gradient of normalise() for one row. `addend` may be null.
template <class In, class T>
void unnormalise(const In* d_out, const T* x, const T* gain, const T* addend, int64_t width, float eps,
                 T* d_x, float* d_gain) {
  const float factor = inverse_rms(x, width, eps);
  const float along_x = sum_over(width, [&](int64_t i, int64_t count) {
    const Floats term = load(d_out + i, count) * (load(x + i, count) * factor);
    store(d_gain + i, load(d_gain + i, count) + term, count);
    return term * load(gain + i, count);
  });
  const float pull = along_x * factor / width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t count = width - i;
    Floats gradient = (load(d_out + i, count) * load(gain + i, count) - load(x + i, count) * pull) * factor;
    if (addend != nullptr) gradient += load(addend + i, count);
    store(d_x + i, gradient, count);
  }
}

// A run of equal indices belongs to whichever task holds its first token.
template <class T>
void run(const GatherGrad& op, Job& job) {
  job.for_each_row(op.d_out.rows, op.d_out.cols, [&](int64_t first, int) {
    const int32_t* order = op.order.data<int32_t>();
    const auto index_at = [&](int64_t place) { return op.indices.data<int32_t>()[order[place]]; };
    const int32_t index = index_at(first);
    if (first > 0 && index_at(first - 1) == index) return;
    for (int64_t place = first; place < op.d_out.rows && index_at(place) == index; ++place) {
      add_to(row_of<float>(op.d_table, index), row_of<T>(op.d_out, order[place]), op.d_out.cols);
    }
  });
}

template <class T>
void run(const NormGrad& op, Job& job) {
  const ColumnSums d_gain(job, op.x.rows, op.x.cols);
  d_gain.for_each_row([&](int64_t t, float* sums, int) {
    unnormalise(row_of<T>(op.d_out, t), row_of<T>(op.x, t), op.gain.data<T>(), row_of<T>(op.addend, t),
                op.x.cols, op.eps, row_of<T>(op.d_x, t), sums);
  });
  d_gain.add_into(op.d_gain);
}

template <class T>
void run(const QkvPrepareGrad& op, Job& job) {
  const int64_t q_width = op.heads.q_width();
  const int64_t rotated = q_width + op.heads.kv_width();
  // Also passes on the values' gradient.
  const auto rotate_back = [&](int64_t t, auto* target) {
    const T* d_out = row_of<T>(op.d_out, t);
    const float* angles = row_of<float>(op.rotary, op.positions.data<int32_t>()[t]);
    rotate(d_out, rotated, angles, op.heads.dim, -1, target);
    std::memcpy(row_of<T>(op.d_qkv, t) + rotated, d_out + rotated, op.heads.kv_width() * sizeof(T));
  };
  if (!op.q_gain) {
    job.for_each_row(op.d_out.rows, op.d_out.cols,
                     [&](int64_t t, int) { rotate_back(t, row_of<T>(op.d_qkv, t)); });
    return;
  }

  const auto d_normalised = job.per_worker<float>(1, rotated);
  const ColumnSums d_gains(job, op.d_out.rows, rotated);
  d_gains.for_each_row([&](int64_t t, float* sums, int worker) {
    float* gradient = d_normalised[worker].data;
    const auto through_norm = [&](int64_t column, const Tensor& gain) {
      unnormalise<float, T>(gradient + column, row_of<T>(op.qkv, t) + column, gain.data<T>(), nullptr,
                            gain.cols, op.eps, row_of<T>(op.d_qkv, t) + column, sums + column);
    };
    rotate_back(t, gradient);
    through_norm(0, op.q_gain);
    through_norm(q_width, op.k_gain);
  });
  d_gains.add_into(op.d_q_gain);
  d_gains.add_into(op.d_k_gain, q_width);
}

template <class T>
void run(const GluGrad& op, Job& job) {
  job.for_each_row(op.d_out.rows, op.d_out.cols, [&](int64_t t, int) {
    const int64_t width = op.d_out.cols;
    const T* d_out = row_of<T>(op.d_out, t);
    const T* gate_up = row_of<T>(op.gate_up, t);
    T* d_gate_up = row_of<T>(op.d_gate_up, t);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t count = width - i;
      const Floats gate = load(gate_up + i, count);
      const Floats open = sigmoid(gate);
      const Floats passed = load(d_out + i, count) * open;
      const Floats slope = mul_add(gate, 1.0F - open, splat(1));
      store(d_gate_up + i, passed * load(gate_up + width + i, count) * slope, count);
      store(d_gate_up + width + i, passed * gate, count);
    }
  });
}

}  // namespace tonic::cpu::TONIC_ISA
