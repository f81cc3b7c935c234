#pragma once

// The gradient of Gated DeltaNet. A task takes one key head through all the sequences, so it alone sums that
// head's parameters' gradients.
//
// Each value head makes four passes over a sequence, none of which needs another's matrix. The first two hold
// strips of S's and of D's columns, and give the updates and d_v. With those known, the rows of both matrices
// are independent too, so the other two hold strips of their transposes, and give d_q and d_k.

#include "backend/cpu/simd/delta_net.h"

namespace tonic::cpu::TONIC_ISA {

TONIC_INLINE Floats silu_slope(Floats x) { return mul_add(x, sigmoid_slope(x), sigmoid(x)); }

template <class T>
class DeltaBackward {
 public:
  struct Scratch {
    View<float> taps;
    View<float> d_gains;  // A row for each key head.
    PerWorker<float> tokens;
    PerWorker<float> gradients;
    PerWorker<float> d_keys;
    PerWorker<float> strips;  // The one in use, and then its value at each anchor.
    PerWorker<float> lines;
  };

  DeltaBackward(const DeltaNetGrad& op, const Scratch& scratch, int64_t span, int worker)
      : op_(op),
        heads_(op.forward.heads),
        inputs_(op.forward, scratch.taps, span),
        length_(inputs_.span().rows),
        taps_(scratch.taps),
        tokens_(scratch.tokens[worker], heads_),
        gradients_(scratch.gradients[worker], heads_),
        d_keys_(scratch.d_keys[worker]),
        strips_(scratch.strips[worker]),
        lines_(scratch.lines[worker]) {}

  void run(int key_head, float* d_gain) const {
    const int64_t padded = Strip::padded(heads_.key_dim);
    std::memset(d_keys_.data, 0, length_ * d_keys_.stride * sizeof(float));
    for (int head = key_head * heads_.group(); head < (key_head + 1) * heads_.group(); ++head) {
      repeat_forward(head);
      for (int t = 0; t < length_; ++t) through_output(t, head, d_gain);
      for (int64_t column = 0; column < heads_.value_dim; column += Strip::kWidth) find_d_values(column);
      for (int64_t column = 0; column < heads_.key_dim; column += Strip::kWidth) find_d_keys(column, padded);
      through_gates(head);
      through_convolution(heads_.values_of(head), heads_.value_dim,
                          [&](int t) { return gradients_[t].update; });
    }
    for (const bool is_query : {true, false}) {
      const int channel = is_query ? heads_.queries_of(key_head) : heads_.keys_of(key_head);
      const auto gradient = [&](int t) { return d_keys_[t] + (is_query ? 0 : padded); };
      for (int t = 0; t < length_; ++t) through_norm(t, channel, is_query, gradient(t));
      through_convolution(channel, heads_.key_dim, gradient);
    }
  }

 private:
  static constexpr int kAnchor = kChunk;
  static constexpr int kTaps = DeltaHeads::kMaxTaps;

  T* d_projected(int t, int channel) const {
    return row_of<T>(op_.d_projected, inputs_.span().row_of(t)) + heads_.column_of(channel);
  }

  float later_decay(int t) const { return t + 1 < length_ ? tokens_[t + 1].decay() : 0; }

  void repeat_forward(int head) const {
    for (int t = 0; t < length_; ++t) inputs_.fill(tokens_[t], t, head);
    const Strip state(strips_[0], heads_.key_dim);
    for (int64_t column = 0; column < heads_.value_dim; column += Strip::kWidth) {
      state.clear();
      for (int t = 0; t < length_; ++t) tokens_[t].advance(state, column, true);
    }
  }

  void through_output(int t, int head, float* d_gain) const {
    const RowNorm<float> norm = output_norm<T>(op_.forward, tokens_[t].mixed, lines_[0]);
    const T* d_out = row_of<T>(op_.d_out, inputs_.span().row_of(t)) + head * heads_.value_dim;
    const T* gates = inputs_.channels(t, heads_.output_gates_of(head));
    T* d_gates = d_projected(t, heads_.output_gates_of(head));
    float* normed = lines_[1];
    norm.apply(nullptr, normed);
    for_each_vector(heads_.value_dim, [=](int64_t i, int64_t count) {
      const Floats gate = load(gates + i, count);
      store(d_gates + i, load(d_out + i, count) * load(normed + i) * silu_slope(gate), count);
      store(normed + i, load(d_out + i, count) * silu(gate));
    });
    norm.differentiate(normed, nullptr, gradients_[t].mixed, d_gain);
    gradients_[t].decay() = 0;
  }

