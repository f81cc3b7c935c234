#include <array>
#include <cmath>
#include <limits>

#include <fmt/core.h>

#include "ops/rig.h"

namespace tonic {
namespace {

constexpr float kEps = 1e-5F;

void gather(Rig& rig, int64_t tokens, int64_t width) {
  constexpr int64_t kTableRows = 71;
  std::vector<int32_t> ids;  // Half are one id, as a common word would be.
  for (const double id : rig.random_ids(tokens, 2 * kTableRows))
    ids.push_back(std::min<int32_t>(id, kTableRows - 1));
  const BatchInputs batch = rig.batch({{.tokens = ids}});
  for (const bool packed : {false, true}) {
    rig.emit(Gather{.table = rig.weight(kTableRows, width, packed),
                    .indices = batch.tokens,
                    .out = rig.output("out", tokens, width, 0)});
  }
  rig.emit(GatherGrad{rig.activations(tokens, width), batch.tokens, batch.order,
                      rig.expect("d_table", rig.floats(rig.wide(), kTableRows, width), 0)});
}

void add(Rig& rig, int64_t rows, int64_t width) {
  rig.emit(Add{rig.activations(rows, width), rig.activations(rows, width), rig.output("out", rows, width)});
}

void norm(Rig& rig, int64_t rows, int64_t width) {
  const Tensor x = rig.activations(rows, width, 3);
  const Tensor gain = rig.activations(1, width, 0.3, 1);
  const Tensor other = rig.activations(rows, width);
  rig.emit(Norm{.x = x, .gain = gain, .out = rig.output("plain", rows, width), .eps = kEps});
  rig.emit(Norm{.x = x,
                .gain = gain,
                .add_before = other,
                .sum = rig.output("sum", rows, width),
                .out = rig.output("pre", rows, width, 2),
                .eps = kEps});
  rig.emit(
      Norm{.x = x, .gain = gain, .add_after = other, .out = rig.output("post", rows, width, 2), .eps = kEps});
  for (const Tensor& addend : {Tensor{}, other}) {
    rig.emit(NormGrad{rig.activations(rows, width), x, gain, addend, rig.output("d_x", rows, width),
                      rig.expect("d_gain", rig.floats(rig.wide(), 1, width), 0), kEps});
  }
}

void glu(Rig& rig, int64_t rows, int64_t width) {
  for (const double deviation : {1, 60}) {  // The second overflows a careless exponential.
    const Tensor gate_up = rig.activations(rows, 2 * width, deviation);
    rig.emit(Glu{gate_up, rig.output("out", rows, width)});
    rig.emit(GluGrad{rig.activations(rows, width), gate_up, rig.output("d_gate_up", rows, 2 * width)});
  }
}

void cross_entropy(Rig& rig, int64_t rows, int64_t vocabulary) {
  std::vector<double> ids = rig.random_ids(rows, vocabulary);
  ids.back() = static_cast<double>(vocabulary - 1);
  if (rows > 1) ids[0] = -1;
  const Tensor targets = rig.given(DType::i32, rows, ids);
  const auto column = [&](const char* name) {
    return rig.expect(name, rig.poisoned(rig.wide(), rows, 1), 0);
  };
  rig.emit(CrossEntropy{.logits = rig.activations(rows, vocabulary, 4, 100),
                        .targets = targets,
                        .logprobs = column("logprobs"),
                        .log_sums = column("log_sums")});
  rig.emit(CrossEntropy{.logits = rig.expect("d_logits", rig.activations(rows, vocabulary, 2), 1),
                        .targets = targets,
                        .gradient_scale = rig.given(rig.wide(), 1, {0.25}),
                        .logprobs = column("logprobs beside the gradient")});
}

void sample(Rig& rig, int64_t vocabulary) {
  std::vector<SamplingControls> controls = {{}, {.forced_token = 2}, {.temperature = 1e-30F}};
  for (int i = 0; i < 12; ++i) {
    const uint64_t seed = ~uint64_t{0} / (i + 1);
    controls.push_back({.seed = seed, .position = i, .temperature = 1});
    controls.push_back({.seed = seed, .temperature = 5, .top_k = 1 + 3 * i});
    controls.push_back({.seed = seed, .temperature = 2, .top_p = 0.08F * i});
    controls.push_back({.seed = seed, .temperature = 4, .top_p = 0.7F, .top_k = 30});
  }
  const int64_t rows = std::ssize(controls);
  rig.emit(Sample{rig.activations(rows, vocabulary, 3), rig.records(controls),
                  rig.expect_exactly("tokens", rig.poisoned(DType::i32, rows, 1))});
}

void top_tokens(Rig& rig, int64_t vocabulary) {
  constexpr int kMost = SamplingControls::kMaxTopTokens;
  const std::vector<SamplingControls> controls = {
      {.top_tokens = kMost}, {.top_tokens = 0}, {.top_tokens = 3}};
  rig.emit(TopTokens{rig.activations(3, vocabulary), rig.floats(rig.wide(), 3, 1, 1, 9),
                     rig.records(controls), rig.expect_exactly("tokens", rig.poisoned(DType::i32, 3, kMost)),
                     rig.expect("logprobs", rig.floats(rig.wide(), 3, kMost), 0)});
}

void optimizer(Rig& rig, int64_t rows, int64_t cols) {
  const auto state = [&](const char* name, double mean) {
    return rig.expect(name, rig.floats(rig.wide(), rows, cols, 0.1, mean), 0);
  };
  const Tensor controls = rig.records<AdamControls>({{0.1F, 0.9F, 0.95F, 1e-3F, 0.2F, 0.19F, 0.0975F, 1}});
  const Tensor norm = rig.expect("norm", rig.poisoned(rig.wide(), 1, 1), 0);
  rig.emit(GradientNorm{rig.floats(rig.wide(), rows, cols), norm});
  const Tensor unclipped = rig.given(rig.wide(), 1, {0.5});
  const Tensor not_finite = rig.given(rig.wide(), 1, {std::numeric_limits<double>::quiet_NaN()});
  for (bool decays = false; const Tensor& gradient_norm : {norm, unclipped, not_finite}) {
    decays = !decays;
    const Tensor weight = rig.precision() == DType::bf16
                              ? rig.expect("weight", rig.floats(DType::bf16, rows, cols), 1)
                              : Tensor{};
    rig.emit(AdamW{controls, gradient_norm, state("gradient", 0), state("first", 0), state("second", 1),
                   state("master", 0), weight, decays});
  }
}

void linear(Rig& rig, int64_t rows, int64_t outputs, int64_t inputs) {
  const Tensor x = rig.activations(rows, inputs);
  const Tensor weight = rig.weight(outputs, inputs, false);
  const Tensor d_out = rig.activations(rows, outputs);
  rig.emit(Linear{.x = x, .weight = weight, .out = rig.output("out", rows, outputs)});
  rig.emit(Linear{
      .x = x, .weight = rig.weight(outputs, inputs, true), .out = rig.output("packed", rows, outputs)});
  rig.emit(LinearInputGrad{.d_out = d_out, .weight = weight, .d_x = rig.output("d_x", rows, inputs)});
  rig.emit(LinearInputGrad{d_out, weight, rig.activations(rows, inputs),
                           rig.output("d_x + addend", rows, inputs)});
  rig.emit(LinearWeightGrad{d_out, x, rig.expect("d_weight", rig.floats(rig.wide(), outputs, inputs), 0)});
}

void fp8_linear(Rig& rig, int64_t rows, int64_t outputs, int64_t inputs) {
  Linear op{.x = rig.activations(rows, inputs),
            .weight = rig.fp8_weight(outputs, inputs, true),
            .weight_scales = rig.floats(DType::f32, outputs, 1, 1e-4, 1e-3),
            .out = rig.output("out", rows, outputs)};
  if (rig.fp8_products()) {
    const Quantize quantized =
        rig.emit(Quantize{op.x, rig.expect_exactly("x", rig.poisoned(DType::fp8, rows, inputs)),
                          rig.expect_exactly("scales", rig.poisoned(DType::f32, rows, 1))});
    op.x = quantized.out;
    op.x_scales = quantized.scales;
  }
  rig.emit(op);
}

void qkv_prepare(Rig& rig, Heads heads, int64_t rows) {
  constexpr int64_t kContext = 50;
  const int64_t width = heads.qkv_width();
  for (const bool has_norm : {false, true}) {
    const auto gain = [&](int64_t cols) { return has_norm ? rig.activations(1, cols, 0.3, 1) : Tensor{}; };
    const auto d_gain = [&](int64_t cols) {
      return has_norm ? rig.expect("d_gain", rig.floats(rig.wide(), 1, cols), 0) : Tensor{};
    };
    const QkvPrepare op =
        rig.emit(QkvPrepare{.qkv = rig.activations(rows, width, 2),
                            .q_gain = gain(heads.q_width()),
                            .k_gain = gain(heads.kv_width()),
                            .positions = rig.given(DType::i32, rows, rig.random_ids(rows, kContext)),
                            .rotary = rig.floats(rig.wide(), kContext, heads.dim, 0.7),
                            .out = rig.output("out", rows, width),
                            .heads = heads,
                            .eps = kEps});
    rig.emit(QkvPrepareGrad{rig.activations(rows, width), has_norm ? op.qkv : Tensor{}, op.q_gain, op.k_gain,
                            op.positions, op.rotary, rig.output("d_qkv", rows, width),
                            d_gain(heads.q_width()), d_gain(heads.kv_width()), heads, kEps});
  }
}

const std::vector<int32_t> kAnyTokens(1024);

float scale_for(const Heads& heads) { return 1 / std::sqrt(static_cast<float>(heads.dim)); }

void attention(Rig& rig, Heads heads, const std::vector<int>& lengths) {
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
                         .scale = scale_for(heads)});
  rig.emit(AttentionGrad{rig.activations(rows, heads.q_width()), op.qkv, op.out, op.log_sums, batch.tiles,
                         batch.tile_count, rig.output("d_qkv", rows, heads.qkv_width(), 4), heads, op.scale});
}

