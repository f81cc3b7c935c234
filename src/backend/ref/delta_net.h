#pragma once

// A token at a time, keeping every state for the gradient.

#include "backend/ref/training.h"

namespace tonic::ref {

inline double silu(double x) { return x * sigmoid(x); }
inline double silu_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

inline std::span<const SequenceSpan> spans_of(const DeltaNet& op) {
  return {op.spans.data<SequenceSpan>(), static_cast<size_t>(*op.counts.data<int32_t>())};
}

// Everything that the forward pass computes for one span. Row t of each matrix is position span.begin() + t.
struct DeltaTrace {
  static constexpr int kLead = DeltaHeads::kMaxTaps - 1;  // `inputs` has this many rows before those.

  DeltaTrace(const DeltaNet& its_op, const SequenceSpan& its_span) : op(its_op), span(its_span) {
    read_inputs();
    for (int t = 0; t < length; ++t) {
      convolve(t);
      for (int head = 0; head < heads.value; ++head) advance(t, head);
    }
  }

  static Tensor history_row(const DeltaNet& op, int slot, int position) {
    const int64_t width = op.heads.history_width();
    return op.histories.slice(slot, 1).view(position % DeltaHeads::kHistoryRows * width, 1, width);
  }

  // The input that a tap multiplies.
  int tapped_row(int t, int64_t tap) const { return t + kLead + 1 + static_cast<int>(tap - op.filter.cols); }

  double gate(int t, int column) const { return inputs[t + kLead][heads.convolved_width() + column]; }
  double strength(int t, int head) const {
    return op.max_strength * sigmoid(gate(t, heads.strength_column(head)));
  }
  double step(int t, int head) const { return gate(t, heads.step_column(head)) + step_biases[0][head]; }
  double rate(int head) const { return std::exp(log_rates[0][head]); }
  double log_decay(int t, int head) const { return -rate(head) * std::log1p(std::exp(step(t, head))); }

  // A query's or a key's norm is an RMS norm with these.
  double norm_eps() const { return static_cast<double>(DeltaNet::kEps) / heads.key_dim; }
  std::vector<double> norm_gain(int channel) const {
    const double gain = 1 / std::sqrt(heads.key_dim);
    return std::vector(heads.key_dim, channel < heads.key_width() ? gain * gain : gain);
  }

  // Row i of a head's matrix, in a row of states.
  auto line(auto state, int head, int i) const {
    return state.subspan((head * heads.key_dim + i) * heads.value_dim, heads.value_dim);
  }
  auto of_head(auto row, int head) const { return row.subspan(head * heads.value_dim, heads.value_dim); }

  const DeltaNet& op;
  const SequenceSpan& span;
  const DeltaHeads& heads = op.heads;
  int length = span.end() - span.begin();
  Matrix filter{op.filter};
  Matrix log_rates{op.log_rates};
  Matrix step_biases{op.step_biases};
  Matrix projected{op.projected.slice(span.first_row, span.rows)};

  Matrix inputs{kLead + length, heads.history_width()};
  Matrix convolved{length, heads.convolved_width()};
  Matrix activated{length, heads.convolved_width()};
  Matrix qkv{length, heads.convolved_width()};
  Matrix states{length + 1, heads.state_elements()};  // Before each token, and after the last.
  Matrix errors{length, heads.value_width()};         // The updates, before their strengths.
  Matrix mixed{length, heads.value_width()};

 private:
  void read_inputs() {
    if (span.begin() > 0) std::ranges::copy(Matrix(op.states.slice(span.read_slot, 1))[0], states[0].begin());
    for (int position = std::max(span.begin() - kLead, 0); position < span.end(); ++position) {
      const Values row = inputs[position - span.begin() + kLead];
      if (position < span.first_position) {
        std::ranges::copy(Matrix(history_row(op, span.read_slot, position))[0], row.begin());
        continue;
      }
      for (int channel = 0; channel < heads.convolved_width(); ++channel)
        row[channel] = projected[position - span.first_position][heads.column_of(channel)];
      std::ranges::copy(Matrix(op.gates.slice(span.row_of(position), 1))[0], &row[heads.convolved_width()]);
    }
  }

