// The delta rule a token at a time, without matrix cores. The passes are those of cpu/simd/delta_net_grad.h.
//
// Eight lanes hold one column of a head's matrix, each taking every eighth row. A sum down the column runs
// along each lane's rows, and then up wave_reduce's tree. A slot holds each head's state as
// [value_dim][key_dim].

#include "backend/gpu/delta_net/operands.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kAnchor = kChunk;
constexpr int kLanesInColumn = 8;
constexpr int kColumnsInBlock = kThreads / kLanesInColumn;

// Each head's blocks lie side by side across the grid. Lanes past its last column repeat that, and write
// nothing.
template <int kMostRows>
class Column {
 public:
  __device__ __forceinline__ Column(int rows, int columns) : rows_(rows) {
    const int blocks_in_head = (columns + kColumnsInBlock - 1) / kColumnsInBlock;
    const int wanted = blockIdx.x % blocks_in_head * kColumnsInBlock + threadIdx.x / kLanesInColumn;
    head = blockIdx.x / blocks_in_head;
    index = min(wanted, columns - 1);
    exists = wanted < columns;
  }

  __device__ bool leads() const { return exists && threadIdx.x % kLanesInColumn == 0; }

  __device__ __forceinline__ void clear() { values_ = {}; }

  __device__ __forceinline__ void load_from(const float* source) {
    for_rows([&](int i, int row) { values_[i] = source[row]; });
  }

  __device__ __forceinline__ void store_to(float* target) const {
    if (exists) for_rows([&](int i, int row) { target[row] = values_[i]; });
  }

  template <class T>
  __device__ __forceinline__ float dot(const T* weights) const {
    float sum = 0;
    for_rows([&](int i, int row) { sum = fmaf(values_[i], static_cast<float>(weights[row]), sum); });
    return wave_reduce<kLanesInColumn>(sum, Sum{});
  }

  // column = decay * column + factor * weights
  template <class T>
  __device__ __forceinline__ void update(float decay, const T* weights, float factor) {
    for_rows([&](int i, int row) {
      values_[i] = fmaf(values_[i], decay, static_cast<float>(weights[row]) * factor);
    });
  }

  int head;
  int index;
  bool exists;

 private:
  template <class Visit>
  __device__ __forceinline__ void for_rows(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kMostRows / kLanesInColumn; ++i) {
      if (const int row = i * kLanesInColumn + threadIdx.x % kLanesInColumn; row < rows_) visit(i, row);
    }
  }

  int rows_;
  Floats<kMostRows / kLanesInColumn> values_;
};

template <class T>
struct Token {
  const T* q;
  const T* k;
  const T* v;
  float decay;
  float strength;

