#include "quantize/hessians.h"

#include <algorithm>

#include "core/sizes.h"
#include "model/decoder.h"
#include "program/executable.h"
#include "train/step/loss_batch.h"

namespace tonic {
namespace {

// The decoder as far as the last of the matrices, with each one's input added to its sum.
Program summing_program(const Model& model, const BatchInputs& batch, const std::map<int, Tensor>& sums) {
  std::map<const Storage*, Tensor> waiting;
  for (const auto& [parameter, sum] : sums) waiting[model.weight(parameter).values.storage.get()] = sum;

  Program program;
  emit_linear(program, model, emit_decoder(program, model, batch, nullptr), Role::head);
  for (const Op& op : program.take_ops()) {
    if (const auto* linear = std::get_if<Linear>(&op)) {
      if (const auto found = waiting.extract(linear->weight.storage.get()))
        program.emit(LinearWeightGrad{linear->x, linear->x, found.mapped(), linear->offsets});
    }
    if (waiting.empty()) break;
    program.emit(op);
  }
  return program;
}

}  // namespace

Hessians::Hessians(const Model& model, std::span<const Excerpt> text) : model_(model) {
  int64_t tokens = 0;
  for (const Excerpt& excerpt : text) tokens += excerpt.size();
  const int64_t count = ceil_div(tokens, model.backend().info().is_host ? 2048 : 16384);
  rows_ = tokens / count;
  batches_.resize(count);
  for (int64_t filled = 0; Excerpt rest : text) {
    while (rest.size() > 0 && filled < count * rows_) {
      const int64_t taken = std::min(rest.size(), rows_ - filled % rows_);
      batches_[filled / rows_].push_back(rest.slice(0, taken));
      rest = rest.slice(taken, rest.size() - taken);
      filled += taken;
    }
  }
}

std::span<const float> Hessians::take(int parameter) {
  if (!sums_.contains(parameter)) run_pass(parameter);
  const Tensor& sum = sums_.at(parameter);
  if (std::ssize(taken_) < sum.count()) taken_ = std::vector<float>(sum.count());
  backend().download(sum, taken_.data());
  return std::span(taken_).first(sum.count());
}

void Hessians::run_pass(int first_parameter) {
  Backend& backend = model_.backend();
  sums_.clear();
  pool_ = std::make_unique<Pool>(backend);
  const int64_t room = backend.free_bytes() / 2;
  LossBatch batch(*pool_, model_, rows_);
  for (int index = first_parameter; index < model_.parameters().size(); ++index) {
    const Parameter& parameter = model_.parameters()[index];
    if (!has(parameter)) continue;
    const int64_t rows = parameter.experts * parameter.cols;
    if (!sums_.empty() && pool_->bytes() + rows * parameter.cols * size_of(DType::f32) > room) break;
    sums_[index] = pool_->add(DType::f32, rows, parameter.cols);
  }

  Executable pass(backend, summing_program(model_, batch.inputs(), sums_));
  require_memory(backend, pool_->bytes() + pass.arena_bytes(), "beside the model, calibrating");
  pool_->allocate();
  const DeviceMemory arena = backend.allocate(pass.arena_bytes());
  pass.bind(arena.get());
  for (const Row& excerpts : batches_) {
    batch.upload(excerpts);
    pass.run();
    backend.synchronize();
  }
}

}  // namespace tonic
