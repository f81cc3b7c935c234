// The kernels for a step of few tokens give the bits of those that train and read prompts.

#include <algorithm>
#include <numeric>

#include "core/mxfp4.h"
#include "core/sizes.h"
#include "ops/rig.h"
#include "support/devices.h"

namespace tonic {
namespace {

// One sequence, whose keys and values are both in a batch and in a cache. They are numbers that FP8 holds,
// and nothing rotates them.
class CachedSequence {
 public:
  CachedSequence(Rig& rig, Heads heads, int window, DType cache_dtype, int length)
      : rig_(rig), tokens_(length), pages_(ceil_div(length, kPageTokens)) {
    std::iota(pages_.rbegin(), pages_.rend(), 0);
    std::vector<double> values = rig.random_ids(int64_t{length} * heads.qkv_width(), 33);
    for (double& value : values) value = (value - 16) / 8;
    std::vector<double> no_rotation(int64_t{length} * heads.dim);
    for (int64_t i = 0; i < std::ssize(no_rotation); ++i)
      no_rotation[i] = i % heads.dim < heads.dim / 2 ? 1 : 0;

    const BatchInputs whole = rig.batch({{tokens_}});
    op_ = rig.emit(Attention{.qkv = rig.given(rig.dtype(), length, values),
                             .tiles = whole.tiles,
                             .tile_count = whole.tile_count,
                             .out = rig.output("training", length, heads.q_width()),
                             .heads = heads,
                             .scale = 0.2F,
                             .window = window,
                             .sinks = window > 0 ? rig.activations(1, heads.query) : Tensor{}});

    const BatchInputs paged = rig.batch({{tokens_, 0, pages_}});
    op_.cache = rig.poisoned(cache_dtype, std::ssize(pages_), heads.page_elements());
    queries_ = rig.emit(QkvPrepare{.qkv = op_.qkv,
                                   .positions = paged.positions,
                                   .rotary = rig.given(rig.wide(), length, no_rotation),
                                   .slots = paged.pages.front().slots,
                                   .cache = op_.cache,
                                   .out = rig.poisoned(rig.dtype(), length, heads.q_width()),
                                   .heads = heads})
                   .out;
  }

  // A step that attends again from `count` tokens up to each of these ends.
  void add_step(const std::vector<std::pair<int, int>>& counts_and_ends) {
    std::vector<Piece> pieces;
    const auto first = std::ssize(positions_);
    for (const auto& [count, end] : counts_and_ends) {
      pieces.push_back({std::span(tokens_).first(count), end - count, pages_});
      for (int position = end - count; position < end; ++position) positions_.push_back(position);
    }
    const BatchInputs batch = rig_.batch(pieces);
    const Tensor rows = rig_.given(DType::i32, batch.rows(), {positions_.begin() + first, positions_.end()});
    Attention op = op_;
    op.qkv = rig_.emit(Gather{.table = queries_,
                              .indices = rows,
                              .out = rig_.poisoned(rig_.dtype(), batch.rows(), queries_.cols)})
                 .out;
    op.tiles = batch.tiles;
    op.tile_count = batch.tile_count;
    op.page_table = batch.pages.front().table;
    op.out = rig_.output(fmt::format("{} sequences", pieces.size()), batch.rows(), queries_.cols);
    rig_.emit(op);
  }

  void expect_equal_bits() {
    const std::vector<Rig::Result> results = rig_.run();
    auto position = positions_.begin();
    for (const Rig::Result& step : std::span(results).subspan(1)) {
      for (auto row = step.values.begin(); row != step.values.end(); row += step.cols, ++position) {
        ASSERT_TRUE(std::equal(row, row + step.cols, &results[0].values[*position * step.cols]))
            << "position " << *position << " in a step of " << step.name;
      }
    }
  }

