#include "bench_kernels.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "core/sizes.h"
#include "model/batch.h"
#include "output.h"
#include "program/backward.h"
#include "program/executable.h"

namespace tonic {
namespace {

using Shape = std::vector<int64_t>;

constexpr float kEps = 1e-6F;

// The tensors and the op of one measurement.
class Workload {
 public:
  Workload(Backend& backend, DType dtype) : backend_(backend), dtype_(dtype), pool_(backend) {}

  Tensor random(int64_t rows, int64_t cols) { return random(dtype_, rows, cols); }
  Tensor random(DType dtype, int64_t rows, int64_t cols) {
    return inputs_.emplace_back(pool_.add(dtype, rows, cols));
  }
  Tensor output(int64_t rows, int64_t cols) { return pool_.add(dtype_, rows, cols); }

  Tensor zeros(DType dtype, int64_t rows, int64_t cols) { return pool_.add(dtype, rows, cols); }

  Tensor even_offsets(int64_t rows, int64_t experts) {
    for (int64_t i = 0; i <= experts; ++i) offset_values_.push_back(static_cast<int32_t>(i * rows / experts));
    return offsets_ = pool_.add(DType::i32, experts + 1, 1);
  }

  bool fp8_products() const { return backend_.info().fp8_products; }

  // For an op that no model emits, and so has no backward rule.
  void set_gradient(Op op) { second_op_ = std::move(op); }

  // In place of a gradient: another way to do the same work, for comparison.
  void set_rival(Op op) {
    second_op_ = std::move(op);
    second_is_rival_ = true;
  }

  Tensor parameter(int64_t rows, int64_t cols) {
    Tensor values = random(rows, cols);
    gradients_[values.storage.get()] = pool_.add(DType::f32, rows, cols);
    return values;
  }

  // An output from which the backward pass starts.
  Tensor result(int64_t rows, int64_t cols) {
    Tensor values = output(rows, cols);
    gradients_[values.storage.get()] = random(rows, cols);
    return values;
  }

  // Whole sequences, or with `decoding` the last token of each, whose pages follow one another in a cache.
  BatchInputs sequences(int64_t count, int64_t length, bool decoding = false) {
    const int64_t pages_each = ceil_div(length, kPageTokens);
    tokens_.resize(decoding ? 1 : length);
    pages_.resize(count * pages_each);
    std::iota(pages_.begin(), pages_.end(), 0);
    for (int64_t i = 0; i < count; ++i) {
      pieces_.push_back({tokens_, static_cast<int32_t>(length - tokens_.size()),
                         std::span(pages_).subspan(i * pages_each, pages_each)});
    }
    const int64_t rows = count * std::ssize(tokens_);
    batch_ = decoding ? Batch(pool_, rows, count, length, 1) : Batch(pool_, rows);
    context_ = length;
    return batch_->inputs(rows, count);
  }

  // Adds the rates of the op, and of its gradient if it has a result.
  void measure(const Op& op, Json& row) {
    fill();
    Program program;
    const auto emit = [&](const auto& typed) { program.emit(typed); };
    std::visit(emit, op);
    if (second_op_) std::visit(emit, *second_op_);
    program.end_segment();
    if (!gradients_.empty()) append_backward(program, gradients_, Recompute::none, backend_.info());

    Executable executable(backend_, program);
    const DeviceMemory arena = backend_.allocate(executable.arena_bytes());
    executable.bind(arena.get());
    const std::span steps = executable.steps();
    row["kernel"] = steps[0].kernel.name;
    const std::span first = steps.first(1);
    const std::span rest = steps.subspan(1);
    if (second_is_rival_) {
      const std::vector<double> seconds = median_seconds({first, rest});
      add_rates("fwd", first, seconds[0], row);
      row["rival_tflops"] = rounded(cost_of(rest[0].op, context_).flops / seconds[1] / 1e12);
      row["ratio"] = rounded(seconds[1] / seconds[0]);
      return;
    }
    add_rates("fwd", first, median_seconds({first})[0], row);
    if (!rest.empty()) add_rates("bwd", rest, median_seconds({rest})[0], row);
  }

 private:
  void fill() {
    constexpr int64_t kBlock = 1 << 22;
    pool_.allocate();
    if (offsets_) backend_.upload(offsets_, offset_values_.data());
    if (batch_) batch_->upload(backend_, pieces_, std::ssize(pieces_) * std::ssize(tokens_));
    std::vector<float> values(kBlock);
    std::vector<std::byte> stored(kBlock * sizeof(float));
    for (uint64_t seed = 0; const Tensor& tensor : inputs_) {
      const Random random(seed++);
      const int64_t count = std::min(kBlock, tensor.count());
      for (int64_t i = 0; i < count; ++i) values[i] = random.bell(i);
      convert(values.data(), DType::f32, stored.data(), tensor.dtype, count);
      for (int64_t first = 0; first < tensor.count(); first += count) {
        backend_.upload(tensor.view(first, 1, std::min(count, tensor.count() - first)), stored.data());
      }
    }
  }

