#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ops/op.h"

namespace tonic {

// A flat list of ops, run in order. Its tensors belong either to some Pool, or to the program as temporaries:
// values that live within one run, in memory that the planner shares out.
class Program {
 public:
  // From here on, each dense Linear is appended as a Projection, with the ops beside it that one can hold.
  // Such a program has no backward pass.
  void fuse_projections() { fuses_projections_ = true; }

  // Declares an output of the next op to be emitted.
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

  // The index of the op that produces a temporary; nothing for any other tensor.
  std::optional<size_t> writer_of(const Tensor& tensor) const;

 private:
  void append(Op op);
  Op as_projection(Op op);

  std::vector<Op> ops_;
  std::unordered_map<std::shared_ptr<Storage>, size_t> writers_;
  std::vector<size_t> segment_ends_;
  bool fuses_projections_ = false;
};

}  // namespace tonic
