#include "train/step/muon.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>

#include "core/sizes.h"

namespace tonic {
namespace {

// Enough to fill a GPU several times over. A stack's memory is the activations', which are dead by now.
constexpr int64_t kStackElements = 1 << 26;

// The root mean square of a typical AdamW step, over its learning rate.
constexpr float kAdamRms = 0.2F;

void emit_stack(Program& program, std::span<const MuonMatrix> matrices, const Tensor& controls,
                const Tensor& gradient_norm) {
  const MuonMatrix& sample = matrices.front();
  const int64_t rows = sample.master.rows;
  const int64_t cols = sample.master.cols;
  const int64_t count = std::ssize(matrices);
  const Tensor stack =
      program.temporary((sample.weight ? sample.weight : sample.master).dtype, count * rows, cols);
  for (int64_t i = 0; i < count; ++i) {
    program.emit(MuonDirection{.controls = controls,
                               .gradient_norm = gradient_norm,
                               .gradient = matrices[i].gradient,
                               .momentum = matrices[i].momentum,
                               .direction = stack.slice(i * rows, rows),
                               .first_draw = matrices[i].first_draw});
  }
  program.emit(Orthogonalise{stack, count});
  for (int64_t i = 0; i < count; ++i) {
    program.emit(MuonUpdate{.controls = controls,
                            .gradient_norm = gradient_norm,
                            .direction = stack.slice(i * rows, rows),
                            .master = matrices[i].master,
                            .weight = matrices[i].weight,
                            .scale = kAdamRms * std::sqrt(static_cast<float>(std::max(rows, cols))),
                            .decays = matrices[i].decays,
                            .first_draw = matrices[i].first_draw});
  }
}

}  // namespace

void emit_muon(Program& program, const std::vector<MuonMatrix>& matrices, const Tensor& controls,
               const Tensor& gradient_norm) {
  std::map<std::pair<int64_t, int64_t>, std::vector<MuonMatrix>> by_shape;
  for (const MuonMatrix& matrix : matrices)
    by_shape[{matrix.master.rows, matrix.master.cols}].push_back(matrix);
  for (const auto& [shape, alike] : by_shape) {
    const int64_t total = std::ssize(alike);
    const int64_t stacks = ceil_div(total, ceil_div(kStackElements, shape.first * shape.second));
    for (int64_t i = 0; i < stacks; ++i) {
      emit_stack(program, {alike.begin() + i * total / stacks, alike.begin() + (i + 1) * total / stacks},
                 controls, gradient_norm);
    }
  }
}

}  // namespace tonic