  void find_d_values(int64_t column) const {
    const Strip d_state(strips_[0], heads_.key_dim);
    d_state.clear();
    for (int t = length_; t-- > 0;) {
      float* d_value = gradients_[t].update + column;
      d_state.update(later_decay(t), tokens_[t].q, gradients_[t].mixed + column);
      d_state.read(tokens_[t].k, tokens_[t].strength(), d_value);
      d_state.update(1, tokens_[t].k, d_value, -1);
    }
  }

  // Adds these columns' share to d_q, d_k and the gradient of ln(decay).
  void find_d_keys(int64_t column, int64_t padded) const {
    const int64_t width = std::min(Strip::kWidth, heads_.key_dim - column);
    const Strip matrix(strips_[0], heads_.value_dim);
    const auto anchor = [&](int t) { return Strip(strips_[1 + t / kAnchor], heads_.value_dim); };
    const auto ends_at_anchor = [&](int t) { return (t + 1) % kAnchor == 0 && t + 1 < length_; };

    matrix.clear();
    for (int t = 0; t < length_; ++t) {
      matrix.read(gradients_[t].update, -tokens_[t].decay(), gradients_[t].k + column);
      matrix.update(tokens_[t].decay(), tokens_[t].update, tokens_[t].k + column);
      matrix.read(gradients_[t].mixed, 1, gradients_[t].q + column);
      if (ends_at_anchor(t)) copy(matrix[0], heads_.value_dim * Strip::kWidth, anchor(t)[0]);
    }

    matrix.clear();
    float d_log_decay = 0;
    for (int t = length_; t-- > 0;) {
      if (ends_at_anchor(t)) {
        d_log_decay = 0;
        for (int64_t row = 0; row < heads_.value_dim; ++row)
          d_log_decay += later_decay(t) * dot(matrix[row], anchor(t)[row], width);
      }
      const float* q = tokens_[t].q + column;
      const float* k = tokens_[t].k + column;
      const float* d_q = gradients_[t].q + column;
      const float* through_recall = gradients_[t].k + column;
      float* through_write = lines_[0];
      matrix.update(later_decay(t), gradients_[t].mixed, q);
      matrix.read(tokens_[t].update, 1, through_write);
      matrix.update(1, gradients_[t].update, k, -1);
      d_log_decay += dot(q, d_q, width) - dot<float>(k, through_write, width) + dot(k, through_recall, width);
      gradients_[t].decay() += d_log_decay;
      add_to(d_keys_[t] + column, d_q, width);
      add_to(d_keys_[t] + padded + column, through_recall, width);
      add_to(d_keys_[t] + padded + column, through_write, width);
    }
  }

  // d_v . update is the strength's gradient times its square.
  void through_gates(int head) const {
    for (int t = 0; t < length_; ++t) {
      T* d_gates = row_of<T>(op_.d_gates, inputs_.span().row_of(t));
      const float strength = tokens_[t].strength();
      const float product = dot(gradients_[t].update, tokens_[t].update, heads_.value_dim);
      const float d_strength =
          strength > 0 ? product / strength * (1 - strength / op_.forward.max_strength) : 0;
      const float d_log_decay = gradients_[t].decay();
      const float d_step = -d_log_decay * inputs_.rate(head) * sigmoid(splat(inputs_.step(t, head)))[0];
      store(d_gates + heads_.strength_column(head), splat(d_strength), 1);
      store(d_gates + heads_.step_column(head), splat(d_step), 1);
      op_.d_step_biases.data<float>()[head] += d_step;
      op_.d_log_rates.data<float>()[head] += d_log_decay * inputs_.log_decay(t, head);
    }
  }

