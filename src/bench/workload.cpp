#include "bench/workload.h"

#include <algorithm>
#include <numeric>

#include <nlohmann/json.hpp>

#include "bench/timing.h"
#include "core/random.h"
#include "core/sizes.h"
#include "program/fusion.h"

namespace tonic {

Tensor Workload::random(DType dtype, int64_t rows, int64_t cols) {
  return inputs_.emplace_back(pool_.add(dtype, rows, cols));
}

Tensor Workload::even_offsets(int64_t rows, int64_t experts) {
  for (int64_t i = 0; i <= experts; ++i) offset_values_.push_back(static_cast<int32_t>(i * rows / experts));
  return offsets_ = pool_.add(DType::i32, experts + 1, 1);
}

Tensor Workload::parameter(int64_t rows, int64_t cols) {
  Tensor values = random(rows, cols);
  gradients_[values.storage.get()] = pool_.add(DType::f32, rows, cols);
  return values;
}

Tensor Workload::result(int64_t rows, int64_t cols) {
  Tensor values = output(rows, cols);
  gradients_[values.storage.get()] = random(rows, cols);
  return values;
}

BatchInputs Workload::sequences(int64_t count, int64_t length, bool decoding) {
  const int64_t pages_each = ceil_div(length, kPageTokens);
  tokens_.resize(decoding ? 1 : length);
  pages_.resize(count * pages_each);
  std::iota(pages_.begin(), pages_.end(), 0);
  for (int64_t i = 0; i < count; ++i) {
    pieces_.push_back({tokens_, static_cast<int32_t>(length - tokens_.size()),
                       std::span(pages_).subspan(i * pages_each, pages_each)});
  }
  const int64_t rows = count * std::ssize(tokens_);
  batch_ = decoding ? Batch(pool_, rows, count, length, {}) : Batch(pool_, rows, {.spans = true});
  context_ = length;
  return batch_->inputs(rows, count);
}

void Workload::set_rival(Op op) {
  later_ops_ = {std::move(op)};
  has_rival_ = true;
}

void Workload::measure(const Op& op, Json& row) {
  fill();
  program_.emit(op);
  if (epilogue_) program_.emit(*epilogue_);
  const size_t forward_steps = fuse(program_, backend_).size();
  for (const Op& later : later_ops_) program_.emit(later);
  program_.end_segment();
  if (!gradients_.empty()) append_backward(program_, gradients_, Recompute::none, backend_.info());

  Executable executable(backend_, program_);
  const DeviceMemory arena = backend_.allocate(executable.arena_bytes());
  executable.bind(arena.get());
  const std::span steps = executable.steps();
  row["kernel"] = steps[0].kernel.name;
  const std::span first = steps.first(forward_steps);
  const std::span rest = steps.subspan(forward_steps);
  if (has_rival_) {
    const std::vector<double> seconds = median_seconds({first, rest});
    add_rates("fwd", first, seconds[0], row);
    row["rival_tflops"] = rounded(cost_of(rest[0].op, context_).flops / seconds[1] / 1e12);
    row["ratio"] = rounded(seconds[1] / seconds[0]);
    return;
  }
  add_rates("fwd", first, median_seconds({first})[0], row);
  if (!rest.empty()) add_rates("bwd", rest, median_seconds({rest})[0], row);
}

void Workload::fill() {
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
std::vector<double> Workload::median_seconds(const std::vector<Steps>& runs) {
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
    const double seconds = seconds_for([&] {
      replays[turn % runs.size()]();
      backend_.synchronize();
    });
    samples[turn % runs.size()].push_back(seconds / repeats);
  }
  std::vector<double> medians(runs.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

void Workload::add_rates(const std::string& pass, Steps steps, double seconds, Json& row) const {
  Cost total;
  for (const auto& step : steps) {
    const Cost cost = cost_of(step.op, context_);
    total = {total.bytes + cost.bytes, total.flops + cost.flops};
  }
  row[pass + "_us"] = rounded(seconds * 1e6);
  row[pass + "_gb_s"] = rounded(total.bytes / seconds / 1e9);
  if (total.flops > 0) row[pass + "_tflops"] = rounded(total.flops / seconds / 1e12);
}

}  // namespace tonic
