#include <cmath>
#include <limits>

#include "check/cases.h"

namespace tonic {
namespace {

void gather(Rig& rig, int64_t tokens, int64_t width) {
  constexpr int64_t kTableRows = 71;
  std::vector<int32_t> ids;  // Half are one id, as a common word would be.
  for (const double id : rig.random_ids(tokens, 2 * kTableRows))
    ids.push_back(std::min<int32_t>(id, kTableRows - 1));
  const BatchInputs batch = rig.batch({{.tokens = ids}});
  for (const int64_t packing : {kRowMajor, kPacked}) {
    rig.emit(Gather{.table = rig.weight(kTableRows, width, packing),
                    .indices = batch.tokens,
                    .out = rig.output("out", tokens, width, 0)});
  }
  rig.emit(GatherGrad{rig.activations(tokens, width), batch.tokens, batch.order,
                      rig.expect("d_table", rig.floats(rig.wide(), kTableRows, width), 0),
                      /*frozen_row=*/ids[0] % 8});
}

void gather_columns(Rig& rig, int64_t rows, int64_t width) {
  std::vector<double> columns = rig.random_ids(2 * width + 1, 2 * width);
  for (double& column : columns) column = std::max(column - static_cast<double>(width), -1.0);
  const Tensor out = rig.poisoned(rig.dtype(), rows, std::ssize(columns));
  rig.emit(GatherColumns{rig.activations(rows, width), rig.given(DType::i32, out.cols, columns),
                         rig.expect_exactly("out", out)});
}

void add(Rig& rig, int64_t rows, int64_t width) {
  rig.emit(Add{rig.activations(rows, width), rig.activations(rows, width), rig.output("out", rows, width)});
  rig.emit(Clear{rig.output("cleared", rows, width)});
  rig.emit(Clear{rig.expect_exactly("partly cleared", rig.activations(rows + 2, width)).slice(1, rows)});
}

void scale(Rig& rig, int64_t rows, int64_t width) {
  const Tensor x = rig.activations(rows, width);
  const double half = std::floor(static_cast<double>(rows) / 2);
  rig.emit(Scale{x, rig.output("by one weight", rows, width), 0.3F, rig.activations(1, 1)});
  rig.emit(Scale{x, rig.output("by expert", rows, width), 1, rig.activations(3, 1),
                 rig.given(DType::i32, 4, {0, half, half, static_cast<double>(rows)})});
  rig.emit(ScaleGrad{.d_out = x, .x = x, .d_factors = rig.output("row products", rows, 1)});
  for (const int64_t cols : {int64_t{1}, width}) {
    const Tensor gates = rig.activations(rows, cols, 2);
    rig.emit(Scale{.x = x, .out = rig.output("gated", rows, width), .gates = gates});
    rig.emit(ScaleGrad{rig.activations(rows, width, 1, 1), rig.activations(rows, width, 1, 1), gates,
                       rig.output("d_gates", rows, cols)});
  }
}

// With a gap, an overlap, and runs that are spaced apart on either side.
void splice(Rig& rig, int64_t rows, int32_t width) {
  const Splice::Columns spaced{
      .width = width, .from = width, .to = 0, .runs = 2, .from_stride = 2 * width, .to_stride = 3 * width};
  rig.emit(Splice{rig.activations(rows, int64_t{4} * width),
                  spaced,
                  rig.activations(rows, int64_t{2} * width),
                  {.width = 2 * width, .to = 2 * width},
                  rig.output("out", rows, int64_t{4} * width)});
}

void norm(Rig& rig, int64_t rows, int64_t width) {
  const Tensor x = rig.activations(rows, width, 3);
  const Tensor gain = rig.activations(1, width, 0.3, 1);
  const Tensor other = rig.activations(rows, width);
  rig.emit(Norm{.x = x, .gain = gain, .out = rig.output("plain", rows, width), .eps = kEps});
  rig.emit(
      Norm{.x = x, .gain = gain, .out = rig.output("offset", rows, width), .eps = kEps, .gain_offset = 1});
  for (const Tensor& addend : {Tensor{}, other}) {
    rig.emit(NormGrad{rig.activations(rows, width), x, gain, addend, rig.output("d_x", rows, width),
                      rig.expect("d_gain", rig.floats(rig.wide(), 1, width), 0), kEps, /*centered=*/false,
                      addend ? rig.expect("d_bias", rig.floats(rig.wide(), 1, width), 0) : Tensor{},
                      /*gain_offset=*/rows % 2 == 0 ? 0.0F : 1.0F});
  }
}

void residual_norm(Rig& rig, int64_t rows, int64_t width) {
  const Tensor x = rig.activations(rows, width, 3);
  const Tensor gain = rig.activations(1, width, 0.3, 1);
  const Tensor other = rig.activations(rows, width);
  const Tensor sum = rig.emit(Add{x, other, rig.output("sum", rows, width)}).out;
  rig.emit(Norm{.x = sum, .gain = gain, .out = rig.output("pre", rows, width, 2), .eps = kEps});
  const Norm post = rig.emit(Norm{.x = x, .gain = gain, .out = rig.temporary(rows, width), .eps = kEps});
  rig.emit(Add{other, post.out, rig.output("post", rows, width, 2)});
}

void layer_norm(Rig& rig, int64_t rows, int64_t width) {
  const Tensor x = rig.activations(rows, width, 1, 6);
  for (const bool bare : {false, true}) {
    const Norm op = rig.emit(Norm{.x = x,
                                  .gain = bare ? Tensor{} : rig.activations(1, width, 0.3, 1),
                                  .bias = bare ? Tensor{} : rig.activations(1, width),
                                  .out = rig.output("out", rows, width),
                                  .eps = kEps,
                                  .centered = true});
    const auto accumulator = [&](const char* name) {
      return rig.expect(name, rig.floats(rig.wide(), 1, width), 0);
    };
    rig.emit(NormGrad{rig.activations(rows, width), x, op.gain, rig.activations(rows, width),
                      rig.output("d_x", rows, width), bare ? Tensor{} : accumulator("d_gain"), kEps,
                      /*centered=*/true, accumulator("d_bias")});
  }
}

void activation(Rig& rig, int64_t rows, int64_t width) {
  for (const double deviation : {1, 60}) {  // The second overflows a careless exponential.
    const Tensor gate_up = rig.activations(rows, 2 * width, deviation);
    for (const GluShape shape : {GluShape{}, GluShape{.slope = 1.702F, .limit = 1.25F, .shift = 1},
                                 GluShape{.slope = 1.6F, .cubic = 0.07F}}) {
      rig.emit(Glu{gate_up, rig.output("swiglu", rows, width), shape});
      rig.emit(
          GluGrad{rig.activations(rows, width), gate_up, rig.output("d_gate_up", rows, 2 * width), shape});
    }
    rig.emit(SoftCap{gate_up, rig.output("capped", rows, 2 * width), 5});
    rig.emit(
        SoftCapGrad{rig.activations(rows, 2 * width), gate_up, rig.output("d_capped", rows, 2 * width), 5});
    rig.emit(Gelu{gate_up, rig.output("gelu", rows, 2 * width)});
    rig.emit(GeluGrad{rig.activations(rows, 2 * width), gate_up, rig.output("d_gelu", rows, 2 * width)});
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

void z_loss(Rig& rig, int64_t rows, int64_t vocabulary) {
  rig.emit(CrossEntropy{.logits = rig.expect("d_logits", rig.activations(rows, vocabulary, 2), 1),
                        .targets = rig.given(DType::i32, rows, rig.random_ids(rows, vocabulary)),
                        .gradient_scale = rig.given(rig.wide(), 1, {0.25}),
                        .logprobs = rig.poisoned(rig.wide(), rows, 1),
                        .z_loss = 0.5});
}

// The first row has no target, and the others have weights of either sign.
std::pair<Tensor, Tensor> targets_and_weights(Rig& rig, int64_t rows, int64_t vocabulary) {
  std::vector<double> ids = rig.random_ids(rows, vocabulary);
  ids.front() = -1;
  return {rig.given(DType::i32, rows, ids), rig.floats(rig.wide(), rows, 1)};
}

void weighted_cross_entropy(Rig& rig, int64_t rows, int64_t vocabulary) {
  const auto [targets, weights] = targets_and_weights(rig, rows, vocabulary);
  rig.emit(CrossEntropy{.logits = rig.expect("d_logits", rig.activations(rows, vocabulary, 2), 1),
                        .targets = targets,
                        .gradient_scale = weights,
                        .logprobs = rig.expect("logprobs", rig.poisoned(rig.wide(), rows, 1), 0),
                        .temperature = 1.5});
}

void divergence(Rig& rig, int64_t rows, int64_t vocabulary, float beta) {
  constexpr float kTemperature = 1.5;
  const std::pair given = targets_and_weights(rig, rows, vocabulary);
  const auto column = [&] { return rig.poisoned(rig.wide(), rows, 1); };
  const auto log_sums = [&](const Tensor& logits) {
    return rig.emit(CrossEntropy{logits, given.first, {}, column(), column(), 0, kTemperature}).log_sums;
  };
  const Tensor logits = rig.activations(rows, vocabulary, 2);
  const Tensor teacher = rig.activations(rows, vocabulary + 3, 2);
  Divergence op = rig.emit(Divergence{logits,
                                      log_sums(logits),
                                      teacher,
                                      log_sums(teacher),
                                      given.first,
                                      {},
                                      rig.expect("scores", column(), 0),
                                      beta,
                                      kTemperature});
  op.gradient_scale = given.second;
  op.scores = rig.expect("scores beside the gradient", column(), 0);
  rig.expect("d_logits", rig.emit(op).logits, 1);
}

// Dropped tokens are infinite, so the result is seen through the log of each row's sum.
void adjust_logits(Rig& rig, int32_t vocabulary) {
  const std::vector<LogitEdit> edits = {{0, 2}, {1, 0.5}, {2, 3, 4}, {vocabulary - 1, 1, 6}};
  const std::vector<LogitControls> controls = {
      {}, {0, 3}, {3, 1}, {.mask = 1}, {.max_gap = 1.1F}, {0, 4, 0, 2.1F}};
  const int64_t rows = std::ssize(controls);
  const int64_t words = (vocabulary + 31) / 32;
  const AdjustLogits op =
      rig.emit(AdjustLogits{rig.activations(rows, vocabulary, 2), rig.records(controls), rig.records(edits),
                            rig.given(DType::i32, 2, rig.random_ids(2 * words, int64_t{1} << 31)),
                            rig.poisoned(rig.wide(), rows, vocabulary)});
  rig.emit(CrossEntropy{.logits = op.out,
                        .targets = rig.given(DType::i32, rows, std::vector<double>(rows, -1)),
                        .logprobs = rig.poisoned(rig.wide(), rows, 1),
                        .log_sums = rig.expect("log_sums", rig.poisoned(rig.wide(), rows, 1), 0)});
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

// Stochastic rounding may go to the farther neighbour, which counts as two roundings.
Tensor optimizer_state(Rig& rig, bool is_narrow, const char* name, int64_t rows, int64_t cols,
                       double mean = 0) {
  return is_narrow ? rig.expect(name, rig.activations(rows, cols, 0.1, mean), 2)
                   : rig.expect(name, rig.floats(rig.wide(), rows, cols, 0.1, mean), 0);
}

Tensor rounded_weight(Rig& rig, bool is_narrow, int64_t rows, int64_t cols) {
  if (is_narrow || rig.precision() != DType::bf16) return {};
  return rig.expect("weight", rig.floats(DType::bf16, rows, cols), 1);
}

void optimizer(Rig& rig, int64_t rows, int64_t cols, bool is_narrow) {
  const auto state = [&](const char* name, double mean = 0) {
    return optimizer_state(rig, is_narrow, name, rows, cols, mean);
  };
  const Tensor controls = rig.records<AdamControls>({{0.1F, 0.9F, 0.95F, 1e-3F, 0.2F, 0.19F, 0.0975F, 1}});
  const Tensor norm = rig.expect("norm", rig.poisoned(rig.wide(), 1, 1), 0);
  rig.emit(GradientNorm{is_narrow ? rig.activations(rows, cols) : rig.floats(rig.wide(), rows, cols), norm});
  const Tensor unclipped = rig.given(rig.wide(), 1, {0.5});
  const Tensor not_finite = rig.given(rig.wide(), 1, {std::numeric_limits<double>::quiet_NaN()});
  for (bool decays = false; const Tensor& gradient_norm : {norm, unclipped, not_finite}) {
    decays = !decays;
    rig.emit(AdamW{controls, gradient_norm, state("gradient"), state("first"), state("second", 1),
                   state("master"), rounded_weight(rig, is_narrow, rows, cols), decays});
    rig.emit(MuonDirection{controls, gradient_norm, state("gradient"), state("momentum"),
                           rig.output("direction", rows, cols)});
    rig.emit(MuonUpdate{controls, gradient_norm, rig.activations(rows, cols), state("master"),
                        rounded_weight(rig, is_narrow, rows, cols), 1.5F, decays});
  }
}

void conversion(Rig& rig, int64_t rows, int64_t cols) {
  rig.emit(
      Convert{rig.activations(rows, cols), rig.expect_exactly("wide", rig.poisoned(rig.wide(), rows, cols))});
  rig.emit(Convert{rig.floats(rig.wide(), rows, cols), rig.output("narrow", rows, cols)});
}

void orthogonalise(Rig& rig, int64_t matrices, int64_t rows, int64_t cols) {
  constexpr int kRoundings = 1 + 3 * Orthogonalise::kIterations;
  rig.emit(Orthogonalise{rig.expect("x", rig.activations(matrices * rows, cols), kRoundings), matrices});
  rig.emit(Orthogonalise{rig.expect_exactly("zeros", rig.activations(rows, cols, 0))});
}

}  // namespace

void add_row_cases(OpCases& cases) {
  for (const auto& [rows, width] : {std::pair{1, 6}, {5, 64}, {37, 101}, {300, 768}, {3, 5120}, {2, 20011}}) {
    const std::string shape = fmt::format("{}x{}", rows, width);
    cases.add("gather", shape, gather, rows, width);
    cases.add("add", shape, add, rows, width);
    cases.add("scale", shape, scale, rows, width);
    cases.add("gather_columns", shape, gather_columns, rows, width);
    cases.add("splice", shape, splice, rows, width);
    cases.add("norm", shape, norm, rows, width);
    cases.add("residual_norm", shape, residual_norm, rows, width);
    cases.add("layer_norm", shape, layer_norm, rows, width);
    cases.add("activation", shape, activation, rows, width);
    cases.add("cross_entropy", shape, cross_entropy, rows, width);
    cases.add("optimizer", shape, optimizer, rows, width, false);
    cases.add("narrow_optimizer", shape, optimizer, rows, width, true);
    cases.add("convert", shape, conversion, rows, width);
  }
  for (const auto& [matrices, rows, cols] :
       {std::tuple{1, 8, 64}, {3, 37, 101}, {2, 130, 35}, {4, 192, 64}}) {
    cases.add("muon", fmt::format("{}x{}x{}", matrices, rows, cols), orthogonalise, matrices, rows, cols);
  }
  cases.add("z_loss", "37x101", z_loss, 37, 101);
  for (const auto& [rows, width] : {std::pair{37, 101}, {3, 5120}}) {
    cases.add("weighted_cross_entropy", fmt::format("{}x{}", rows, width), weighted_cross_entropy, rows,
              width);
    for (const auto& [name, beta] : {std::pair{"forward", 0.0F}, {"mixed", 0.25F}, {"reverse", 1.0F}})
      cases.add("divergence", fmt::format("{}_{}x{}", name, rows, width), divergence, rows, width, beta);
  }
  cases.add("norm", "2500x40", norm, 2500, 40);
  cases.add("residual_norm", "2500x40", residual_norm, 2500, 40);
  for (const auto& [rows, width] : {std::pair{3, 16392}, {2, 40000}}) {  // In strips, or streamed.
    cases.add("norm", fmt::format("{}x{}", rows, width), norm, rows, width);
    cases.add("residual_norm", fmt::format("{}x{}", rows, width), residual_norm, rows, width);
    cases.add("layer_norm", fmt::format("{}x{}", rows, width), layer_norm, rows, width);
  }
  cases.add("layer_norm", "2500x40", layer_norm, 2500, 40);
  cases.add("cross_entropy", "3x128256", cross_entropy, 3, 128256);

  for (const int vocabulary : {7, 1000, 5003, 40000}) {
    cases.add("sample", std::to_string(vocabulary), sample, vocabulary);
    cases.add("adjust_logits", std::to_string(vocabulary), adjust_logits, vocabulary);
    cases.add("top_tokens", std::to_string(vocabulary), top_tokens, vocabulary);
  }
}

}  // namespace tonic