  // Of a query or a key, in place.
  void through_norm(int t, int channel, bool is_query, float* gradient) const {
    float* x = lines_[0];
    inputs_.activate(t, channel, heads_.key_dim, x);
    const float factor = inputs_.norm_factor(x, is_query);
    const float along_x = dot(gradient, x, heads_.key_dim) / (dot(x, x, heads_.key_dim) + DeltaNet::kEps);
    for (int64_t i = 0; i < heads_.key_dim; i += kLanes)
      store(gradient + i, (load(gradient + i) - load(x + i) * along_x) * factor);
  }

  // gradient(t) is that of some channels after their activation, and is overwritten.
  template <class Gradient>
  void through_convolution(int channel, int64_t width, const Gradient& gradient) const {
    for (int tap = 0; tap < kTaps; ++tap) std::memset(lines_[tap], 0, width * sizeof(float));
    for (int t = length_; t-- > 0;) {
      T* d_x = d_projected(t, channel);
      const T* x = inputs_.channels(t, channel);
      inputs_.convolve(t, channel, width, [&](int64_t i, int64_t count, Floats convolved) {
        store(gradient(t) + i, load(gradient(t) + i) * silu_slope(convolved));
        Floats sum{};
        for (int later = 0; later < kTaps && t + later < length_; ++later) {
          const int tap = kTaps - 1 - later;
          const Floats d_convolved = load(gradient(t + later) + i);
          sum = mul_add(d_convolved, load(taps_[tap] + channel + i, count), sum);
          store(lines_[tap] + i, mul_add(d_convolved, load(x + i, count), load(lines_[tap] + i)));
        }
        store(d_x + i, sum, count);
      });
    }
    const int64_t taps = op_.d_filter.cols;
    for (int64_t i = 0; i < width; ++i) {
      for (int64_t tap = 0; tap < taps; ++tap)
        row_of<float>(op_.d_filter, channel + i)[tap] += lines_[tap + kTaps - taps][i];
    }
  }

  const DeltaNetGrad& op_;
  DeltaHeads heads_;
  DeltaInputs<T> inputs_;
  int length_;
  View<float> taps_;
  DeltaTokens tokens_;

  // Of each field of the tokens, with d_v for `update` and the gradient of ln(decay) for the decay. Their `k`
  // is only the part of d_k that comes by way of the S before.
  DeltaTokens gradients_;

  View<float> d_keys_;  // d_q and d_k, summed over the key head's value heads.
  View<float> strips_;
  View<float> lines_;
};

template <class T>
void run(const DeltaNetGrad& op, Job& job) {
  const DeltaHeads& heads = op.forward.heads;
  const int64_t rows = op.d_out.rows;
  const int64_t widest = Strip::padded(std::max(heads.key_dim, heads.value_dim));
  const typename DeltaBackward<T>::Scratch scratch{
      .taps = taps_by_channel<T>(op.forward, job),
      .d_gains = job.shared<float>(heads.key, heads.value_dim),
      .tokens = job.per_worker<float>(rows, DeltaTokens::width(heads)),
      .gradients = job.per_worker<float>(rows, DeltaTokens::width(heads)),
      .d_keys = job.per_worker<float>(rows, 2 * Strip::padded(heads.key_dim)),
      .strips = job.per_worker<float>(1 + rows / kChunk, widest * Strip::kWidth),
      .lines = job.per_worker<float>(DeltaHeads::kMaxTaps, widest)};
  job.for_each(heads.key, [&](int64_t key_head, int worker) {
    float* d_gain = scratch.d_gains[key_head];
    std::memset(d_gain, 0, heads.value_dim * sizeof(float));
    for (int64_t span = 0; span < *op.forward.counts.data<int32_t>(); ++span)
      DeltaBackward<T>(op, scratch, span, worker).run(key_head, d_gain);
  });
  job.for_each(1, [&](int64_t, int) {
    for (int64_t key_head = 0; key_head < heads.key; ++key_head)
      add_to(op.d_gain.data<float>(), scratch.d_gains[key_head], heads.value_dim);
  });
}

}  // namespace tonic::cpu::TONIC_ISA
