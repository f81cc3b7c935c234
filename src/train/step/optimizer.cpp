#include "train/step/optimizer.h"

#include "checkpoint/safetensors.h"

namespace tonic {
namespace {

// Each gradient starts on a line of this many elements, which is as aligned as an allocation. What lies
// between gradients stays zero.
constexpr int64_t kLine = Backend::kAlignment / sizeof(Bf16);

int64_t gradient_rows(const Model& model, int index) {
  return model.format().sharding.stage < 2 ? model.trained()[index].rows : model.share(index).rows;
}

// A LoRA B is followed by at least a row of zeros, for keep_diagonal().
int64_t lines_of(const TrainedTensor& tensor, int64_t rows) {
  return ceil_div((rows + (tensor.kind == TrainedTensor::lora_b ? 1 : 0)) * tensor.cols, kLine);
}

Tensor add_flat(Pool& pool, const Model& model, DType dtype) {
  int64_t lines = 0;
  for (int index = 0; index < std::ssize(model.trained()); ++index)
    lines += lines_of(model.trained()[index], gradient_rows(model, index));
  return pool.add(dtype, std::max<int64_t>(lines, 1), kLine);
}

// Cuts each row of a B into one cell for each block, and lists the cells and one more past their end. Those
// on the diagonal stand for themselves, and all others for that last one.
std::vector<int32_t> diagonal_cells(const std::vector<LoraBlock>& blocks, int64_t cells) {
  std::vector<int32_t> indices(cells, static_cast<int32_t>(cells - 1));
  for (int64_t block = 0, row = 0; block < std::ssize(blocks); ++block) {
    for (const int64_t end = row + blocks[block].rows; row < end; ++row) {
      const int64_t cell = row * std::ssize(blocks) + block;
      indices[cell] = static_cast<int32_t>(cell);
    }
  }
  return indices;
}

// Rounds the values to the target's dtype on their way.
void upload_floats(Backend& backend, const Tensor& target, const float* values) {
  if (target.dtype == DType::f32) return backend.upload(target, values);
  std::vector<std::byte> stored(target.bytes());
  convert(values, DType::f32, stored.data(), target.dtype, target.count());
  backend.upload(target, stored.data());
}

void download_floats(Backend& backend, const Tensor& source, float* values) {
  if (source.dtype == DType::f32) return backend.download(source, values);
  std::vector<std::byte> stored(source.bytes());
  backend.download(source, stored.data());
  convert(stored.data(), source.dtype, values, DType::f32, source.count());
}

}  // namespace

Optimizer::Optimizer(Pool& pool, Model& model, std::optional<float> muon_momentum, DType state)
    : model_(model),
      muon_momentum_(muon_momentum),
      controls_(pool.add_records<AdamControls>(3)),
      all_gradients_(add_flat(pool, model, state)) {
  int64_t line = 0;
  int64_t whole_line = 0;
  for (int index = 0; index < std::ssize(model.trained()); ++index) {
    const TrainedTensor& tensor = model.trained()[index];
    const RowShare& share = model.share(index);
    const int64_t rows = gradient_rows(model, index);
    const Tensor& gradient = gradients_.emplace_back(all_gradients_.view(line * kLine, rows, tensor.cols));
    const int64_t first_draw = whole_line * kLine + share.first * tensor.cols;
    line += lines_of(tensor, rows);
    whole_line += lines_of(tensor, tensor.rows);

    const Parameter& parameter = model.parameters()[tensor.parameter];
    const bool by_muon = muon_momentum && tensor.kind == TrainedTensor::whole &&
                         parameter.kind == ParameterKind::projection && parameter.role != Role::markov_head;
    if (share.rows == 0) {
      states_.push_back({by_muon});
      continue;
    }
    const auto add = [&] { return pool.add(state, share.rows, tensor.cols); };
    const Tensor weight = model.owned_values(index);
    const bool is_master = weight.dtype == state;
    const int64_t blocks =
        tensor.kind == TrainedTensor::lora_b ? std::ssize(model.format().lora->blocks(parameter)) : 1;
    states_.push_back(
        {.by_muon = by_muon,
         .first_draw = first_draw,
         .gradient = rows == share.rows ? gradient : share.of(gradient),
         .master = is_master ? weight : add(),
         .rounded = is_master ? Tensor{} : weight,
         .first = add(),
         .second = by_muon ? Tensor{} : add(),
         .diagonal = blocks > 1 ? pool.add(DType::i32, tensor.rows * blocks + 1, 1) : Tensor{}});
  }
}

Program Optimizer::update_program(const Tensor& gradient_norm) const {
  Program program;
  for (int index = 0; index < std::ssize(states_); ++index) {
    if (states_[index].diagonal) keep_diagonal(program, index);
  }
  program.emit(GradientNorm{all_gradients_, gradient_norm});
  for (int index = 0; index < std::ssize(states_); ++index) {
    const State& state = states_[index];
    if (!state.second) continue;
    const TrainedTensor& tensor = model_.trained()[index];
    program.emit(AdamW{.controls = controls_.slice(tensor.kind == TrainedTensor::token_rows ? 2 : 0, 1),
                       .gradient_norm = gradient_norm,
                       .gradient = state.gradient,
                       .first = state.first,
                       .second = state.second,
                       .master = state.master,
                       .weight = state.rounded,
                       .decays = model_.parameters()[tensor.parameter].decays,
                       .first_draw = state.first_draw});
  }
  emit_muon(program, muon_matrices(), controls_.slice(1, 1), gradient_norm);
  return program;
}

// Zeroes a B's gradient off its diagonal blocks, where B therefore stays zero. A gather cannot work in place,
// so it goes there and back.
void Optimizer::keep_diagonal(Program& program, int index) const {
  const Tensor& indices = states_[index].diagonal;
  const Parameter& parameter = model_.parameters()[model_.trained()[index].parameter];
  const Tensor cells = all_gradients_.view(gradients_[index].offset / size_of(dtype()), indices.rows,
                                           model_.format().lora->block_width(parameter));
  const Gather kept =
      program.emit(Gather{.table = cells, .indices = indices, .out = program.temporary_like(cells)});
  program.emit(Gather{.table = kept.out, .indices = indices, .out = cells});
}

// Muon orthogonalises each matrix as the model defines it, not the stack that a fused parameter is.
std::vector<MuonMatrix> Optimizer::muon_matrices() const {
  std::vector<MuonMatrix> matrices;
  for (int index = 0; index < std::ssize(states_); ++index) {
    const Parameter& parameter = model_.parameters()[model_.trained()[index].parameter];
    const State& state = states_[index];
    const RowShare& share = model_.share(index);
    for (int64_t first = -share.first; state.by_muon && first < share.rows;) {
      for (const int64_t rows : parameter.segments) {
        if (first >= 0 && first < share.rows) {
          matrices.push_back({.gradient = state.gradient.slice(first, rows),
                              .momentum = state.first.slice(first, rows),
                              .master = state.master.slice(first, rows),
                              .weight = state.rounded.slice(first, rows),
                              .decays = parameter.decays,
                              .first_draw = state.first_draw + first * parameter.cols});
        }
        first += rows;
      }
    }
  }
  return matrices;
}

void Optimizer::set_controls(const AdamControls& controls) {
  AdamControls all[] = {controls, controls, controls};
  all[1].beta1 = muon_momentum_.value_or(0);
  if (const auto& lora = model_.format().lora) all[2].learning_rate *= static_cast<float>(lora->token_rate);
  model_.backend().upload(controls_, all);
}

void Optimizer::load_weights(const RowReader& read_rows) {
  Backend& backend = model_.backend();
  for (int index = 0; index < std::ssize(states_); ++index) {
    const State& state = states_[index];
    const int64_t cols = model_.trained()[index].cols;
    for_each_row_block(state.master.rows, cols, [&](int64_t first, int64_t rows, float* values) {
      read_rows(index, model_.share(index).first + first, rows, values);
      upload_floats(backend, state.master.slice(first, rows), values);
      if (state.rounded) upload_floats(backend, state.rounded.slice(first, rows), values);
    });
    if (!state.diagonal) continue;
    const Parameter& parameter = model_.parameters()[model_.trained()[index].parameter];
    backend.upload(state.diagonal,
                   diagonal_cells(model_.format().lora->blocks(parameter), state.diagonal.rows).data());
  }
}

int64_t Optimizer::read_owned(Slot slot, int index, int64_t first_row, int64_t rows, float* values) const {
  const RowShare& share = model_.share(index);
  const int64_t begin = std::max(first_row, share.first);
  const int64_t end = std::min(first_row + rows, share.first + share.rows);
  if (begin >= end) return 0;
  const Tensor owned = states_[index].in(slot).slice(begin - share.first, end - begin);
  download_floats(model_.backend(), owned, values);
  return owned.count();
}

template <class Visit>
void Optimizer::for_each_moment(const Visit& visit) const {
  for (int index = 0; index < std::ssize(states_); ++index) {
    const std::string& name = model_.trained()[index].name;
    visit(name + ".first", Slot::first_moment, index);
    if (!states_[index].by_muon) visit(name + ".second", Slot::second_moment, index);
  }
}

int64_t Optimizer::moment_bytes() const {
  int64_t elements = 0;
  for_each_moment([&](const std::string& /*name*/, Slot /*slot*/, int index) {
    elements += model_.trained()[index].rows * model_.trained()[index].cols;
  });
  return elements * size_of(dtype());
}

void Optimizer::save_moments(const Path& file, const StateReader& read) const {
  std::vector<TensorEntry> entries;
  for_each_moment([&](const std::string& name, Slot /*slot*/, int index) {
    entries.push_back({name, dtype(), {model_.trained()[index].rows, model_.trained()[index].cols}});
  });
  TensorWriter writer(file, entries);
  std::vector<std::byte> stored;
  for_each_moment([&](const std::string& /*name*/, Slot slot, int index) {
    const TrainedTensor& tensor = model_.trained()[index];
    for_each_row_block(tensor.rows, tensor.cols, [&](int64_t first, int64_t rows, float* values) {
      read(slot, index, first, rows, values);
      stored.resize(rows * tensor.cols * size_of(dtype()));
      convert(values, DType::f32, stored.data(), dtype(), rows * tensor.cols);
      writer.write(stored.data(), std::ssize(stored));
    });
  });
  writer.finish();
}

void Optimizer::load_moments(const Path& file) {
  const TensorFiles files(file);
  for_each_moment([&](const std::string& name, Slot slot, int index) {
    const TrainedTensor& tensor = model_.trained()[index];
    const StoredTensor& stored = files.at(name, {tensor.rows, tensor.cols});
    const Tensor& moment = states_[index].in(slot);
    for_each_row_block(moment.rows, tensor.cols, [&](int64_t first, int64_t rows, float* values) {
      stored.read((model_.share(index).first + first) * tensor.cols, rows * tensor.cols, values);
      upload_floats(model_.backend(), moment.slice(first, rows), values);
    });
  });
  files.require_unchanged();
}

}  // namespace tonic