  // For each run of steps, the median over several replays of a graph that holds it several times. The runs
  // take turns, so that they meet the same clock speeds.
  std::vector<double> median_seconds(const std::vector<std::span<const Executable::Step>>& runs) {
    const int repeats = backend_.info().is_host ? 1 : 10;
    std::vector<std::function<void()>> replays;
    replays.reserve(runs.size());
    for (const auto steps : runs) {
      replays.push_back(backend_.capture([steps, repeats] {
        for (int i = 0; i < repeats; ++i) {
          for (const auto& step : steps) step.kernel.launch(step.workspace->address);
        }
      }));
    }
    std::vector<std::vector<double>> samples(runs.size());
    for (size_t turn = 0; turn < 9 * runs.size(); ++turn) {
      const auto start = std::chrono::steady_clock::now();
      replays[turn % runs.size()]();
      backend_.synchronize();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      samples[turn % runs.size()].push_back(taken.count() / repeats);
    }
    std::vector<double> medians;
    for (std::vector<double>& times : samples) {
      std::ranges::sort(times);
      medians.push_back(times[times.size() / 2]);
    }
    return medians;
  }

  void add_rates(const std::string& pass, std::span<const Executable::Step> steps, double seconds,
                 Json& row) const {
    Cost total;
    for (const auto& step : steps) {
      const Cost cost = cost_of(step.op, context_);
      total = {total.bytes + cost.bytes, total.flops + cost.flops};
    }
    row[pass + "_us"] = rounded(seconds * 1e6);
    row[pass + "_gb_s"] = rounded(total.bytes / seconds / 1e9);
    if (total.flops > 0) row[pass + "_tflops"] = rounded(total.flops / seconds / 1e12);
  }

  Backend& backend_;
  DType dtype_;
  Pool pool_;
  std::vector<Tensor> inputs_;
  Gradients gradients_;
  std::optional<Op> second_op_;
  bool second_is_rival_ = false;
  Tensor offsets_;
  std::vector<int32_t> offset_values_;
  std::optional<Batch> batch_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> pages_;
  std::vector<Piece> pieces_;
  int64_t context_ = 0;
};

Heads heads_from(int64_t query, int64_t kv, int64_t dim) {
  return {static_cast<int32_t>(query), static_cast<int32_t>(kv), static_cast<int32_t>(dim)};
}

// Sequences, heads, length, head dimension.
Op attention(Workload& work, const Shape& shape) {
  const Heads heads = heads_from(shape[1], shape[1], shape[3]);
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
                   .scale = 1 / std::sqrt(static_cast<float>(heads.dim))};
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
  const bool quantized = kFp8 && work.fp8_products();
  return Linear{
      .x = quantized ? work.random(DType::fp8, shape[0], shape[2]) : work.random(shape[0], shape[2]),
      .x_scales = quantized ? work.random(DType::f32, shape[0], 1) : Tensor{},
      .weight = kFp8 ? work.random(DType::fp8, shape[1], shape[2]) : work.random(shape[1], shape[2]),
      .weight_scales = kFp8 ? work.random(DType::f32, shape[1], 1) : Tensor{},
      .out = work.output(shape[0], shape[1])};
}

// On an NVIDIA GPU the dense product is cuBLASLt's, and a single expert gives the same work to our own
// kernel.
template <bool kFp8>
Op own_product(Workload& work, const Shape& shape) {
  auto op = std::get<Linear>(dense_product<kFp8>(work, shape));
  work.set_rival(op);
  op.offsets = work.even_offsets(shape[0], 1);
  return op;
}

// The two products that have SwiGLU in their epilogues: into the gates and ups, and back from the layer
// after.
Op gated_linear(Workload& work, const Shape& shape) {
  Linear op{.x = work.random(shape[0], shape[2]),
            .weight = work.random(shape[1], shape[2]),
            .out = work.output(shape[0], shape[1]),
            .gated = work.output(shape[0], shape[1] / 2)};
  work.set_gradient(LinearInputGrad{.d_out = work.random(shape[0], shape[2]),
                                    .weight = work.random(shape[2], shape[1] / 2),
                                    .d_x = work.output(shape[0], shape[1]),
                                    .gate_up = op.out,
                                    .gated = op.gated});
  return op;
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
  work.set_gradient(SoftmaxGrad{work.random(shape[0], shape[1]), op.out, work.output(shape[0], shape[1])});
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
       {{32, 12, 1024, 64}, {8, 12, 2048, 128}, {2, 32, 8192, 128}},
       {2, 12, 512, 64}},
      {"decode_attention",
       decode_attention,
       {{1, 32, 8, 512, 128}, {1, 32, 8, 32768, 128}, {64, 32, 8, 2048, 128}},
       {1, 32, 8, 512, 64}},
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
  require(options.device.dtype != "fp8", "bench kernels takes --dtype bf16 or f32");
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
