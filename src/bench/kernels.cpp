#include "bench/kernels.h"

#include <cmath>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "bench/workload.h"
#include "core/console.h"
#include "core/error.h"

namespace tonic {
namespace {

using Shape = std::vector<int64_t>;

constexpr float kEps = 1e-6F;

Heads heads_from(int64_t query, int64_t kv, int64_t dim) {
  return {static_cast<int32_t>(query), static_cast<int32_t>(kv), static_cast<int32_t>(dim)};
}

// Sequences, heads, length, head dimension, and KV heads if they are fewer.
Op attention(Workload& work, const Shape& shape) {
  const Heads heads = heads_from(shape[1], shape.size() > 4 ? shape[4] : shape[1], shape[3]);
  const BatchInputs batch = work.sequences(shape[0], shape[2]);
  return Attention{.qkv = work.random(batch.rows(), heads.qkv_width()),
                   .tiles = batch.tiles,
                   .tile_count = batch.tile_count,
                   .out = work.result(batch.rows(), heads.q_width()),
                   .log_sums = work.random(DType::f32, batch.rows(), heads.query),
                   .heads = heads,
                   .scale = 1 / std::sqrt(static_cast<float>(heads.dim))};
}

// Sequences, heads, KV heads, context, head dimension.
Op decode_attention(Workload& work, const Shape& shape) {
  const Heads heads = heads_from(shape[1], shape[2], shape[4]);
  const BatchInputs batch = work.sequences(shape[0], shape[3], /*decoding=*/true);
  return Attention{.qkv = work.random(batch.rows(), heads.q_width()),
                   .tiles = batch.tiles,
                   .tile_count = batch.tile_count,
                   .cache = work.random(batch.pages.front().table.count(), heads.page_elements()),
                   .page_table = batch.pages.front().table,
                   .out = work.output(batch.rows(), heads.q_width()),
                   .heads = heads,
                   .scale = 1 / std::sqrt(static_cast<float>(heads.dim)),
                   .kind = StepKind::decode};
}

// Sequences, key heads, value heads, length, head dimension. All from the convolution to the gated norm.
Op delta_net(Workload& work, const Shape& shape) {
  const auto [value, key, dim] = heads_from(shape[2], shape[1], shape[4]);
  const DeltaHeads heads{key, value, dim, dim};
  const BatchInputs batch = work.sequences(shape[0], shape[3]);
  return DeltaNet{.projected = work.random(batch.rows(), heads.width()),
                  .gates = work.random(batch.rows(), 2 * shape[2]),
                  .filter = work.parameter(heads.convolved_width(), DeltaHeads::kMaxTaps),
                  .log_rates = work.parameter(1, value),
                  .step_biases = work.parameter(1, value),
                  .gain = work.parameter(1, dim),
                  .spans = batch.spans,
                  .chunks = batch.chunks,
                  .counts = batch.span_counts,
                  .out = work.result(batch.rows(), heads.value_width()),
                  .heads = heads,
                  .max_strength = 1,
                  .eps = kEps};
}

// The rest take rows and a width.
template <bool kCentered>
Op norm(Workload& work, const Shape& shape) {
  return Norm{.x = work.random(shape[0], shape[1]),
              .gain = work.parameter(1, shape[1]),
              .out = work.result(shape[0], shape[1]),
              .eps = kEps,
              .centered = kCentered};
}

template <bool kNorm>
Op rope(Workload& work, const Shape& shape) {
  constexpr int64_t kLength = 1024;
  const Heads heads = heads_from(shape[1] / 3 / 128, shape[1] / 3 / 128, 128);
  return QkvPrepare{.qkv = work.random(shape[0], shape[1]),
                    .q_gain = kNorm ? work.parameter(1, heads.q_width()) : Tensor{},
                    .k_gain = kNorm ? work.parameter(1, heads.kv_width()) : Tensor{},
                    .positions = work.sequences(shape[0] / kLength, kLength).positions,
                    .rotary = work.random(DType::f32, kLength, heads.dim),
                    .out = work.result(shape[0], shape[1]),
                    .heads = heads,
                    .eps = kEps};
}

// Products take rows, outputs, inputs and, if they are routed, experts.
Op linear(Workload& work, const Shape& shape) {
  const bool routed = shape.size() > 3;
  return Linear{.x = work.random(shape[0], shape[2]),
                .weight = work.parameter(shape[1] * (routed ? shape[3] : 1), shape[2]),
                .out = work.result(shape[0], shape[1]),
                .offsets = routed ? work.even_offsets(shape[0], shape[3]) : Tensor{}};
}

// Forward only.
template <bool kFp8>
Op dense_product(Workload& work, const Shape& shape) {
  const auto operand = [&](bool in_fp8, int64_t rows) -> EncodedTensor {
    if (!in_fp8) return work.random(rows, shape[2]);
    return {work.random(DType::fp8, rows, shape[2]), kFp8ByRow, work.random(DType::f32, rows, 1)};
  };
  return Linear{.x = operand(kFp8 && work.fp8_gemms(), shape[0]),
                .weight = operand(kFp8, shape[1]),
                .out = work.output(shape[0], shape[1])};
}

// On an NVIDIA GPU a dense GEMM is cuBLASLt's, so a single expert gives the same work to our own kernel.
template <bool kFp8>
Op own_product(Workload& work, const Shape& shape) {
  auto op = std::get<Linear>(dense_product<kFp8>(work, shape));
  work.set_rival(op);
  op.offsets = work.even_offsets(shape[0], 1);
  return op;
}

// The two GEMMs with SwiGLU in their epilogues: into the gates and ups, and back from the layer after.
Op gated_linear(Workload& work, const Shape& shape) {
  Linear up{work.random(shape[0], shape[2]), work.random(shape[1], shape[2]),
            work.output(shape[0], shape[1])};
  const Glu glu{up.out, work.output(shape[0], shape[1] / 2)};
  const LinearInputGrad down{.d_out = work.random(shape[0], shape[2]),
                             .weight = work.random(shape[2], shape[1] / 2),
                             .d_x = work.temporary_like(glu.out)};
  work.set_epilogue(glu);
  work.set_gradient({down, glu, GluGrad{down.d_x, up.out, work.output(shape[0], shape[1])}});
  return up;
}

Op add(Workload& work, const Shape& shape) {
  return Add{work.random(shape[0], shape[1]), work.random(shape[0], shape[1]),
             work.output(shape[0], shape[1])};
}

Op swiglu(Workload& work, const Shape& shape) {
  return Glu{work.random(shape[0], 2 * shape[1]), work.result(shape[0], shape[1])};
}

Op softmax(Workload& work, const Shape& shape) {
  Softmax op{work.random(shape[0], shape[1]), work.output(shape[0], shape[1])};
  work.set_gradient({SoftmaxGrad{work.random(shape[0], shape[1]), op.out, work.output(shape[0], shape[1])}});
  return op;
}

// The loss with its gradient, which replaces the logits. Every target is class zero.
Op cross_entropy(Workload& work, const Shape& shape) {
  return CrossEntropy{.logits = work.random(shape[0], shape[1]),
                      .targets = work.zeros(DType::i32, shape[0], 1),
                      .gradient_scale = work.random(DType::f32, 1, 1),
                      .logprobs = work.zeros(DType::f32, shape[0], 1)};
}

struct Benchmark {
  std::string_view name;
  Op (*build)(Workload&, const Shape&);
  std::vector<Shape> gpu_shapes;
  Shape cpu_shape;
};

std::vector<Benchmark> benchmarks() {
  const std::vector<Shape> row_shapes = {{32768, 4096}, {196608, 768}, {4096, 32768}};
  const std::vector<Shape> medium_products = {
      {16384, 4608, 1536}, {16384, 1536, 1536}, {16384, 16384, 1536}, {16384, 1536, 8192}};
  return {
      {"attention",
       attention,
       {{32, 12, 1024, 64},
        {8, 12, 2048, 128},
        {2, 32, 8192, 128},
        {8, 12, 2048, 96},
        {2, 32, 8192, 96},
        {8, 12, 2048, 256},
        {2, 16, 8192, 256, 4},
        {2, 16, 8192, 512, 2}},
       {2, 12, 512, 64}},
      {"decode_attention",
       decode_attention,
       {{1, 32, 8, 512, 128},
        {1, 32, 8, 32768, 128},
        {64, 32, 8, 2048, 128},
        {64, 32, 32, 2048, 96},
        {1, 16, 4, 512, 256},
        {1, 16, 4, 32768, 256},
        {64, 16, 4, 2048, 256},
        {1, 16, 2, 32768, 512},
        {128, 16, 2, 2048, 512}},
       {1, 32, 8, 512, 64}},
      {"delta_net", delta_net, {{1, 16, 32, 8192, 128}, {4, 16, 32, 2048, 128}}, {1, 16, 16, 512, 128}},
      {"linear", linear, {{16384, 4608, 1536}, {32768, 8192, 1536, 8}}, {2048, 2048, 2048}},
      {"own_product", own_product<false>, medium_products, {2048, 2048, 2048}},
      {"own_product_fp8", own_product<true>, medium_products, {2048, 2048, 2048}},
      {"gated_linear", gated_linear, {{16384, 16384, 1536}}, {2048, 2048, 2048}},
      {"rms_norm", norm<false>, row_shapes, {8192, 4096}},
      {"layer_norm", norm<true>, row_shapes, {8192, 4096}},
      {"softmax", softmax, row_shapes, {8192, 4096}},
      {"cross_entropy", cross_entropy, {{16384, 50304}, {4096, 131072}}, {1024, 50304}},
      {"rope", rope<false>, {{32768, 4608}}, {8192, 4608}},
      {"qk_norm_rope", rope<true>, {{32768, 4608}}, {8192, 4608}},
      {"swiglu", swiglu, {{32768, 4096}}, {8192, 4096}},
  };
}

}  // namespace

Ceilings measure_ceilings(Backend& backend, DType dtype) {
  const auto rate = [&](auto* build, const Shape& shape, const char* key) {
    Workload work(backend, dtype == DType::fp8 ? DType::bf16 : dtype);
    Json row;
    work.measure(build(work, shape), row);
    return row.at(key).get<double>();
  };
  const int64_t side = backend.info().is_host ? 2048 : 8192;
  const Shape cube = {side, side, side};
  return {.bytes = 1e9 * rate(add, {4 * side, 2 * side}, "fwd_gb_s"),
          .flops = 1e12 * rate(dense_product<false>, cube, "fwd_tflops"),
          .fp8_flops = dtype == DType::fp8 ? 1e12 * rate(dense_product<true>, cube, "fwd_tflops") : 0};
}

void run_bench_kernels(const BenchKernelsOptions& options) {
  require(!encoding_named(options.device.dtype), "bench kernels takes --dtype bf16 or f32");
  const DType dtype = options.device.dtype == "f32" ? DType::f32 : DType::bf16;
  const std::unique_ptr<Backend> backend = open_device(options.device);
  bool any = false;
  for (const auto& [name, build, gpu_shapes, cpu_shape] : benchmarks()) {
    if (name.find(options.only) == std::string_view::npos) continue;
    any = true;
    for (const Shape& shape : backend->info().is_host ? std::vector(1, cpu_shape) : gpu_shapes) {
      Workload work(*backend, dtype);
      Json row = {{"bench", name}, {"shape", shape}};
      work.measure(build(work, shape), row);
      if (options.json) {
        print_json(row);
        continue;
      }
      std::string line = fmt::format("{:17}{:24}", name, fmt::format("{}", fmt::join(shape, " x ")));
      for (const auto& [key, value] : row.items()) {
        if (value.is_number()) line += fmt::format("  {} {:<7.4g}", key, value.get<double>());
      }
      print_line(line);
    }
  }
  require(any, "--only {} matches no op", options.only);
}

}  // namespace tonic
