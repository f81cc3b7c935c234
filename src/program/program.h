#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ops/op.h"

namespace tonic {

// A flat list of ops, run in order. Its tensors belong either to some Pool, or to the program as temporaries:
// values that live within one run, in memory that the planner shares out.
class Program {
 public:
  // The first op that names a temporary writes it.
  Tensor temporary(DType dtype, int64_t rows, int64_t cols);
  Tensor temporary_like(const Tensor& model) { return temporary(model.dtype, model.rows, model.cols); }

  // Checks the op's shapes, appends it and hands it back, so that its outputs can be picked by name.
  template <class TypedOp>
  TypedOp emit(TypedOp op) {
    append(op);
    return op;
  }

  // Ends a run of ops whose inner values the backward pass may recompute instead of keeping.
  void end_segment() { segment_ends_.push_back(ops_.size()); }

  // Empties the program, for a pass that emits its ops again among others. Its temporaries stay its own.
  std::vector<Op> take_ops() { return std::exchange(ops_, {}); }

  const std::vector<Op>& ops() const { return ops_; }
  const std::vector<size_t>& segment_ends() const { return segment_ends_; }

  bool is_temporary(const Tensor& tensor) const { return temporaries_.contains(tensor.storage); }

 private:
  void append(Op op);

  std::vector<Op> ops_;
  std::unordered_set<std::shared_ptr<Storage>> temporaries_;
  std::vector<size_t> segment_ends_;
};

// A weight as a gradient takes it: itself, or for one in integers a temporary that an op widens it into.
Tensor widened(Program& program, const EncodedTensor& weight, int64_t cols, DType dtype);

// Which ops of a list name one storage.
struct Uses {
  size_t first;
  size_t last;
  int ops;
};

std::unordered_map<const Storage*, Uses> uses_in(const std::vector<Op>& ops);

// Removes the forward ops whose results nothing reads, such as those that close a recomputed layer.
void drop_unused_ops(Program& program);

}  // namespace tonic
