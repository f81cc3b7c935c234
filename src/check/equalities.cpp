#include "check/equalities.h"

#include <numeric>

#include "core/sizes.h"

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
                             .out = rig.poisoned(rig.dtype(), length, heads.q_width()),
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

  // A step that attends again from `count` tokens up to each of these ends, beside those rows of training.
  void add_step(const std::vector<std::pair<int, int>>& counts_and_ends) {
    std::vector<Piece> pieces;
    std::vector<double> positions;
    for (const auto& [count, end] : counts_and_ends) {
      pieces.push_back({std::span(tokens_).first(count), end - count, pages_});
      for (int position = end - count; position < end; ++position) positions.push_back(position);
    }
    const BatchInputs batch = rig_.batch(pieces);
    const Tensor rows = rig_.given(DType::i32, batch.rows(), positions);
    Attention op = op_;
    op.qkv = rig_.emit(Gather{.table = queries_,
                              .indices = rows,
                              .out = rig_.poisoned(rig_.dtype(), batch.rows(), queries_.cols)})
                 .out;
    op.tiles = batch.tiles;
    op.tile_count = batch.tile_count;
    op.page_table = batch.pages.front().table;
    op.kind = batch.kind;
    op.queries = batch.queries;
    const std::string name = fmt::format("a step of {} tokens in {} sequences", batch.rows(), pieces.size());
    rig_.emit(
        Gather{.table = op_.out, .indices = rows, .out = rig_.output(name, batch.rows(), queries_.cols)});
    op.out = rig_.output(name, batch.rows(), queries_.cols);
    rig_.emit(op);
  }

 private:
  Rig& rig_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> pages_;
  Attention op_;
  Tensor queries_;
};

void emit_rotation(Rig& rig, const ProjectionCase& shape, const Tensor& qkv) {
  constexpr int64_t kContext = 50;
  const int64_t rows = qkv.rows;
  const int64_t pages = (rows + 20) / kPageTokens + 1;
  const bool is_plain = shape.after == After::rotation;
  std::vector<double> slots(rows);
  for (int64_t row = 0; row < rows; ++row) slots[row] = row == 2 ? -1 : rows + 20 - row;
  const Tensor cache = rig.given(is_plain ? rig.dtype() : DType::fp8, pages,
                                 std::vector(pages * shape.heads.page_elements(), 3.0));
  rig.emit(QkvPrepare{.qkv = qkv,
                      .positions = rig.given(DType::i32, rows, rig.random_ids(rows, kContext)),
                      .rotary = rig.floats(DType::f32, kContext, shape.heads.dim, 0.7),
                      .slots = rig.given(DType::i32, rows, slots),
                      .cache = rig.expect_exactly("cache", cache),
                      .out = rig.output("queries", rows, shape.heads.q_width()),
                      .heads = shape.heads,
                      .clip = is_plain ? kNoLimit : 1.5F});
}

// Experts with enough tokens each for a large GEMM's SwiGLU.
void emit_gated_experts(Rig& rig, const Encoding& encoding) {
  constexpr int64_t kRows = 450;
  constexpr int64_t kWidth = 256;
  const EncodedTensor weight = rig.weight(2 * 2 * kWidth, kWidth, 2, encoding);
  const Linear up = rig.emit(Linear{.x = rig.input_for(weight, rig.activations(kRows, kWidth)),
                                    .weight = weight,
                                    .out = rig.temporary(kRows, 2 * kWidth),
                                    .offsets = rig.given(DType::i32, 3, {0, 301, kRows})});
  rig.emit(Glu{up.out, rig.output("gated", kRows, kWidth)});
}

}  // namespace

void emit_batches(Rig& rig, int64_t outputs, int64_t inputs, const Encoding& encoding, int64_t all_rows) {
  Linear whole{.weight = rig.weight(outputs, inputs, kPacked, encoding),
               .out = rig.poisoned(rig.dtype(), all_rows, outputs)};
  whole.x = rig.input_for(whole.weight, rig.activations(all_rows, inputs));
  if (outputs % 3 == 0) whole.bias = rig.activations(outputs, 1);
  rig.emit(whole);

  constexpr int64_t kFirst = 4;
  for (const int64_t rows : {1, 2, 3, 5, 8, 9, 16, 31, 64, 65, 72, 128, 144, 256, 288, 512, 1024, 2048}) {
    if (kFirst + rows > all_rows) break;
    const std::string name = fmt::format("{} rows", rows);
    rig.expect_exactly(name, whole.out.slice(kFirst, rows));
    rig.emit(Linear{whole.x.slice(kFirst, rows), whole.weight, rig.output(name, rows, outputs), whole.bias});
  }
}

void emit_experts_and_dense(Rig& rig, const std::vector<double>& offsets, int64_t outputs, int64_t inputs,
                            const Encoding& encoding) {
  const int64_t experts = std::ssize(offsets) - 1;
  const auto rows = static_cast<int64_t>(offsets.back());
  const EncodedTensor weight = rig.weight(experts * outputs, inputs, kRowMajor, encoding);
  const Linear routed = rig.emit(
      Linear{rig.input_for(weight, rig.activations(rows, inputs)), weight, rig.output("out", rows, outputs),
             rig.activations(experts * outputs, 1), rig.given(DType::i32, experts + 1, offsets)});

  const Tensor out = rig.output("out", rows, outputs);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const auto first = static_cast<int64_t>(offsets[expert]);
    const int64_t count = static_cast<int64_t>(offsets[expert + 1]) - first;
    if (count == 0) continue;
    rig.emit(Linear{routed.x.slice(first, count), weight.slice(expert * outputs, outputs),
                    out.slice(first, count), routed.bias.slice(expert * outputs, outputs)});
  }
}

