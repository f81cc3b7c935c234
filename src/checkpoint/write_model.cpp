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
  StoredSegment segment;
  int64_t cols;
  bool holds_scales = false;
};

std::vector<Output> plan_outputs(const ModelConfig& config, WeightFormat format) {
  std::vector<Output> outputs;
  const ParameterTable table(config.spec);
  for (int index = 0; index < table.size(); ++index) {
    const Parameter& parameter = table[index];
    const bool quantized = format == WeightFormat::fp8 && parameter.kind == ParameterKind::projection;
    const DType dtype = quantized ? DType::fp8 : format == WeightFormat::f32 ? DType::f32 : DType::bf16;
    for (const StoredSegment& segment : stored_segments(*config.family, parameter)) {
      outputs.push_back(
          {{segment.module + kWeightSuffix, dtype, segment.shape}, index, segment, parameter.cols});
      if (!quantized) continue;
      const TensorEntry scales{segment.module + kScaleSuffix, DType::f32, {segment.rows, 1}};
      outputs.push_back({scales, index, segment, parameter.cols, true});
    }
  }
  // With the widest types first, every tensor is aligned to its own, whatever the shapes.
  std::ranges::stable_sort(outputs, std::greater{},
                           [](const Output& output) { return size_of(output.entry.dtype); });
  return outputs;
}

void encode_row(const Output& output, int64_t row, const float* values, std::byte* stored) {
  float abs_max = 0;
  for (int64_t col = 0; col < output.cols; ++col) {
    if (!std::isfinite(values[col])) {
      fail("tensor {}{} holds {} in row {}, column {}", output.segment.module, kWeightSuffix, values[col],
           row, col);
    }
    abs_max = std::max(abs_max, std::abs(values[col]));
  }
  if (output.holds_scales) {
    *reinterpret_cast<float*>(stored) = fp8_scale(abs_max);
  } else if (output.entry.dtype == DType::fp8) {
    quantize_row(values, reinterpret_cast<Fp8*>(stored), output.cols);
  } else {
    convert(values, DType::f32, stored, output.entry.dtype, output.cols);
  }
}

}  // namespace

void write_model(const Path& folder, const ModelConfig& config, WeightFormat format,
                 const RowReader& read_rows) {
  const std::vector<Output> outputs = plan_outputs(config, format);
  std::vector<TensorEntry> entries(outputs.size());
  std::ranges::transform(outputs, entries.begin(), &Output::entry);

  TensorWriter writer(folder / "model.safetensors", entries);
  ThreadPool threads(usable_cores());
  std::vector<std::byte> stored;
  for (const Output& output : outputs) {
    const int64_t row_bytes = (output.holds_scales ? 1 : output.cols) * size_of(output.entry.dtype);
    for_each_row_block(output.segment.rows, output.cols, [&](int64_t first, int64_t rows, float* values) {
      read_rows(output.parameter, output.segment.first_row + first, rows, values);
      stored.resize(rows * row_bytes);
      threads.for_each(rows, [&](int64_t row, int /*worker*/) {
        encode_row(output, first + row, values + row * output.cols, &stored[row * row_bytes]);
      });
      writer.write(stored.data(), std::ssize(stored));
    });
  }
  writer.finish();
  write_model_config(folder, config, format);
}

}  // namespace tonic