  void convolve(int t) {
    for (int channel = 0; channel < heads.convolved_width(); ++channel) {
      for (int64_t tap = 0; tap < op.filter.cols; ++tap)
        convolved[t][channel] += filter[channel][tap] * inputs[tapped_row(t, tap)][channel];
      qkv[t][channel] = activated[t][channel] = silu(convolved[t][channel]);
    }
    for (int first = 0; first < 2 * heads.key_width(); first += heads.key_dim)
      normalise(qkv[t].subspan(first, heads.key_dim), norm_gain(first), norm_eps());
  }

  void advance(int t, int head) {
    const ConstValues q = qkv[t].subspan(heads.queries_of(head / heads.group()));
    const ConstValues k = qkv[t].subspan(heads.keys_of(head / heads.group()));
    const double decay = std::exp(log_decay(t, head));
    const Values error = of_head(errors[t], head);
    add_scaled(error, qkv[t].subspan(heads.values_of(head)));
    for (int i = 0; i < heads.key_dim; ++i) add_scaled(error, line(states[t], head, i), -decay * k[i]);
    for (int i = 0; i < heads.key_dim; ++i) {
      const Values after = line(states[t + 1], head, i);
      add_scaled(after, line(states[t], head, i), decay);
      add_scaled(after, error, strength(t, head) * k[i]);
      add_scaled(of_head(mixed[t], head), after, q[i]);
    }
  }
};

inline void run(const DeltaNet& op) {
  const auto store = [](ConstValues values, const Tensor& row) {
    convert(values.data(), DType::f64, row.data(), row.dtype, row.cols);
  };
  for (const SequenceSpan& span : spans_of(op)) {
    DeltaTrace trace(op, span);
    for (int row = 0; row < span.rows; ++row) {
      const Values out = trace.mixed[span.first_position - span.begin() + row];
      normalise(out, Matrix(op.gain)[0], op.eps);
      for (int i = 0; i < op.out.cols; ++i)
        out[i] *= silu(trace.projected[row][op.heads.column_of(op.heads.convolved_width() + i)]);
      store(out, op.out.slice(span.first_row + row, 1));
    }
    for (const auto& [slot, end] :
         {std::pair(span.snapshot_slot, span.snapshot_position), {span.write_slot, span.end()}}) {
      if (slot < 0) continue;
      const int boundary = end / SequenceSpan::kChunk * SequenceSpan::kChunk;
      store(trace.states[boundary - span.begin()], op.states.slice(slot, 1));
      for (int position = std::max(boundary - DeltaTrace::kLead, 0); position < end; ++position)
        store(trace.inputs[position - span.begin() + DeltaTrace::kLead],
              DeltaTrace::history_row(op, slot, position));
    }
  }
}

// Each step takes one token's gradients one stage further back.
class DeltaBackward {
 public:
  explicit DeltaBackward(const DeltaNetGrad& op) : op_(op) {
    for (const SequenceSpan& span : spans_of(op.forward)) {
      const DeltaTrace trace(op.forward, span);
      std::vector<double> d_state(heads_.state_elements());
      for (int t = span.rows; t-- > 0;) {
        std::vector<double> d_qkv(heads_.convolved_width());
        for (int head = 0; head < heads_.value; ++head)
          through_rule(trace, t, head, through_norm(trace, t, head), d_state, d_qkv);
        through_convolution(trace, t, d_qkv);
      }
    }
  }

  void store() const {
    d_projected_.store(op_.d_projected);
    d_gates_.store(op_.d_gates);
    d_filter_.store(op_.d_filter);
    d_log_rates_.store(op_.d_log_rates);
    d_step_biases_.store(op_.d_step_biases);
    d_gain_.store(op_.d_gain);
  }

 private:
  std::vector<double> through_norm(const DeltaTrace& trace, int t, int head) {
    const ConstValues mixed = trace.of_head(trace.mixed[t], head);
    const ConstValues d_out = trace.of_head(d_out_[trace.span.row_of(t)], head);
    const double factor = inverse_rms(mixed, op_.forward.eps);
    std::vector<double> gradient(heads_.value_dim);
    for (int i = 0; i < heads_.value_dim; ++i) {
      const int column = heads_.column_of(heads_.output_gates_of(head) + i);
      const double gate = trace.projected[t][column];
      d_projected_[trace.span.row_of(t)][column] =
          d_out[i] * mixed[i] * factor * gain_[0][i] * silu_slope(gate);
      gradient[i] = d_out[i] * silu(gate);
    }
    unnormalise(gradient, mixed, gain_[0], d_gain_[0], op_.forward.eps);
    return gradient;
  }

