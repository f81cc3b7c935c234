// The shapes of ops/collective.h.

#include <algorithm>

#include "ops/check/shape_checker.h"
#include "ops/communicator.h"

namespace tonic {

void ShapeChecker::operator()(const Collective& op) const {
  like("whole", op.whole, op.whole);
  if (op.kind == Collective::Kind::all_reduce) return;
  const int rank = op.ranks->rank();
  const int size = op.ranks->size();
  if (op.kind == Collective::Kind::all_to_all) {
    shape("whole", op.whole, op.whole.dtype, size, op.whole.cols);
    like("part", op.part, op.whole);
    return;
  }
  if (std::ssize(op.bounds) != size + 1 || op.bounds.front() != 0 || op.bounds.back() != op.whole.rows ||
      !std::ranges::is_sorted(op.bounds))
    reject("whole", op.whole, "divided among the ranks by the bounds");
  const int64_t rows = op.bounds[rank + 1] - op.bounds[rank];
  if (rows > 0 || op.part) shape("part", op.part, op.whole.dtype, rows, op.whole.cols);
}

void ShapeChecker::operator()(const Clear& op) const { like("x", op.x, op.x); }

}  // namespace tonic