void emit_attention_steps(Rig& rig, const Heads& heads, int window, bool fp8_cache, int length) {
  CachedSequence sequence(rig, heads, window, fp8_cache ? DType::fp8 : rig.dtype(), length);
  // A step of replies alone may read the cache early, so it cannot be the one that fills it.
  sequence.add_step({{1, 33}, {129, length}, {1, length - 1}, {20, 27}});
  sequence.add_step({{1, length}});
  sequence.add_step({{1, 1}, {1, 16}, {1, 17}, {1, 128}, {1, 129}, {1, length / 4}, {1, length / 2}});
  sequence.add_step({{2, length}});
  sequence.add_step({{8, 131}, {1, length / 2}, {kMostQueries, length}});
  std::vector<std::pair<int, int>> many;
  for (const double end : rig.random_ids(80, length)) many.emplace_back(1, static_cast<int>(end) + 1);
  sequence.add_step(many);
  for (auto& [count, end] : many) count = std::min(end, 1 + end % 5);
  sequence.add_step(many);
}

Tensor emit_prologue(Rig& rig, Before before, int64_t rows, int64_t width) {
  Tensor x = rig.activations(rows, width, 1, 0.25);
  if (before == Before::nothing) return x;
  const Tensor residual = rig.activations(rows, width);
  const Tensor normalised = rig.output("normalised", rows, width);
  Norm norm{.x = x, .gain = rig.activations(1, width, 0.3, 1), .out = normalised, .eps = kEps};
  if (before == Before::norm_of_sum) norm.x = rig.emit(Add{x, residual, rig.output("sum", rows, width)}).out;
  if (before != Before::layer_norm_then_sum) return rig.emit(norm).out;
  norm.centered = true;
  norm.bias = rig.activations(1, width);
  norm.out = rig.temporary(rows, width);
  return rig.emit(Add{residual, rig.emit(norm).out, normalised}).out;
}

void emit_projections(Rig& rig, const ProjectionCase& shape, const Encoding& encoding,
                      const std::vector<int64_t>& row_counts) {
  Linear op{.weight = rig.weight(shape.outputs, shape.inputs, kPacked, encoding)};
  if (shape.before == Before::layer_norm_then_sum) op.bias = rig.activations(shape.outputs, 1);
  for (const int64_t rows : row_counts) {
    op.x = rig.input_for(op.weight, emit_prologue(rig, shape.before, rows, shape.inputs));
    op.out = shape.after == After::nothing ? rig.output("out", rows, shape.outputs)
                                           : rig.temporary(rows, shape.outputs);
    rig.emit(op);
    if (shape.after == After::glu)
      rig.emit(Glu{op.out, rig.output("gated", rows, shape.outputs / 2), {1.702F, 2, 1}});
    if (shape.heads.dim > 0) emit_rotation(rig, shape, op.out);
  }
}

void add_equality_cases(OpCases& cases) {
  std::ranges::copy(delta_net_equalities(), std::back_inserter(cases));
  const ProjectionCase projections[] = {{"gate_up", 512, 2 * 384, Before::norm_of_sum, After::glu},
                                        {"wide_head", 128, 20096, Before::norm, After::nothing},
                                        {"qkv", 256, 512, Before::norm, After::rotation, {4, 2, 64}}};
  for (const Encoding& encoding : dense_encodings(/*whole_blocks=*/true)) {
    const std::string name = label_of(encoding);
    cases.add("any_batch", name, emit_batches, 384, 1024, encoding, 600).standard = Standard::namesakes;
    cases.add("gated_experts", name, emit_gated_experts, encoding).standard = Standard::unfused;
    for (const ProjectionCase& shape : projections) {
      const std::vector<int64_t> rows = {1, 3, 9, 40};
      cases.add("fused", shape.name + "_" + name, emit_projections, shape, encoding, rows).standard =
          Standard::unfused;
    }
  }
  std::vector<Encoding> narrow = integer_encodings();
  narrow.push_back(kMxfp4);
  for (const Encoding& encoding : narrow) {
    const std::string name = label_of(encoding);
    const std::vector<int64_t> rows = {1, 40};
    cases.add("any_batch", name + "_deep", emit_batches, 96, 2304, encoding, 80).standard =
        Standard::namesakes;
    cases.add("any_batch", name, emit_batches, 400, 288, encoding, 300).standard = Standard::namesakes;
    cases.add("fused", name, emit_projections, projections[2], encoding, rows).standard = Standard::unfused;
  }
  const std::vector<double> offsets = {0, 1, 1, 600, 728, 1000};
  cases.add("experts_as_dense", "plain", emit_experts_and_dense, offsets, 520, 256, Encoding{}).standard =
      Standard::namesakes;
  for (const Heads& heads : {Heads{4, 2, 128}, {3, 1, 64}, {2, 1, 80}, {2, 1, 256}, {1, 1, 512}}) {
    for (const bool fp8_cache : {false, true}) {
      const std::string name = fmt::format("{}{}", heads.dim, fp8_cache ? "_fp8_cache" : "");
      cases
          .add("decoding_as_training", name, emit_attention_steps, heads, fp8_cache ? 400 : 0, fp8_cache, 600)
          .standard = Standard::namesakes;
    }
  }
}

}  // namespace tonic