  void through_rule(const DeltaTrace& trace, int t, int head, ConstValues d_mixed, Values d_state,
                    Values d_qkv) {
    const int q = heads_.queries_of(head / heads_.group());
    const int k = heads_.keys_of(head / heads_.group());
    const ConstValues qkv = trace.qkv[t];
    const ConstValues error = trace.of_head(trace.errors[t], head);
    const double strength = trace.strength(t, head);
    const double decay = std::exp(trace.log_decay(t, head));
    std::vector<double> d_update(heads_.value_dim);
    for (int i = 0; i < heads_.key_dim; ++i) {
      const Values line = trace.line(d_state, head, i);
      d_qkv[q + i] += dot(d_mixed, trace.line(trace.states[t + 1], head, i));
      add_scaled(line, d_mixed, qkv[q + i]);
      d_qkv[k + i] += strength * dot(line, error);
      add_scaled(d_update, line, qkv[k + i]);
    }
    add_scaled(d_qkv.subspan(heads_.values_of(head), heads_.value_dim), d_update, strength);
    double d_log_decay = 0;
    for (int i = 0; i < heads_.key_dim; ++i) {
      const Values line = trace.line(d_state, head, i);
      const ConstValues before = trace.line(trace.states[t], head, i);
      d_qkv[k + i] -= decay * strength * dot(before, d_update);
      add_scaled(line, d_update, -strength * qkv[k + i]);
      for (double& value : line) value *= decay;
      d_log_decay += dot(line, before);
    }

    const Values d_gates = d_gates_[trace.span.row_of(t)];
    const double d_step = -d_log_decay * trace.rate(head) * sigmoid(trace.step(t, head));
    d_gates[heads_.strength_column(head)] =
        dot(d_update, error) * strength * (1 - strength / op_.forward.max_strength);
    d_gates[heads_.step_column(head)] = d_step;
    d_step_biases_[0][head] += d_step;
    d_log_rates_[0][head] += d_log_decay * trace.log_decay(t, head);
  }

  void through_convolution(const DeltaTrace& trace, int t, Values d_qkv) {
    std::vector<double> unused(heads_.key_dim);
    for (int first = 0; first < 2 * heads_.key_width(); first += heads_.key_dim) {
      unnormalise(d_qkv.subspan(first, heads_.key_dim), trace.activated[t].subspan(first, heads_.key_dim),
                  trace.norm_gain(first), unused, trace.norm_eps());
    }
    for (int channel = 0; channel < heads_.convolved_width(); ++channel) {
      const double gradient = d_qkv[channel] * silu_slope(trace.convolved[t][channel]);
      for (int64_t tap = 0; tap < op_.d_filter.cols; ++tap) {
        const int row = trace.tapped_row(t, tap);
        if (row < DeltaTrace::kLead) continue;
        d_filter_[channel][tap] += gradient * trace.inputs[row][channel];
        d_projected_[trace.span.row_of(row - DeltaTrace::kLead)][heads_.column_of(channel)] +=
            gradient * trace.filter[channel][tap];
      }
    }
  }

  const DeltaNetGrad& op_;
  const DeltaHeads& heads_ = op_.forward.heads;
  Matrix gain_{op_.forward.gain};
  Matrix d_out_{op_.d_out};
  Matrix d_projected_{op_.d_projected.rows, op_.d_projected.cols};
  Matrix d_gates_{op_.d_gates.rows, op_.d_gates.cols};
  Matrix d_filter_{op_.d_filter};
  Matrix d_log_rates_{op_.d_log_rates};
  Matrix d_step_biases_{op_.d_step_biases};
  Matrix d_gain_{op_.d_gain};
};

inline void run(const DeltaNetGrad& op) { DeltaBackward(op).store(); }

}  // namespace tonic::ref
