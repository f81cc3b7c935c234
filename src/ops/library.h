#pragma once

// The ops of the kernel library (include/tonic). They are wider forms of what a decoder needs, and share its
// kernels. The conventions of ops/forward.h and ops/training.h hold.

#include <array>
#include <string_view>
#include <tuple>

#include "ops/records.h"
#include "ops/tensor.h"

namespace tonic {

// Where the heads of a [sequences, length, heads, dim] operand lie, if not in that order. Its Tensor is then
// one row that spans them all. Strides are in elements, and a head's elements are consecutive.
struct HeadLayout {
  int64_t length = 0;  // Zero for the usual matrix of tokens.
  int64_t sequence = 0;
  int64_t token = 0;
  int64_t head = 0;

  TONIC_PORTABLE explicit operator bool() const { return length > 0; }
  TONIC_PORTABLE int64_t offset(int64_t row, int64_t head_index) const {
    return row / length * sequence + row % length * token + head_index * head;
  }
};

// target[i . target_strides] = source[i . source_strides], for each index i within `extents`. Both tensors
// are one row that spans all of their elements.
struct Relayout {
  static constexpr std::string_view kName = "relayout";
  using Sizes = std::array<int64_t, 4>;
  Tensor source;
  Tensor target;
  Sizes extents;
  Sizes source_strides;
  Sizes target_strides;

  auto operands() { return std::tie(source, target); }
};

// Of each row. A row that is all minus infinity gives zeros.
struct Softmax {
  static constexpr std::string_view kName = "softmax";
  Tensor x;
  Tensor out;

  auto operands() { return std::tie(x, out); }
};

struct SoftmaxGrad {
  static constexpr std::string_view kName = "softmax_grad";
  Tensor d_out;
  Tensor out;
  Tensor d_x;

  auto operands() { return std::tie(d_out, out, d_x); }
};

// Rotates each head of row t by the angles in row positions[t] of the tables, or without positions in row
// t % their height. Its gradient is the inverse rotation. On a GPU, a position outside the tables gives NaN.
struct Rope {
  static constexpr std::string_view kName = "rope";
  Tensor x;
  Tensor cos;  // wide [positions, head_dim / 2]
  Tensor sin;
  Tensor positions;  // Optional i32 [tokens, 1]
  Tensor out;
  bool interleaved = false;  // Element 2i pairs with 2i + 1, instead of i with i + head_dim / 2.
  bool inverse = false;
  HeadLayout x_layout;  // Optional. On a GPU, its strides are multiples of 16 bytes.

  auto operands() { return std::tie(x, cos, sin, positions, out); }
};

// Attention over separate queries, keys and values, in sequences that need not have as many of each. A
// sequence's last query has the position of its last key. A query that sees no key gives zeros.
struct Attend {
  static constexpr std::string_view kName = "attend";
  Tensor q;         // [queries, q_width]
  Tensor k;         // [keys, kv_width]
  Tensor v;         // Likewise.
  Tensor starts;    // Optional i32 [sequences + 1, 1]: the rows that bound the sequences, in q and k alike.
  Tensor key_mask;  // Optional u8 [keys, 1]: zero hides a key, whose rows may then hold anything.
  Tensor sinks;     // Optional, as in Attention.
  Tensor out;
  Tensor log_sums;    // wide [queries, query heads]
  int64_t sequences;  // Without `starts`, they are all of one size.
  Heads heads;
  float scale;
  bool causal = false;
  int32_t window = 0;  // Unless zero, a query sees only keys that are nearer than this.

  // Optional, and only on a GPU. Their strides are positive multiples of 16 bytes. With `starts`, their
  // length is that of the whole batch.
  HeadLayout q_layout;
  HeadLayout k_layout;
  HeadLayout v_layout;

  int64_t queries() const { return out.rows; }
  int64_t keys() const { return k_layout ? (starts ? 1 : sequences) * k_layout.length : k.rows; }

  auto operands() { return std::tie(q, k, v, starts, key_mask, sinks, out, log_sums); }
};

// SinkGrad gives the rest.
struct AttendGrad {
  static constexpr std::string_view kName = "attend_grad";
  Tensor d_out;
  Attend forward;
  Tensor d_q;  // These three are matrices of tokens, whatever the forward op's layouts.
  Tensor d_k;
  Tensor d_v;

  auto operands() { return std::tuple_cat(std::tie(d_out, d_q, d_k, d_v), forward.operands()); }
};

}  // namespace tonic
