#include "train/optimizer.h"

#include "checkpoint/safetensors.h"

namespace tonic {
namespace {

// Each part of a flat tensor starts on a line of this many floats, which is as aligned as an allocation. What
// lies between parts stays zero.
constexpr int64_t kLine = Backend::kAlignment / sizeof(float);

int64_t lines_of(const Parameter& parameter) { return ceil_div(parameter.count(), kLine); }

Tensor add_flat(Pool& pool, const ParameterTable& table) {
  int64_t lines = 0;
  for (const Parameter& parameter : table) lines += lines_of(parameter);
  return pool.add(DType::f32, lines, kLine);
}

std::vector<Tensor> parts_of(const Tensor& flat, const ParameterTable& table) {
  std::vector<Tensor> parts;
  int64_t line = 0;
  for (const Parameter& parameter : table) {
    parts.push_back(flat.view(line * kLine, parameter.rows, parameter.cols));
    line += lines_of(parameter);
  }
  return parts;
}

bool weights_are_masters(const Model& model) { return model.format().activations == DType::f32; }

}  // namespace

Optimizer::Optimizer(Pool& pool, Model& model)
    : model_(model),
      controls_(pool.add_records<AdamControls>(1)),
      all_gradients_(add_flat(pool, model.parameters())) {
  const ParameterTable& table = model.parameters();
  gradients_ = parts_of(all_gradients_, table);
  firsts_ = parts_of(add_flat(pool, table), table);
  seconds_ = parts_of(add_flat(pool, table), table);
  if (weights_are_masters(model)) {
    for (int index = 0; index < table.size(); ++index) masters_.push_back(model.weight(index).values);
  } else {
    masters_ = parts_of(add_flat(pool, table), table);
  }
}

Program Optimizer::update_program(const Tensor& gradient_norm) const {
  Program program;
  program.emit(GradientNorm{all_gradients_, gradient_norm});
  for (int index = 0; index < model_.parameters().size(); ++index) {
    program.emit(AdamW{.controls = controls_,
                       .gradient_norm = gradient_norm,
                       .gradient = gradients_[index],
                       .first = firsts_[index],
                       .second = seconds_[index],
                       .master = masters_[index],
                       .weight = weights_are_masters(model_) ? Tensor{} : model_.weight(index).values,
                       .decays = model_.parameters()[index].decays});
  }
  return program;
}

void Optimizer::set_controls(const AdamControls& controls) { model_.backend().upload(controls_, &controls); }

void Optimizer::load_weights(const RowReader& read_rows) {
  for (int index = 0; index < model_.parameters().size(); ++index) {
    const Tensor& master = masters_[index];
    for_each_row_block(master.rows, master.cols, [&](int64_t first, int64_t rows, float* values) {
      read_rows(index, first, rows, values);
      model_.load_rows(index, first, rows, values, DType::f32);
      if (!weights_are_masters(model_)) model_.backend().upload_rows(master, first, rows, values);
    });
  }
}

RowReader Optimizer::masters() const {
  return [this](int parameter, int64_t first_row, int64_t rows, float* values) {
    model_.backend().download(masters_[parameter].slice(first_row, rows), values);
  };
}

template <class Visit>
void Optimizer::for_each_moment(const Visit& visit) const {
  for (int index = 0; index < model_.parameters().size(); ++index) {
    const std::string name = model_.parameters()[index].name();
    visit(name + ".first", firsts_[index]);
    visit(name + ".second", seconds_[index]);
  }
}

void Optimizer::save_moments(const Path& file) const {
  std::vector<TensorEntry> entries;
  for_each_moment([&](const std::string& name, const Tensor& moment) {
    entries.push_back({name, DType::f32, {moment.rows, moment.cols}});
  });
  TensorWriter writer(file, entries);
  for_each_moment([&](const std::string& /*name*/, const Tensor& moment) {
    for_each_row_block(moment.rows, moment.cols, [&](int64_t first, int64_t rows, float* values) {
      model_.backend().download(moment.slice(first, rows), values);
      writer.write(values, rows * moment.row_bytes());
    });
  });
  writer.finish();
}

void Optimizer::load_moments(const Path& file) {
  const TensorFiles stored(file);
  for_each_moment([&](const std::string& name, const Tensor& moment) {
    const StoredTensor& tensor = stored.at(name, {moment.rows, moment.cols});
    for_each_row_block(moment.rows, moment.cols, [&](int64_t first, int64_t rows, float* values) {
      tensor.read(first * moment.cols, rows * moment.cols, values);
      model_.backend().upload_rows(moment, first, rows, values);
    });
  });
}

}  // namespace tonic
