#include "model/model.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/host.h"
#include "core/mxfp4.h"
#include "core/sizes.h"
#include "core/thread_pool.h"

namespace tonic {
namespace {

// The first layer whose rotary table is the same as this one's.
int first_rotating_like(const ModelSpec& spec, int layer) {
  const AttentionSpec& attention = spec.layers[layer].attention;
  const auto first = std::ranges::find_if(spec.layers, [&](const LayerSpec& other) {
    return other.attention.rotary == attention.rotary && other.attention.head_dim == attention.head_dim;
  });
  return static_cast<int>(first - spec.layers.begin());
}

// Angles are taken in double: in float they are off by a thousandth of a radian from position 16,384 on.
// With learned positions every angle is zero, so that attention needs no second form.
void upload_rotary_table(Backend& backend, const Tensor& table, const RotarySpec& rotary, bool rotates) {
  const int64_t half = table.cols / 2;
  const std::vector<double> frequencies =
      rotates ? rotary_frequencies(rotary, table.cols) : std::vector(half, 0.0);
  const double amplitude = rotary_amplitude(rotary);

  std::vector<double> row(table.cols);
  std::vector<std::byte> stored(table.bytes());
  for (int64_t position = 0; position < table.rows; ++position) {
    for (int64_t i = 0; i < half; ++i) {
      row[i] = amplitude * std::cos(position * frequencies[i]);
      row[half + i] = amplitude * std::sin(position * frequencies[i]);
    }
    convert(row.data(), DType::f64, &stored[position * table.row_bytes()], table.dtype, table.cols);
  }
  backend.upload(table, stored.data());
}

// Uploads rows that produce(row, values) gives in float, in the weight's dtype, a bounded block at a time.
template <class Produce>
void upload_produced_rows(Backend& backend, const Weight& weight, int64_t first_row, int64_t rows,
                          const Produce& produce) {
  constexpr int64_t kBlockBytes = 16 << 20;
  const Tensor& target = weight.values;
  const int64_t block_rows = std::min(rows, ceil_div(kBlockBytes, target.row_bytes()));
  ThreadPool threads(target.row_bytes() * rows > kBlockBytes / 16 ? usable_cores() : 1);
  const int64_t cols = weight.exponents ? 2 * target.cols : target.cols;
  std::vector<float> scratch(threads.size() * cols);
  std::vector<std::byte> block(block_rows * target.row_bytes());
  std::vector<float> scales(block_rows);
  std::vector<uint8_t> exponents(block_rows * weight.exponents.cols);

  for (int64_t done = 0; done < rows; done += block_rows) {
    const int64_t count = std::min(block_rows, rows - done);
    threads.for_each(count, [&](int64_t row, int worker) {
      float* values = &scratch[worker * cols];
      std::byte* stored = &block[row * target.row_bytes()];
      produce(done + row, values);
      if (weight.scales) {
        scales[row] = quantize_row(values, reinterpret_cast<Fp8*>(stored), cols);
      } else if (weight.exponents) {
        quantize_mxfp4(values, reinterpret_cast<uint8_t*>(stored), &exponents[row * weight.exponents.cols],
                       cols);
      } else {
        convert(values, DType::f32, stored, target.dtype, cols);
      }
    });
    backend.upload_rows(target, first_row + done, count, block.data());
    if (weight.scales) backend.upload_rows(weight.scales, first_row + done, count, scales.data());
    if (weight.exponents) backend.upload_rows(weight.exponents, first_row + done, count, exponents.data());
  }
}

}  // namespace

Model::Model(Backend& backend, ModelSpec spec, ModelFormat format)
    : backend_(backend),
      spec_(std::move(spec)),
      format_(format),
      parameters_(spec_),
      trained_(trained_tensors(parameters_, format_.lora)),
      pool_(backend) {
  require(!(format_.trainable && (format_.fp8_projections || format_.mxfp4_experts)),
          "quantized weights cannot be trained");
  if (format_.context == 0) format_.context = spec_.context;

  for (const Parameter& parameter : parameters_) weights_.push_back(declare(parameter));
  for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    const int first = first_rotating_like(spec_, layer);
    const int64_t head_dim = spec_.layers[layer].attention.head_dim;
    rotary_tables_.push_back(first < layer
                                 ? rotary_tables_[first]
                                 : pool_.add(wide_type(format_.activations), format_.context, head_dim));
  }
}

