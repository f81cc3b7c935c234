#include <array>
#include <cmath>

#include "check/cases.h"

namespace tonic {
namespace {

void qkv_prepare(Rig& rig, Heads heads, int64_t rows) {
  constexpr int64_t kContext = 50;
  const int64_t width = heads.qkv_width();
  struct Variant {
    int64_t q_gains;
    int64_t k_gains;
    float clip;
  };
  for (const auto& [q_gains, k_gains, clip] : {Variant{0, 0, kNoLimit},
                                               {0, 0, 1.5F},
                                               {heads.q_width(), heads.kv_width(), kNoLimit},
                                               {heads.q_width(), heads.kv_width(), 1.5F},
                                               {heads.dim, heads.dim, kNoLimit}}) {
    const auto gain = [&](int64_t cols) { return cols > 0 ? rig.activations(1, cols, 0.3, 1) : Tensor{}; };
    const auto d_gain = [&](int64_t cols) {
      return cols > 0 ? rig.expect("d_gain", rig.floats(rig.wide(), 1, cols), 0) : Tensor{};
    };
    const QkvPrepare op =
        rig.emit(QkvPrepare{.qkv = rig.activations(rows, width, 2),
                            .q_gain = gain(q_gains),
                            .k_gain = gain(k_gains),
                            .positions = rig.given(DType::i32, rows, rig.random_ids(rows, kContext)),
                            .rotary = rig.floats(rig.wide(), kContext, heads.dim, 0.7),
                            .out = rig.output("out", rows, width),
                            .heads = heads,
                            .eps = kEps,
                            .clip = clip});
    const Tensor kept = op.q_gain || clip != kNoLimit ? op.qkv : Tensor{};
    rig.emit(QkvPrepareGrad{rig.activations(rows, width), kept, op.q_gain, op.k_gain, op.positions, op.rotary,
                            rig.output("d_qkv", rows, width), d_gain(q_gains), d_gain(k_gains), heads, kEps,
                            clip});
  }
}

// A part of each head rotates, queries grow with their positions, and values have a norm, if there are any.
void qkv_extras(Rig& rig, Heads heads, int64_t rotated) {
  constexpr int64_t kRows = 19;
  const int64_t width = heads.qkv_width();
  const auto d_gain = [&](const Tensor& gain) {
    return gain ? rig.expect("d_gain", rig.floats(rig.wide(), 1, gain.cols), 0) : Tensor{};
  };
  for (const bool has_norms : {false, true}) {
    const auto gain = [&](int count) {
      return has_norms && count > 0 ? rig.activations(1, heads.dim, 0.3) : Tensor{};
    };
    const QkvPrepare op =
        rig.emit(QkvPrepare{.qkv = rig.activations(kRows, width, 2),
                            .q_gain = gain(heads.query),
                            .k_gain = gain(heads.kv),
                            .positions = rig.given(DType::i32, kRows, rig.random_ids(kRows, kRows)),
                            .rotary = rig.floats(rig.wide(), kRows, rotated, 0.7),
                            .out = rig.output("out", kRows, width),
                            .heads = heads,
                            .eps = kEps,
                            .gain_offset = 1,
                            .normalises_values = has_norms,
                            .query_scales = rig.floats(rig.wide(), kRows, 1, 0.2, 1)});
    rig.emit(QkvPrepareGrad{rig.activations(kRows, width), op.qkv, op.q_gain, op.k_gain, op.positions,
                            op.rotary, rig.output("d_qkv", kRows, width), d_gain(op.q_gain),
                            d_gain(op.k_gain), heads, kEps, op.clip, op.gain_offset, op.normalises_values,
                            op.query_scales});
  }
}

const std::vector<int32_t> kAnyTokens(1024);

float scale_for(const Heads& heads) { return 1 / std::sqrt(static_cast<float>(heads.dim)); }

// The cases with a window have sinks too, except for the widest window.
Tensor sinks_for(Rig& rig, const Heads& heads, int window) {
  return window > 0 && window < 128 ? rig.activations(1, heads.query, 2, 1) : Tensor{};
}

void attention(Rig& rig, Heads heads, int window, const std::vector<int>& lengths) {
  std::vector<Piece> pieces;
  pieces.reserve(lengths.size());
  for (const int length : lengths) pieces.push_back({std::span(kAnyTokens).first(length)});
  const BatchInputs batch = rig.batch(pieces);
  const int64_t rows = batch.rows();

  // The weights are rounded before they mix the values. So are the output and the scores' gradients on the
  // way to d_qkv.
  const Attention op =
      rig.emit(Attention{.qkv = rig.activations(rows, heads.qkv_width(), 1.5),
                         .tiles = batch.tiles,
                         .tile_count = batch.tile_count,
                         .out = rig.output("out", rows, heads.q_width(), 2),
                         .log_sums = rig.expect("log_sums", rig.poisoned(rig.wide(), rows, heads.query), 0),
                         .heads = heads,
                         .scale = scale_for(heads),
                         .window = window,
                         .sinks = sinks_for(rig, heads, window)});
  rig.emit(AttentionGrad{rig.activations(rows, heads.q_width()), op.qkv, op.out, op.log_sums, batch.tiles,
                         batch.tile_count, rig.output("d_qkv", rows, heads.qkv_width(), 4), heads, op.scale,
                         window});
}

void sink_grad(Rig& rig, Heads heads, int64_t rows) {
  rig.emit(SinkGrad{rig.activations(rows, heads.q_width()), rig.activations(rows, heads.q_width()),
                    rig.floats(rig.wide(), rows, heads.query, 0.5, 3), rig.activations(1, heads.query),
                    rig.expect("d_sinks", rig.floats(rig.wide(), 1, heads.query), 0)});
}

// Each step extends three sequences, whose pages interleave in a cache that is NaN wherever nothing was
// stored.
void paged_attention(Rig& rig, Heads heads, int window, bool fp8_cache) {
  constexpr int kSequences = 3;
  constexpr int kPagesEach = 21;
  const std::vector<std::array<int, kSequences>> steps = {
      {5, 63, 190}, {1, 1, 1}, {1, 70, 121}, {16, 1, 7}, {1, 1, 1}};
  const Tensor cache =
      rig.poisoned(fp8_cache ? DType::fp8 : rig.dtype(), kSequences * kPagesEach, heads.page_elements());
  const Tensor rotary = rig.floats(rig.wide(), kPagesEach * kPageTokens, heads.dim, 0.7);
  std::array<std::vector<int32_t>, kSequences> pages;
  for (int page = kSequences * kPagesEach; page-- > 0;) pages[page % kSequences].push_back(page);

  std::array<int32_t, kSequences> lengths{};
  for (const auto& step : steps) {
    std::vector<Piece> pieces;
    for (int i = 0; i < kSequences; ++i) {
      pieces.push_back({std::span(kAnyTokens).first(step[i]), lengths[i], pages[i]});
      lengths[i] += step[i];
    }
    const BatchInputs batch = rig.batch(pieces);
    const QkvPrepare prepared =
        rig.emit(QkvPrepare{.qkv = rig.activations(batch.rows(), heads.qkv_width()),
                            .positions = batch.positions,
                            .rotary = rotary,
                            .slots = batch.pages.front().slots,
                            .cache = cache,
                            .out = rig.output("queries", batch.rows(), heads.q_width()),
                            .heads = heads,
                            .eps = kEps});
    rig.emit(Attention{.qkv = prepared.out,
                       .tiles = batch.tiles,
                       .tile_count = batch.tile_count,
                       .cache = cache,
                       .page_table = batch.pages.front().table,
                       .out = rig.output("out", batch.rows(), heads.q_width(), 4),
                       .heads = heads,
                       .scale = scale_for(heads),
                       .window = window,
                       .sinks = sinks_for(rig, heads, window),
                       .kind = batch.kind,
                       .queries = batch.queries});
  }
}

}  // namespace

void add_attention_cases(OpCases& cases) {
  for (const Heads& heads : {Heads{4, 2, 16},
                             {3, 1, 6},
                             {8, 4, 32},
                             {2, 2, 64},
                             {5, 1, 80},
                             {4, 1, 128},
                             {2, 1, 258},
                             {20, 1, 8}}) {
    const std::string shape = fmt::format("{}x{}x{}", heads.query, heads.kv, heads.dim);
    cases.add("qkv_prepare", shape, qkv_prepare, heads, 45);
    cases.add("sink_grad", shape, sink_grad, heads, 333);
    for (const int window : {0, heads.dim < 64 ? 7 : 100, 130}) {
      if (window == 130 && heads.dim != 64 && heads.dim != 128) continue;
      const std::string windowed = fmt::format("{}_window_{}", shape, window);
      cases.add("attention", windowed, attention, heads, window,
                std::vector{1, 63, 65, 2, 128, heads.dim == 64 ? 520 : 300});
      cases.add("paged_attention", windowed, paged_attention, heads, window, false);
      if (heads.dim == 6 || heads.dim % 64 == 0)
        cases.add("fp8_cache", windowed, paged_attention, heads, window, true);
    }
  }

  // The other sizes that GPU kernels are built for, and two that they pad.
  for (const Heads& heads : {Heads{1, 1, 96}, {2, 1, 256}, {2, 1, 512}, {4, 2, 176}, {1, 1, 320}}) {
    for (const int window : {0, 100}) {
      const std::string name = fmt::format("{}x{}x{}_window_{}", heads.query, heads.kv, heads.dim, window);
      cases.add("attention", name, attention, heads, window, std::vector{1, 63, 65, 200});
      cases.add(window == 0 ? "paged_attention" : "fp8_cache", name, paged_attention, heads, window,
                window != 0);
    }
  }
  cases.add("qkv_extras", "4x2x256", qkv_extras, Heads{4, 2, 256}, 64);
  cases.add("qkv_extras", "32x4x512", qkv_extras, Heads{32, 4, 512}, 512);
  cases.add("qkv_extras", "3x1x6", qkv_extras, Heads{3, 1, 6}, 4);
  cases.add("qkv_extras", "queries_alone", qkv_extras, Heads{4, 0, 32}, 32);
  cases.add("qkv_prepare", "40x40x128", qkv_prepare, Heads{40, 40, 128}, 3);
  cases.add("qkv_prepare", "2x1x16_many_rows", qkv_prepare, Heads{2, 1, 16}, 2500);
}

}  // namespace tonic