// Each step extends three sequences, whose pages interleave in a cache that is NaN wherever nothing was
// stored.
void paged_attention(Rig& rig, Heads heads) {
  constexpr int kSequences = 3;
  constexpr int kPagesEach = 21;
  const std::vector<std::array<int, kSequences>> steps = {{5, 63, 190}, {1, 1, 1}, {1, 70, 131}, {1, 1, 1}};
  const Tensor cache = rig.poisoned(rig.dtype(), kSequences * kPagesEach, heads.page_elements());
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
                            .slots = batch.slots,
                            .cache = cache,
                            .out = rig.output("queries", batch.rows(), heads.q_width()),
                            .heads = heads,
                            .eps = kEps});
    rig.emit(Attention{.qkv = prepared.out,
                       .tiles = batch.tiles,
                       .tile_count = batch.tile_count,
                       .cache = cache,
                       .page_table = batch.page_table,
                       .out = rig.output("out", batch.rows(), heads.q_width(), 4),
                       .heads = heads,
                       .scale = scale_for(heads)});
  }
}

}  // namespace

std::vector<OpCase> op_cases() {
  std::vector<OpCase> cases;
  const auto add_case = [&](const char* name, const std::string& shape, auto build, auto... arguments) {
    cases.push_back({fmt::format("{}_{}", name, shape), [=](Rig& rig) { build(rig, arguments...); }});
  };

  for (const auto& [rows, width] : {std::pair{1, 6}, {5, 64}, {37, 101}, {300, 768}, {3, 5120}, {2, 20011}}) {
    const std::string shape = fmt::format("{}x{}", rows, width);
    add_case("gather", shape, gather, rows, width);
    add_case("add", shape, add, rows, width);
    add_case("norm", shape, norm, rows, width);
    add_case("glu", shape, glu, rows, width);
    add_case("cross_entropy", shape, cross_entropy, rows, width);
    add_case("optimizer", shape, optimizer, rows, width);
  }
  add_case("norm", "2500x40", norm, 2500, 40);
  add_case("cross_entropy", "3x128256", cross_entropy, 3, 128256);

  for (const int vocabulary : {7, 1000, 5003}) {
    add_case("sample", std::to_string(vocabulary), sample, vocabulary);
    add_case("top_tokens", std::to_string(vocabulary), top_tokens, vocabulary);
  }

  for (const auto& [rows, outputs, inputs] : {std::tuple{1, 7, 5},
                                              {1, 96, 64},
                                              {3, 200, 328},
                                              {8, 136, 2064},
                                              {19, 67, 129},
                                              {40, 1000, 256},
                                              {64, 48, 1040},
                                              {65, 112, 96},
                                              {131, 259, 77},
                                              {600, 144, 528}}) {
    const std::string shape = fmt::format("{}x{}x{}", rows, outputs, inputs);
    add_case("linear", shape, linear, rows, outputs, inputs);
    add_case("fp8_linear", shape, fp8_linear, rows, outputs, inputs);
  }

  for (const Heads& heads : {Heads{4, 2, 16},
                             {3, 1, 6},
                             {8, 4, 32},
                             {2, 2, 64},
                             {5, 1, 80},
                             {4, 1, 128},
                             {2, 1, 258},
                             {20, 1, 8}}) {
    const std::string shape = fmt::format("{}x{}x{}", heads.query, heads.kv, heads.dim);
    add_case("qkv_prepare", shape, qkv_prepare, heads, 45);
    add_case("attention", shape, attention, heads, std::vector{1, 63, 65, 2, 128, 300});
    add_case("paged_attention", shape, paged_attention, heads);
  }
  add_case("qkv_prepare", "40x40x128", qkv_prepare, Heads{40, 40, 128}, 3);
  add_case("qkv_prepare", "2x1x16_many_rows", qkv_prepare, Heads{2, 1, 16}, 2500);
  return cases;
}

}  // namespace tonic