Weight Model::declare(const Parameter& parameter) {
  const bool is_projection = parameter.kind == ParameterKind::projection;
  const bool packed = !format_.trainable && (is_projection || parameter.kind == ParameterKind::table);
  const auto matrix = [&](DType dtype, int64_t cols) {
    return packed ? pool_.add_packed(dtype, parameter.rows, cols, parameter.experts)
                  : pool_.add(dtype, parameter.rows, cols);
  };
  if (is_projection && parameter.routed && format_.mxfp4_experts) {
    require(parameter.cols % kMxBlock == 0, "{} has {} columns, which do not fill MXFP4's blocks of {}",
            parameter.name(), parameter.cols, kMxBlock);
    return {.values = matrix(DType::u8, parameter.cols / 2),
            .exponents = matrix(DType::u8, parameter.cols / kMxBlock)};
  }
  if (is_projection && format_.fp8_projections) {
    return {.values = matrix(DType::fp8, parameter.cols), .scales = pool_.add(DType::f32, parameter.rows, 1)};
  }
  return {.values = matrix(format_.activations, parameter.cols), .lora = declare_lora(parameter)};
}

std::optional<LoraWeights> Model::declare_lora(const Parameter& parameter) {
  const int64_t width = format_.lora ? format_.lora->rank * std::ssize(format_.lora->blocks(parameter)) : 0;
  if (width == 0) return std::nullopt;
  return LoraWeights{.a = pool_.add(format_.activations, width, parameter.cols),
                     .scale = pool_.add(format_.activations, width, width),
                     .b = pool_.add(format_.activations, parameter.rows, width)};
}

const Tensor& Model::values(const TrainedTensor& tensor) const {
  const Weight& weight = weights_[tensor.parameter];
  if (tensor.kind == TrainedTensor::whole) return weight.values;
  return tensor.kind == TrainedTensor::lora_a ? weight.lora->a : weight.lora->b;
}

void Model::allocate() {
  pool_.allocate();
  for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    if (first_rotating_like(spec_, layer) < layer) continue;
    upload_rotary_table(backend_, rotary_tables_[layer], spec_.layers[layer].attention.rotary,
                        !spec_.learned_positions);
  }
  for (const Weight& weight : weights_) {
    if (!weight.lora) continue;
    const Tensor& scale = weight.lora->scale;
    upload_produced_rows(backend_, {scale}, 0, scale.rows, [&](int64_t row, float* values) {
      std::fill_n(values, scale.cols, 0.0F);
      values[row] = static_cast<float>(format_.lora->scale());
    });
  }
}

void Model::load_rows(int parameter, int64_t first_row, int64_t rows, const void* values, DType dtype,
                      const float* scales) {
  const Weight& target = weights_[parameter];
  if (dtype == target.values.dtype) {
    backend_.upload_rows(target.values, first_row, rows, values);
    if (target.scales) backend_.upload_rows(target.scales, first_row, rows, scales);
    return;
  }
  const int64_t cols = parameters_[parameter].cols;
  upload_produced_rows(backend_, target, first_row, rows, [&](int64_t row, float* widened) {
    convert(static_cast<const std::byte*>(values) + row * cols * size_of(dtype), dtype, widened, DType::f32,
            cols);
    if (scales == nullptr) return;
    for (int64_t col = 0; col < cols; ++col) widened[col] *= scales[row];
  });
}

void Model::load_mxfp4_rows(int parameter, int64_t first_row, int64_t rows, const uint8_t* codes,
                            const uint8_t* exponents) {
  const Weight& target = weights_[parameter];
  if (target.exponents) {
    backend_.upload_rows(target.values, first_row, rows, codes);
    backend_.upload_rows(target.exponents, first_row, rows, exponents);
    return;
  }
  const int64_t cols = parameters_[parameter].cols;
  upload_produced_rows(backend_, target, first_row, rows, [&](int64_t row, float* widened) {
    widen_mxfp4(codes + row * cols / 2, exponents + row * cols / kMxBlock, widened, cols);
  });
}

void Model::randomize(uint64_t seed) {
  for (int index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    upload_produced_rows(backend_, weights_[index], 0, parameter.rows,
                         [&](int64_t row, float* values) { initial_row(parameter, seed, row, values); });
  }
}

}  // namespace tonic
