#pragma once

// Gated DeltaNet, as the plain recurrence. A task takes one head of one sequence, a chunk at a time. It works
// out the chunk's inputs, and then takes each strip of the state's columns through the chunk while that strip
// is in the L1 cache. A sum over a strip's rows adds the even ones and the odd ones in order, and then the
// two.
//
// A slot holds each head's state as [key_dim][value_dim].

#include <cmath>

#include "backend/cpu/simd/norms.h"

namespace tonic::cpu::TONIC_ISA {

constexpr int kChunk = SequenceSpan::kChunk;

TONIC_INLINE Floats silu(Floats x) { return x * sigmoid(x); }

// A few vectors' worth of a matrix's columns. Columns never meet, so those past its last may hold anything.
class Strip {
 public:
  static constexpr int kVectors = 4;
  static constexpr int64_t kWidth = kVectors * kLanes;

  TONIC_INLINE Strip(float* data, int64_t rows) : data_(data), rows_(rows) {}

  TONIC_INLINE static int64_t padded(int64_t width) { return round_up(width, kWidth); }
  TONIC_INLINE float* operator[](int64_t row) const { return data_ + row * kWidth; }
  TONIC_INLINE void clear() const { std::memset(data_, 0, rows_ * kWidth * sizeof(float)); }

  // out = factor * M^T weights
  TONIC_INLINE void read(const float* weights, float factor, float* out) const {
    Floats sums[2][kVectors] = {};
    const auto add_row = [&](Floats* sum, int64_t row) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sum[v] = mul_add(load((*this)[row] + v * kLanes), splat(weights[row]), sum[v]);
    };
    for (int64_t row = 0; row + 1 < rows_; row += 2) {
      add_row(sums[0], row);
      add_row(sums[1], row + 1);
    }
    if (rows_ % 2 != 0) add_row(sums[0], rows_ - 1);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, (sums[0][v] + sums[1][v]) * factor);
  }

  // M = decay * M + sign * weights line^T
  TONIC_INLINE void update(float decay, const float* weights, const float* line, float sign = 1) const {
    Floats added[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) added[v] = load(line + v * kLanes) * sign;
    float* at = data_;
    for (const float* end = weights + rows_; weights < end; ++weights) {
      const Floats weight = splat(*weights);
#pragma GCC unroll 4
      for (const Floats vector : added) {
        store(at, mul_add(load(at), splat(decay), vector * weight));
        at += kLanes;
      }
    }
  }

 private:
  float* data_;
  int64_t rows_;
};

// What one value head makes of a token. Each vector has room for whole strips.
struct DeltaToken {
  float* q;
  float* k;
  float* update;  // At first, v.
  float* mixed;   // S^T q
  float* gates;

  TONIC_INLINE float& strength() const { return gates[0]; }
  TONIC_INLINE float& decay() const { return gates[1]; }

  // Takes one strip of the state past the token.
  TONIC_INLINE void advance(const Strip& state, int64_t column, bool has_output) const {
    float* own = update + column;
    float* recalled = mixed + column;
    state.read(k, decay(), recalled);
    for (int64_t i = 0; i < Strip::kWidth; i += kLanes)
      store(own + i, (load(own + i) - load(recalled + i)) * strength());
    state.update(decay(), k, own);
    if (has_output) state.read(q, 1, recalled);
  }
};

// Room for some DeltaTokens.
class DeltaTokens {
 public:
  TONIC_INLINE DeltaTokens(View<float> rows, const DeltaHeads& heads)
      : rows_(rows), keys_(Strip::padded(heads.key_dim)), values_(Strip::padded(heads.value_dim)) {}

  TONIC_INLINE static int64_t width(const DeltaHeads& heads) {
    return 2 * (Strip::padded(heads.key_dim) + Strip::padded(heads.value_dim)) + kLanes;
  }

  TONIC_INLINE DeltaToken operator[](int64_t index) const {
    float* values = rows_[index] + 2 * keys_;
    return {rows_[index], rows_[index] + keys_, values, values + values_, values + 2 * values_};
  }

 private:
  View<float> rows_;
  int64_t keys_;
  int64_t values_;
};

// The filter as [kMaxTaps][channel]. A shorter one starts with zeros.
template <class T>
View<float> taps_by_channel(const DeltaNet& op, Job& job) {
  const View<float> taps = job.shared<float>(DeltaHeads::kMaxTaps, op.filter.rows);
  job.for_each(DeltaHeads::kMaxTaps, [&](int64_t tap, int) {
    const int64_t own = tap + op.filter.cols - DeltaHeads::kMaxTaps;
    const View<T> filter = view_of<T>(op.filter);
    for (int64_t channel = 0; channel < op.filter.rows; ++channel)
      taps[tap][channel] = own < 0 ? 0 : static_cast<float>(filter[channel][own]);
  });
  return taps;
}

