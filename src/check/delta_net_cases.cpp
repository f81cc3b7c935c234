#include <array>

#include "check/cases.h"

namespace tonic {
namespace {

// On tensor cores, an output comes by way of these in bf16: q, k, v, the state, the errors, the two
// triangles, the updates, S^T q and the output itself. The gradient has that and as much again.
constexpr int kDeltaRoundings = 10;

// A layer whose heads remember from a few tokens to a few hundred.
class DeltaLayer {
 public:
  DeltaLayer(Rig& rig, const DeltaHeads& heads, int64_t taps, int64_t slots)
      : rig_(rig),
        op_{.filter = rig.activations(heads.convolved_width(), taps, 0.5),
            .log_rates = rig.activations(1, heads.value, 1.5),
            .step_biases = rig.activations(1, heads.value, 1, -3),
            .gain = rig.activations(1, heads.value_dim, 0.3, 1),
            .heads = heads,
            .max_strength = heads.interleaved ? 1.0F : 2.0F,
            .eps = kEps} {
    if (slots == 0) return;
    op_.states = rig.poisoned(rig.wide(), slots, heads.state_elements());
    op_.histories = rig.poisoned(rig.dtype(), slots, heads.history_elements());
  }

  Tensor projected(int64_t rows) const { return rig_.activations(rows, op_.heads.width()); }
  Tensor gates(int64_t rows) const { return rig_.activations(rows, int64_t{2} * op_.heads.value); }
  Tensor output(int64_t rows) const {
    return rig_.output("out", rows, op_.heads.value_width(), kDeltaRoundings);
  }

  DeltaNet emit(const std::vector<Piece>& pieces, const Tensor& projected, const Tensor& gates,
                const Tensor& out) const {
    const BatchInputs batch = rig_.batch(pieces);
    DeltaNet op = op_;
    std::tie(op.projected, op.gates, op.out) = std::tie(projected, gates, out);
    std::tie(op.spans, op.chunks, op.counts) = std::tie(batch.spans, batch.chunks, batch.span_counts);
    if (pieces.front().pages.empty()) op.states = op.histories = {};
    return rig_.emit(op);
  }

 private:
  Rig& rig_;
  DeltaNet op_;
};

// A DeltaNet reads neither tokens nor pages, but a piece with a state has both.
Piece delta_piece(int32_t first, int length, const StateSlots& slots = {}) {
  static const std::vector<int32_t> kZeros(1024);
  const auto some = [](int count) { return std::span(kZeros).first(count); };
  return {.tokens = some(length),
          .first_position = first,
          .pages = some(slots.write < 0 ? 0 : 64),
          .states = slots};
}

void delta_net(Rig& rig, DeltaHeads heads, int64_t taps, const std::vector<int>& lengths) {
  std::vector<Piece> pieces;
  int64_t rows = 0;
  for (const int length : lengths) rows += std::ssize(pieces.emplace_back(delta_piece(0, length)).tokens);
  const DeltaLayer layer(rig, heads, taps, 0);
  DeltaNet op = layer.emit(pieces, layer.projected(rows), layer.gates(rows), layer.output(rows));

  const auto written = [&](const char* name, const Tensor& x) {
    return rig.output(name, x.rows, x.cols, 2 * kDeltaRoundings);
  };
  const auto summed = [&](const char* name, const Tensor& parameter) {
    const Tensor sums = rig.floats(rig.wide(), parameter.rows, parameter.cols);
    rig.expect(name, sums.view(0, 1, sums.count()), 2 * kDeltaRoundings);
    return sums;
  };
  op.out = {};
  rig.emit(DeltaNetGrad{rig.activations(rows, heads.value_width()), op, written("d_projected", op.projected),
                        written("d_gates", op.gates), summed("d_filter", op.filter),
                        summed("d_log_rates", op.log_rates), summed("d_step_biases", op.step_biases),
                        summed("d_gain", op.gain)});
}

// Each step extends three sequences, whose slots are NaN until they are written.
void delta_steps(Rig& rig, DeltaHeads heads, int64_t taps) {
  constexpr int kSequences = 3;
  const DeltaLayer layer(rig, heads, taps, kSequences);
  std::array<int32_t, kSequences> lengths{};
  for (const auto& step : {std::array{2, 15, 46}, {1, 1, 1}, {1, 1, 1}, {1, 35, 3}, {1, 1, 1}}) {
    std::vector<Piece> pieces;
    int64_t rows = 0;
    for (int32_t i = 0; i < kSequences; ++i) {
      pieces.push_back(delta_piece(lengths[i], step[i], {.read = i, .write = i}));
      lengths[i] += step[i];
      rows += step[i];
    }
    layer.emit(pieces, layer.projected(rows), layer.gates(rows), layer.output(rows));
  }
}

// One sequence whole, then in pieces. Then its end again, from a snapshot, and from the slot that those left.
void delta_pieces(Rig& rig, DeltaHeads heads) {
  constexpr int kLength = 95;
  const DeltaLayer layer(rig, heads, DeltaHeads::kMaxTaps, 3);
  const Tensor projected = layer.projected(kLength);
  const Tensor gates = layer.gates(kLength);
  const auto run = [&](const std::vector<Piece>& pieces) {
    const Tensor out = rig.poisoned(rig.dtype(), kLength, heads.value_width());
    for (const Piece& piece : pieces) {
      const auto own = [&](const Tensor& x) {
        return x.slice(piece.first_position, std::ssize(piece.tokens));
      };
      layer.emit({piece}, own(projected), own(gates), own(out));
    }
    for (int first = pieces.front().first_position; first < kLength; first += SequenceSpan::kChunk)
      rig.expect_exactly(fmt::format("from {}", first),
                         out.slice(first, std::min(SequenceSpan::kChunk, kLength - first)));
  };
  const StateSlots in_place{.read = 0, .write = 0};
  run({delta_piece(0, kLength)});
  run({delta_piece(0, 1, in_place), delta_piece(1, 14, in_place), delta_piece(15, 1, in_place),
       delta_piece(16, 31, in_place), delta_piece(47, 46, {0, 0, 1, 48}), delta_piece(93, 1, in_place),
       delta_piece(94, 1, in_place)});
  run({delta_piece(48, 2, {.read = 1, .write = 2}), delta_piece(50, 45, {.read = 2, .write = 2})});
  run({delta_piece(80, 15, {.read = 0, .write = 1})});
}

constexpr DeltaHeads kDeltaShapes[] = {
    {1, 2, 128, 128}, {2, 2, 96, 192}, {2, 4, 16, 32, true}, {3, 3, 7, 10}, {2, 6, 5, 3, true}};

std::string label_of(const DeltaHeads& heads) {
  return fmt::format("{}x{}x{}x{}", heads.key, heads.value, heads.key_dim, heads.value_dim);
}

}  // namespace

void add_delta_net_cases(OpCases& cases) {
  for (const DeltaHeads& heads : kDeltaShapes) {
    const int64_t taps = heads.key_dim == 5 ? 2 : 4;
    cases.add("delta_net", label_of(heads), delta_net, heads, taps, std::vector{1, 17, 150, 2, 64});
    cases.add("delta_steps", label_of(heads), delta_steps, heads, taps);
  }
}

OpCases delta_net_equalities() {
  OpCases cases;
  for (const DeltaHeads& heads : kDeltaShapes)
    cases.add("delta_pieces", label_of(heads), delta_pieces, heads).standard = Standard::namesakes;
  return cases;
}

}  // namespace tonic
