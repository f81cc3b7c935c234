#include "model/cut.h"

#include <algorithm>

namespace tonic {
namespace {

Cut::Run overlap(const Cut::Run& run, int64_t first, int64_t count) {
  const int64_t begin = std::max(run.first, first);
  return {begin, std::min(run.first + run.count, first + count) - begin};
}

}  // namespace

int64_t Cut::rows() const {
  int64_t count = 0;
  for (const Run& run : row_runs) count += run.count;
  return count;
}

bool Cut::touches(int64_t first_row, int64_t row_count) const {
  return std::ranges::any_of(row_runs,
                             [&](const Run& run) { return overlap(run, first_row, row_count).count > 0; });
}

void Cut::upload(Backend& backend, const Tensor& target, int64_t first_row, int64_t row_count,
                 const void* source) const {
  const int64_t stride = whole_row_bytes(target);
  const int64_t width = target.row_bytes();
  std::vector<std::byte> narrowed;
  for (int64_t placed = 0; const Run& run : row_runs) {
    if (const Run given = overlap(run, first_row, row_count); given.count > 0) {
      const auto* bytes = static_cast<const std::byte*>(source) + (given.first - first_row) * stride;
      if (width < stride) {
        narrowed.resize(given.count * width);
        for (int64_t row = 0; row < given.count; ++row)
          std::copy_n(bytes + row * stride + cols.first * stride / whole_cols, width, &narrowed[row * width]);
        bytes = narrowed.data();
      }
      backend.upload_rows(target, placed + given.first - run.first, given.count, bytes);
    }
    placed += run.count;
  }
}

}  // namespace tonic