// A span's inputs by position, from the batch or from its history.
template <class T>
class DeltaInputs {
 public:
  static constexpr int kTaps = DeltaHeads::kMaxTaps;

  TONIC_INLINE DeltaInputs(const DeltaNet& op, View<float> taps, int64_t span)
      : op_(op), heads_(op.heads), span_(op.spans.data<SequenceSpan>()[span]), taps_(taps) {}

  TONIC_INLINE const SequenceSpan& span() const { return span_; }

  // From a head's first channel on. Null before the sequence's start.
  TONIC_INLINE const T* channels(int position, int channel) const {
    if (position >= span_.first_position)
      return row_of<T>(op_.projected, span_.row_of(position)) + heads_.column_of(channel);
    return position < 0 ? nullptr : history(span_.read_slot, position) + channel;
  }

  TONIC_INLINE const T* gates(int position) const {
    return position >= span_.first_position ? row_of<T>(op_.gates, span_.row_of(position))
                                            : channels(position, heads_.convolved_width());
  }

  TONIC_INLINE float rate(int head) const { return expf(static_cast<float>(op_.log_rates.data<T>()[head])); }

  TONIC_INLINE float step(int position, int head) const {
    return static_cast<float>(gates(position)[heads_.step_column(head)]) +
           static_cast<float>(op_.step_biases.data<T>()[head]);
  }

  TONIC_INLINE float log_decay(int position, int head) const {
    const float x = step(position, head);
    return -rate(head) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
  }

  // Calls visit(i, count, convolved) for each vector of some channels.
  template <class Visit>
  TONIC_INLINE void convolve(int position, int channel, int64_t width, const Visit& visit) const {
    const T* rows[kTaps];
    for (int tap = 0; tap < kTaps; ++tap) rows[tap] = channels(position + tap + 1 - kTaps, channel);
    for_each_vector(width, [&](int64_t i, int64_t count) {
      Floats sum{};
      for (int tap = 0; tap < kTaps; ++tap) {
        if (rows[tap] != nullptr)
          sum = mul_add(load(rows[tap] + i, count), load(taps_[tap] + channel + i, count), sum);
      }
      visit(i, count, sum);
    });
  }

  TONIC_INLINE void activate(int position, int channel, int64_t width, float* out) const {
    convolve(position, channel, width,
             [&](int64_t i, int64_t /*count*/, Floats x) { store(out + i, silu(x)); });
  }

  // What a query or a key is multiplied by, after its activation.
  TONIC_INLINE float norm_factor(const float* x, bool is_query) const {
    return 1 / sqrtf((dot(x, x, heads_.key_dim) + DeltaNet::kEps) * (is_query ? heads_.key_dim : 1));
  }

  // A position before the span's first has no output, and needs no query.
  void fill(const DeltaToken& token, int position, int head) const {
    const auto normalised = [&](int channel, bool is_query, float* out) {
      activate(position, channel, heads_.key_dim, out);
      const float factor = norm_factor(out, is_query);
      for (int64_t i = 0; i < heads_.key_dim; i += kLanes) store(out + i, load(out + i) * factor);
    };
    if (position >= span_.first_position) normalised(heads_.queries_of(head / heads_.group()), true, token.q);
    normalised(heads_.keys_of(head / heads_.group()), false, token.k);
    activate(position, heads_.values_of(head), heads_.value_dim, token.update);
    token.strength() = op_.max_strength * sigmoid(load(gates(position) + heads_.strength_column(head), 1))[0];
    token.decay() = expf(log_decay(position, head));
  }

  // Gives a slot the inputs that it needs to go on from `end`.
  void remember(int slot, int end) const {
    const int first =
        std::max(end / kChunk * kChunk + 1 - kTaps, slot == span_.read_slot ? span_.first_position : 0);
    for (int position = first; position < end; ++position) {
      T* row = history(slot, position);
      for (int channel = 0; channel < heads_.convolved_width();) {
        const int width = channel < 2 * heads_.key_width() ? heads_.key_dim : heads_.value_dim;
        std::memcpy(row + channel, channels(position, channel), width * sizeof(T));
        channel += width;
      }
      std::memcpy(row + heads_.convolved_width(), gates(position), op_.gates.cols * sizeof(T));
    }
  }