  __device__ __forceinline__ Token(const DeltaOperands<T>& op, int staged_row, int head)
      : q(op.qkv[staged_row] + op.heads.queries_of(head / op.heads.group())),
        k(q + op.heads.key_width()),
        v(op.qkv[staged_row] + op.heads.values_of(head)),
        decay(expf(op.gates[op.index_of(staged_row, head)].log_decay)),
        strength(op.gates[op.index_of(staged_row, head)].strength) {}
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) recur(const DeltaOperands<T> op) {
  begin_kernel();
  Column<kMaxKeyDim> state(op.heads.key_dim, op.heads.value_dim);
  const int column = state.head * op.heads.value_dim + state.index;
  const auto in_slot = [&](int slot) { return op.states[slot] + column * op.heads.key_dim; };
  op.for_my_spans([&](const SequenceSpan& span) {
    state.clear();
    if (span.begin() > 0 && state.exists) state.load_from(in_slot(span.read_slot));
#pragma unroll 1
    for (int position = span.begin();; ++position) {
      span.for_slots_at(position, [&](int slot) { state.store_to(in_slot(slot)); });
      if (position == span.end()) break;
      const Token<T> token(op, span.staged_row_of(position), state.head);
      const float update =
          token.strength * (static_cast<float>(token.v[state.index]) - token.decay * state.dot(token.k));
      state.update(token.decay, token.k, update);
      if (position < span.first_position) continue;
      const float mixed = state.dot(token.q);
      if (!state.leads()) continue;
      store(op.mixed[span.row_of(position)] + column, Floats<1>{mixed});
      if (op.updates) store(op.updates[span.row_of(position)] + column, Floats<1>{update});
    }
    if (op.states) op.remember(span);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) recur_values_grad(const DeltaOperands<T> op) {
  begin_kernel();
  Column<kMaxKeyDim> d_state(op.heads.key_dim, op.heads.value_dim);
  const int column = d_state.head * op.heads.value_dim + d_state.index;
  op.for_my_spans([&](const SequenceSpan& span) {
    d_state.clear();
    float later_decay = 0;
#pragma unroll 1
    for (int row = span.first_row + span.rows; row-- > span.first_row;) {
      const Token<T> token(op, row, d_state.head);
      d_state.update(later_decay, token.q, static_cast<float>(op.d_mixed[row][column]));
      const float d_value = token.strength * d_state.dot(token.k);
      d_state.update(1, token.k, -d_value);
      if (d_state.leads()) store(op.d_values[row] + column, Floats<1>{d_value});
      later_decay = token.decay;
    }
  });
}

// What one element of a key gets from the pass over the transpose of S. Then its share of ln(decay)'s
// gradient.
struct KeyTerms {
  float d_q;
  float d_k;
};

// `anchors` has a row for every kAnchor of the batch's.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    recur_keys_grad(const DeltaOperands<T> op, KeyTerms* all_terms, Matrix<float> anchors) {
  begin_kernel();
  const DeltaHeads& heads = op.heads;
  Column<kMaxValueDim> matrix(heads.value_dim, heads.key_dim);
  const int values = matrix.head * heads.value_dim;
  const auto terms_of = [&](int row) {
    return all_terms + op.index_of(row, matrix.head) * heads.key_dim + matrix.index;
  };
  const auto anchor_of = [&](int row) {
    return anchors[row / kAnchor] + (matrix.head * heads.key_dim + matrix.index) * heads.value_dim;
  };
  op.for_my_spans([&](const SequenceSpan& span) {
    const int end = span.first_row + span.rows;
    const auto ends_at_anchor = [&](int row) {
      return (row + 1 - span.first_row) % kAnchor == 0 && row + 1 < end;
    };
    matrix.clear();
#pragma unroll 1
    for (int row = span.first_row; row < end; ++row) {
      const Token<T> token(op, row, matrix.head);
      const float d_k = -token.decay * matrix.dot(op.d_values[row] + values);
      matrix.update(token.decay, op.updates[row] + values, static_cast<float>(token.k[matrix.index]));
      const float d_q = matrix.dot(op.d_mixed[row] + values);
      if (matrix.leads()) *terms_of(row) = {d_q, d_k};
      if (ends_at_anchor(row)) matrix.store_to(anchor_of(row));
    }

    matrix.clear();
    float later_decay = 0;
    float d_log_decay = 0;
#pragma unroll 1
    for (int row = end; row-- > span.first_row;) {
      const Token<T> token(op, row, matrix.head);
      const auto q = static_cast<float>(token.q[matrix.index]);
      const auto k = static_cast<float>(token.k[matrix.index]);
      if (ends_at_anchor(row)) d_log_decay = later_decay * matrix.dot(anchor_of(row));
      matrix.update(later_decay, op.d_mixed[row] + values, q);
      const float through_write = matrix.dot(op.updates[row] + values);
      matrix.update(1, op.d_values[row] + values, -k);
      later_decay = token.decay;
      if (!matrix.leads()) continue;
      const auto [d_q, d_k] = *terms_of(row);
      terms_of(row)->d_q = d_log_decay += q * d_q + k * (d_k - through_write);
      store(op.d_key_of(row, matrix.head, 0) + matrix.index, Floats<1>{d_q});
      store(op.d_key_of(row, matrix.head, 1) + matrix.index, Floats<1>{d_k + through_write});
    }
  });
}

// A thread takes one head of one token.
template <class T>
__global__ void sum_gate_terms(const DeltaOperands<T> op, const KeyTerms* terms) {
  begin_kernel();
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item >= op.updates.rows * op.heads.value) return;
  HeadGatesGrad sums{};
  for (int i = 0; i < op.heads.key_dim; ++i) sums.d_log_decay += terms[item * op.heads.key_dim + i].d_q;
  for (int64_t i = item * op.heads.value_dim; i < (item + 1) * op.heads.value_dim; ++i)
    sums.product = add_dot(sums.product, load<1>(op.d_values.data + i), load<1>(op.updates.data + i));
  op.d_gates[item] = sums;
}

}  // namespace

void add_recurrent_rule(Steps& steps, const Device& device, const DeltaProblem& problem,
                        const std::function<void()>& add_outputs) {
  const DeltaHeads& heads = problem.op.heads;
  const DType dtype = problem.qkv.dtype;
  const auto over = [&](int columns) {
    return Grid{blocks(heads.value * ceil_div(columns, kColumnsInBlock), problem.span_blocks()), kThreads};
  };
  steps.add(for_dtype(dtype, [&]<class T>(T) {
    return bind_kernel("recur", device, recur<T>, over(heads.value_dim), problem);
  }));
  add_outputs();
  if (!problem.updates) return;

  const int64_t rows = problem.updates.rows;
  const Tensor terms = steps.scratch(DType::f32, rows, problem.d_keys.cols);
  const Tensor anchors = steps.scratch(DType::f32, ceil_div(rows, kAnchor), heads.state_elements());
  steps.add(for_dtype(dtype, [&]<class T>(T) {
    return in_turn(
        0, {bind_kernel("recur_values_grad", device, recur_values_grad<T>, over(heads.value_dim), problem),
            bind_kernel("recur_keys_grad", device, recur_keys_grad<T>, over(heads.key_dim), problem, terms,
                        anchors),
            bind_kernel("sum_gate_terms", device, sum_gate_terms<T>,
                        {blocks(ceil_div(rows * heads.value, kThreads)), kThreads}, problem, terms)});
  }));
}

}  // namespace tonic::gpu
