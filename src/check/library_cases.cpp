#include <cmath>

#include "check/cases.h"

namespace tonic {
namespace {

void relayout(Rig& rig) {
  // [2, 3, 5, 7] from a tensor whose middle axes are exchanged, and from one that repeats along the last.
  rig.emit(Relayout{rig.activations(1, 210),
                    rig.output("exchanged", 1, 210, 0),
                    {2, 3, 5, 7},
                    {105, 7, 21, 1},
                    {105, 35, 7, 1}});
  rig.emit(Relayout{rig.activations(1, 30),
                    rig.output("repeated", 1, 210, 0),
                    {2, 3, 5, 7},
                    {15, 5, 1, 0},
                    {105, 35, 7, 1}});
  // [1, 3, 5, 16] in whole vectors: from rows with gaps, transposed, and from an odd address.
  const Tensor source = rig.activations(1, 400);
  const auto gather = [&](const char* name, int64_t first, int64_t span, Relayout::Sizes strides) {
    rig.emit(Relayout{
        source.view(first, 1, span), rig.output(name, 1, 240, 0), {1, 3, 5, 16}, strides, {0, 80, 16, 1}});
  };
  gather("with gaps", 8, 352, {0, 120, 24, 1});
  gather("transposed", 0, 240, {0, 80, 1, 5});
  gather("misaligned", 1, 240, {0, 80, 16, 1});
}

void softmax(Rig& rig, int64_t rows, int64_t width) {
  rig.emit(Softmax{rig.activations(rows, width, 3, 100), rig.output("out", rows, width)});
  rig.emit(Softmax{rig.given(rig.dtype(), 1, {-kNoLimit, -kNoLimit}), rig.output("of nothing", 1, 2, 0)});
  rig.emit(SoftmaxGrad{rig.activations(rows, width), rig.activations(rows, width, 0.1),
                       rig.output("d_x", rows, width)});
}

// [sequences, heads, length, dim] with a gap after each head's tokens, or else every third head of a token.
HeadLayout layout_of(int64_t length, int64_t heads, int64_t dim, bool heads_first) {
  if (heads_first) return {length, heads * (length + 1) * dim, dim, (length + 1) * dim};
  return {length, length * 3 * heads * dim, 3 * heads * dim, 3 * dim};
}

Tensor laid_out(Rig& rig, const HeadLayout& layout, int64_t rows, int64_t heads, int64_t dim) {
  return rig.activations(1, layout.offset(rows - 1, heads - 1) + dim);
}

void rope(Rig& rig, int64_t rows, int64_t dim) {
  constexpr int64_t kPositions = 11;
  for (const bool interleaved : {false, true}) {
    for (const Tensor& positions :
         {Tensor{}, rig.given(DType::i32, rows, rig.random_ids(rows, kPositions))}) {
      rig.emit(Rope{rig.activations(rows, 3 * dim), rig.floats(rig.wide(), kPositions, dim / 2),
                    rig.floats(rig.wide(), kPositions, dim / 2), positions, rig.output("out", rows, 3 * dim),
                    interleaved, /*inverse=*/!positions});
    }
    if (dim % 8 != 0) continue;
    const HeadLayout layout = layout_of(rows, 3, dim, /*heads_first=*/interleaved);
    rig.emit(Rope{.x = laid_out(rig, layout, 2 * rows, 3, dim),
                  .cos = rig.floats(rig.wide(), rows, dim / 2),
                  .sin = rig.floats(rig.wide(), rows, dim / 2),
                  .out = rig.output("strided", 2 * rows, 3 * dim),
                  .interleaved = interleaved,
                  .x_layout = layout});
  }
}

void glu_apart(Rig& rig, int64_t rows, int64_t width) {
  const Glu op = rig.emit(Glu{rig.activations(rows, width),
                              rig.output("out", rows, width),
                              {.slope = 1.702F, .limit = 1.25F, .shift = 1},
                              rig.activations(rows, width)});
  rig.emit(GluGrad{rig.activations(rows, width), op.gate_up, rig.output("d_gate", rows, width), op.shape,
                   op.up, rig.output("d_up", rows, width)});
  rig.emit(GluGrad{.d_out = rig.activations(rows, width),
                   .gate_up = rig.activations(rows, 2 * width),
                   .d_gate_up = rig.output("d_gate of both", rows, width),
                   .d_up = rig.output("d_up of both", rows, width)});
}

struct AttendShape {
  Heads heads;
  int64_t sequences;
  int64_t queries;
  int64_t keys;
  std::vector<double> starts;
  bool strided = false;
};

// Hidden keys are NaN, and with a mask or more queries than keys some queries see nothing.
void attend(Rig& rig, const AttendShape& shape, bool causal, int window, bool masked) {
  const Heads& heads = shape.heads;
  Attend op{.q = rig.activations(shape.queries, heads.q_width(), 1.5),
            .k = rig.activations(shape.keys, heads.kv_width(), 1.5),
            .v = rig.activations(shape.keys, heads.kv_width()),
            .out = rig.output("out", shape.queries, heads.q_width(), 2),
            .log_sums = rig.poisoned(rig.wide(), shape.queries, heads.query),
            .sequences = shape.sequences,
            .heads = heads,
            .scale = 1 / std::sqrt(static_cast<float>(heads.dim)),
            .causal = causal,
            .window = window};
  if (!shape.starts.empty()) op.starts = rig.given(DType::i32, shape.sequences + 1, shape.starts);
  if (shape.strided) {
    op.q_layout = layout_of(shape.queries / shape.sequences, heads.query, heads.dim, /*heads_first=*/true);
    op.k_layout = layout_of(shape.keys / shape.sequences, heads.kv, heads.dim, /*heads_first=*/false);
    op.q = laid_out(rig, op.q_layout, shape.queries, heads.query, heads.dim);
    op.k = laid_out(rig, op.k_layout, shape.keys, heads.kv, heads.dim);
  }
  if (window > 100) op.sinks = rig.activations(1, heads.query, 2, 1);
  if (masked) {
    std::vector<double> kept = rig.random_ids(shape.keys, 3);
    kept[0] = 0;
    op.key_mask = rig.given(DType::u8, shape.keys, kept);
    const int64_t width = heads.kv_width();
    for (const Tensor& rows : {op.k, op.v}) {
      rig.emit(Relayout{rig.poisoned(rig.dtype(), 1, width),
                        rows.slice(0, 1),
                        {1, 1, 1, width},
                        {0, 0, 0, 1},
                        {0, 0, 0, 1}});
    }
  }
  rig.emit(op);
  op.out = rig.activations(shape.queries, heads.q_width());  // The same for the reference, as inputs must be.
  rig.emit(AttendGrad{rig.activations(shape.queries, heads.q_width()), op,
                      rig.output("d_q", shape.queries, heads.q_width(), 2),
                      rig.output("d_k", shape.keys, heads.kv_width(), 2),
                      rig.output("d_v", shape.keys, heads.kv_width(), 2)});
}

}  // namespace

void add_library_cases(OpCases& cases) {
  cases.add("relayout", "2x3x5x7", relayout);
  for (const auto& [rows, width] : {std::pair{1, 2}, {37, 102}, {3, 5120}}) {
    const std::string shape = fmt::format("{}x{}", rows, width);
    cases.add("softmax", shape, softmax, rows, width - 1);
    cases.add("rope", shape, rope, rows, width);
    cases.add("glu_apart", shape, glu_apart, rows, width);
  }
  for (const auto& [rows, width] : {std::pair{37, 64}, {3, 5120}, {2, 40000}})
    cases.add("softmax", fmt::format("{}x{}_even", rows, width), softmax, rows, width);
  cases.add("attend", "300_one_query", attend, AttendShape{{4, 2, 128}, 2, 2, 600}, true, 0, false);
  for (const int32_t dim : {24, 64, 96}) {
    cases.add("strided_attend", std::to_string(dim), attend, AttendShape{{4, 2, dim}, 2, 260, 300, {}, true},
              true, 0, false);
  }
  for (const AttendShape& shape : {AttendShape{{4, 2, 16}, 2, 126, 530},
                                   {{2, 1, 33}, 1, 301, 65},
                                   {{2, 1, 40}, 1, 300, 70},
                                   {{2, 1, 64}, 2, 140, 600},
                                   {{1, 1, 128}, 2, 540, 260},
                                   {{2, 1, 256}, 2, 330, 200},
                                   {{1, 1, 496}, 1, 70, 150},
                                   {{1, 1, 64}, 4, 400, 400, {0, 1, 1, 270, 400}}}) {
    for (const bool causal : {false, true}) {
      const std::string name = fmt::format("{}x{}{}", shape.queries, shape.keys, causal ? "_causal" : "");
      cases.add("attend", name, attend, shape, causal, 0, false);
      cases.add("attend", name + "_masked", attend, shape, causal, causal ? 0 : 131, true);
      cases.add("attend", name + "_window", attend, shape, causal, 6, false);
    }
  }
}

}  // namespace tonic