 private:
  TONIC_INLINE T* history(int slot, int position) const {
    return row_of<T>(op_.histories, slot) + position % DeltaHeads::kHistoryRows * heads_.history_width();
  }

  const DeltaNet& op_;
  DeltaHeads heads_;
  SequenceSpan span_;
  View<float> taps_;
};

// The norm of a head's S^T q, and its gain.
template <class T>
TONIC_INLINE RowNorm<float> output_norm(const DeltaNet& op, const float* mixed, float* widened_gain) {
  copy(op.gain.data<T>(), op.gain.cols, widened_gain);
  return {mixed, op.gain.cols, widened_gain, 0, op.eps};
}

// `strips` has the head's whole state, and `tokens` room for a chunk.
template <class T>
void run_delta_head(const DeltaNet& op, const DeltaInputs<T>& inputs, int head, float* strips,
                    DeltaTokens tokens) {
  const DeltaHeads& heads = op.heads;
  const SequenceSpan& span = inputs.span();
  const auto for_each_strip = [&](const auto& visit) {
    for (int64_t column = 0; column < heads.value_dim; column += Strip::kWidth)
      visit(Strip(strips + column * heads.key_dim, heads.key_dim), column);
  };
  const auto for_each_line = [&](int slot, const auto& visit) {
    float* stored = row_of<float>(op.states, slot) + int64_t{head} * heads.key_dim * heads.value_dim;
    for (int64_t row = 0; row < heads.key_dim; ++row) {
      for_each_strip([&](Strip strip, int64_t column) {
        visit(stored + row * heads.value_dim + column, std::min(Strip::kWidth, heads.value_dim - column),
              strip[row]);
      });
    }
  };
  const auto keep = [&](int slot) {
    for_each_line(slot, [](float* stored, int64_t width, const float* own) { copy(own, width, stored); });
  };

  if (span.begin() == 0) {
    for_each_strip([](Strip strip, int64_t) { strip.clear(); });
  } else {
    for_each_line(span.read_slot,
                  [](const float* stored, int64_t width, float* own) { copy(stored, width, own); });
  }
  for (int first = span.begin(); first <= span.end(); first += kChunk) {
    span.for_slots_at(first, keep);
    const int count = std::min(kChunk, span.end() - first);
    const int replayed = std::max(span.first_position - first, 0);
    for (int t = 0; t < count; ++t) inputs.fill(tokens[t], first + t, head);
    for_each_strip([&](Strip strip, int64_t column) {
      for (int t = 0; t < count; ++t) tokens[t].advance(strip, column, t >= replayed);
    });
    for (int t = replayed; t < count; ++t) {
      float* mixed = tokens[t].mixed;
      const T* gates = inputs.channels(first + t, heads.output_gates_of(head));
      T* out = row_of<T>(op.out, span.row_of(first + t)) + head * heads.value_dim;
      output_norm<T>(op, mixed, tokens[t].update).apply(nullptr, mixed);
      for_each_vector(heads.value_dim, [=](int64_t i, int64_t left) {
        store(out + i, load(mixed + i) * silu(load(gates + i, left)), left);
      });
    }
  }
}

template <class T>
void run(const DeltaNet& op, Job& job) {
  const DeltaHeads& heads = op.heads;
  const View<float> taps = taps_by_channel<T>(op, job);
  const auto strips = job.per_worker<float>(1, Strip::padded(heads.value_dim) * heads.key_dim);
  const auto tokens = job.per_worker<float>(kChunk, DeltaTokens::width(heads));
  const int64_t spans = job.is_rehearsal() ? 0 : *op.counts.data<int32_t>();
  job.for_each(spans * heads.value, [&](int64_t task, int worker) {
    run_delta_head(op, DeltaInputs<T>(op, taps, task / heads.value), task % heads.value, strips[worker].data,
                   DeltaTokens(tokens[worker], heads));
  });

  // The snapshot comes first, since it may need rows that the sequence's own slot is about to lose.
  job.for_each(op.states ? spans : 0, [&](int64_t index, int) {
    const DeltaInputs<T> inputs(op, taps, index);
    const SequenceSpan& span = inputs.span();
    if (span.snapshot_slot >= 0) inputs.remember(span.snapshot_slot, span.snapshot_position);
    if (span.write_slot >= 0) inputs.remember(span.write_slot, span.end());
  });
}

}  // namespace tonic::cpu::TONIC_ISA
