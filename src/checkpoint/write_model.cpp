#include "checkpoint/write_model.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "core/host.h"
#include "core/thread_pool.h"

namespace tonic {
namespace {

// A tensor of the file, and the rows that it is made from.
struct Output {
  TensorEntry entry;
  int parameter;
  StoredPart part;
  bool holds_scales = false;
};

std::vector<Output> plan_outputs(const ModelConfig& config, WeightFormat format) {
  std::vector<Output> outputs;
  const ParameterTable table(config.spec);
  for (int index = 0; index < table.size(); ++index) {
    for (const StoredPart& part : config.family->saved_as().parts(table[index], config.spec)) {
      if (format == WeightFormat::fp8 && table[index].kind == ParameterKind::projection && part.is_plain()) {
        outputs.push_back({{part.name, DType::fp8, part.shape}, index, part});
        outputs.push_back({{part.name + "_scale", DType::f32, {part.rows, 1}}, index, part, true});
      } else {
        outputs.push_back(
            {{part.name, format == WeightFormat::f32 ? DType::f32 : DType::bf16, part.shape}, index, part});
      }
    }
  }
  // With the widest types first, every tensor is aligned to its own, whatever the shapes.
  std::ranges::stable_sort(outputs, std::greater{},
                           [](const Output& output) { return size_of(output.entry.dtype); });
  return outputs;
}

void encode_line(const Output& output, int64_t line, const float* values, int64_t width, std::byte* stored) {
  float abs_max = 0;
  for (int64_t i = 0; i < width; ++i) {
    if (!std::isfinite(values[i]))
      fail("tensor {} holds {} at element {}", output.part.name, values[i], line * width + i);
    abs_max = std::max(abs_max, std::abs(values[i]));
  }
  if (output.holds_scales) {
    *reinterpret_cast<float*>(stored) = fp8_scale(abs_max);
  } else if (output.entry.dtype == DType::fp8) {
    quantize_row(values, reinterpret_cast<Fp8*>(stored), width);
  } else {
    convert(values, DType::f32, stored, output.entry.dtype, width);
  }
}

class WeightWriter {
 public:
  WeightWriter(const Path& file, std::span<const TensorEntry> entries, const RowReader& read_rows)
      : file_(file, entries), read_rows_(read_rows) {}

  void write(const Output& output) {
    const StoredPart& part = output.part;
    if (!part.is_plain()) {
      for (int64_t matrix = 0; matrix < part.matrices; ++matrix) write_rearranged(output, matrix);
      return;
    }
    for_each_row_block(part.rows, part.cols, [&](int64_t first, int64_t rows, float* values) {
      read_rows_(output.parameter, part.first_row + first, rows, values);
      write_lines(output, first, rows, part.cols, values);
    });
  }

  void finish() { file_.finish(); }

 private:
  void write_rearranged(const Output& output, int64_t matrix) {
    const StoredPart& part = output.part;
    const int64_t height = part.matrix_rows();
    const int64_t top = matrix * height;
    const int64_t down = part.transposed ? 1 : part.cols;
    const int64_t across = part.transposed ? height : 1;
    std::vector<float> arranged(height * part.cols);
    for_each_row_block(height, part.cols, [&](int64_t first, int64_t rows, float* values) {
      read_rows_(output.parameter, part.first_row + top + first, rows, values);
      for (int64_t row = 0; row < rows; ++row) {
        float* target = &arranged[(part.stored_row(top + first + row) - top) * down];
        for (int64_t col = 0; col < part.cols; ++col) target[col * across] = values[row * part.cols + col];
      }
    });
    write_lines(output, top, height, part.cols, arranged.data());
  }

  // Encodes and appends floats that are in the file's order.
  void write_lines(const Output& output, int64_t first_line, int64_t lines, int64_t width,
                   const float* values) {
    const int64_t line_bytes = (output.holds_scales ? 1 : width) * size_of(output.entry.dtype);
    stored_.resize(lines * line_bytes);
    threads_.for_each(lines, [&](int64_t line, int /*worker*/) {
      encode_line(output, first_line + line, values + line * width, width, &stored_[line * line_bytes]);
    });
    file_.write(stored_.data(), std::ssize(stored_));
  }

  TensorWriter file_;
  const RowReader& read_rows_;
  ThreadPool threads_{usable_cores()};
  std::vector<std::byte> stored_;
};

}  // namespace

void write_model(const Path& folder, const ModelConfig& config, WeightFormat format,
                 const RowReader& read_rows) {
  const std::vector<Output> outputs = plan_outputs(config, format);
  std::vector<TensorEntry> entries(outputs.size());
  std::ranges::transform(outputs, entries.begin(), &Output::entry);

  WeightWriter writer(folder / "model.safetensors", entries, read_rows);
  for (const Output& output : outputs) writer.write(output);
  writer.finish();
  write_model_config(folder, config, format);
}

double fp8_share(const ModelConfig& config) {
  const ParameterTable table(config.spec);
  int64_t quantized = 0;
  int64_t all = 0;
  for (const Output& output : plan_outputs(config, WeightFormat::fp8)) {
    if (output.holds_scales || table[output.parameter].kind != ParameterKind::projection) continue;
    all += output.part.rows * output.part.cols;
    if (output.entry.dtype == DType::fp8) quantized += output.part.rows * output.part.cols;
  }
  return static_cast<double>(quantized) / static_cast<double>(all);
}

}  // namespace tonic