 private:
  Rig& rig_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> pages_;
  std::vector<int> positions_;  // Of every step's rows.
  Attention op_;
  Tensor queries_;
};

class Decoding : public DeviceTest<> {};

// A GPU splits the keys of a few sequences across multiprocessors, and gives each of many its own.
TEST_P(Decoding, AttentionGivesTheBitsOfTheTrainingForward) {
  const int length = !backend().info().is_host && dtype() == DType::bf16 ? 4500 : 170;
  for (const Heads& heads : {Heads{4, 2, 128}, {11, 1, 64}}) {
    for (const int window : {0, length * 3 / 10}) {
      for (const DType cache_dtype : {dtype(), DType::fp8}) {
        SCOPED_TRACE(
            fmt::format("dimension {}, window {}, cache in {}", heads.dim, window, name_of(cache_dtype)));
        Rig rig(backend(), dtype());
        CachedSequence sequence(rig, heads, window, cache_dtype, length);
        // A step of replies alone may read the cache early, so it cannot be the one that fills it.
        sequence.add_step({{1, 33}, {129, length}, {1, length - 1}, {20, 27}});
        sequence.add_step({{1, length}});
        sequence.add_step({{1, 1}, {1, 16}, {1, 17}, {1, 128}, {1, 129}, {1, length / 4}, {1, length / 2}});
        std::vector<std::pair<int, int>> many;
        for (const double end : rig.random_ids(80, length)) many.emplace_back(1, static_cast<int>(end) + 1);
        sequence.add_step(many);
        sequence.expect_equal_bits();
      }
    }
  }
}

// More tokens for each expert call for other kernels. Exponents past 128 take another path in the first.
TEST_P(Decoding, Mxfp4ExpertsGiveARowTheSameBitsInAnyBatch) {
  constexpr int64_t kRows = 200;
  constexpr int64_t kOutputs = 2 * 138;
  constexpr int64_t kInputs = 27 * kMxBlock;
  constexpr GluShape kGlu{1.702F, 7, 1};
  for (const double lowest : {115.0, 124.0}) {
    Rig rig(backend(), dtype());
    std::vector<double> exponents = rig.random_ids(2 * kOutputs * kInputs / kMxBlock, 7);
    for (double& exponent : exponents) exponent += lowest;
    const Linear op{.x = rig.activations(kRows, kInputs),
                    .weight = {rig.given(DType::u8, 2 * kOutputs, rig.random_ids(kOutputs * kInputs, 256), 2),
                               kMxfp4, rig.given(DType::u8, 2 * kOutputs, exponents, 2)},
                    .out = rig.output("plain", kRows, kOutputs),
                    .bias = rig.activations(2 * kOutputs, 1),
                    .offsets = rig.given(DType::i32, 3, {0, 1, kRows})};
    rig.emit(Glu{rig.emit(op).out, rig.output("gated", kRows, kOutputs / 2), kGlu});

    // The rows in batches of these sizes in turn. Only the very first goes to the first expert.
    using Sizes = std::vector<int64_t>;
    for (const Sizes& sizes : {Sizes{kRows}, Sizes{1, 8, 30, 50, 111}, Sizes(kRows / 8, 8)}) {
      const Tensor plain = rig.output("plain", kRows, kOutputs);
      const Tensor gated = rig.output("gated", kRows, kOutputs / 2);
      int64_t first = 0;
      for (const int64_t rows : sizes) {
        Linear batch = op;
        batch.x = op.x.slice(first, rows);
        batch.offsets = rig.given(DType::i32, 3, {0, first == 0 ? 1.0 : 0.0, static_cast<double>(rows)});
        batch.out = plain.slice(first, rows);
        rig.emit(batch);
        batch.out = rig.temporary(rows, kOutputs);
        rig.emit(Glu{rig.emit(batch).out, gated.slice(first, rows), kGlu});
        first += rows;
      }
    }
    expect_namesakes_equal(rig);
  }
}

INSTANTIATE_TEST_SUITE_P(, Decoding, on_every_device(), DeviceTestName());

}  // namespace
}  // namespace tonic
