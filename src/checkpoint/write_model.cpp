#include "checkpoint/write_model.h"

#include <algorithm>
#include <numeric>

#include <nlohmann/json.hpp>

#include "checkpoint/nan_check.h"
#include "core/error.h"
#include "core/host.h"
#include "core/integer_codes.h"
#include "core/thread_pool.h"

namespace tonic {
namespace {

// A tensor of the file, and the rows that it is made from.
struct Output {
  TensorEntry entry;
  int parameter;
  StoredPart part;
  Encoding encoding;
  enum Holds : uint8_t { values, scales, shape } holds = values;

  int64_t bytes() const {
    if (entry.copy_of != nullptr) return std::ssize(entry.copy_of->bytes);
    return std::reduce(entry.shape.begin(), entry.shape.end(), size_of(entry.dtype), std::multiplies{});
  }

  // The three tensors of a matrix in integers are written together, and each is a whole number of words.
  int64_t alignment() const {
    if (entry.copy_of != nullptr) return std::gcd<int64_t>(bytes(), sizeof(double));
    return encoding.is_integer() ? 4 : size_of(entry.dtype);
  }
};

// vLLM fuses the parts of a parameter, so they must all be stored alike.
bool is_quantized(const Parameter& parameter, std::span<const StoredPart> parts, WeightFormat format) {
  const Encoding& encoding = format.projections;
  const auto fits = [&](const StoredPart& part) {
    return !encoding.is_plain() && part.is_plain() && part.matrices == 1 &&
           part.rows % (encoding.is_integer() ? 2 : encoding.group_rows) == 0 &&
           (!encoding.is_grouped() || part.cols % encoding.group_cols == 0);
  };
  return parameter.kind == ParameterKind::projection && std::ranges::all_of(parts, fits);
}

std::vector<Output> plan_outputs(const ModelConfig& config, WeightFormat format) {
  const bool in_blocks = format.projections == kFp8ByBlock;
  std::vector<Output> outputs;
  const ParameterTable table(config.spec);
  for (int index = 0; index < table.size(); ++index) {
    const std::vector<StoredPart> parts = config.family->saved_as().parts(table[index], config.spec);
    const bool quantized = is_quantized(table[index], parts, format);
    require(quantized || !in_blocks || !table[index].routed || table[index].kind != ParameterKind::projection,
            "FP8 blocks of {} x {} cannot hold the experts in {}", kFp8Block, kFp8Block, parts[0].name);
    const Encoding encoding = quantized ? format.projections : Encoding{};
    for (const StoredPart& part : parts) {
      if (encoding.is_integer()) {
        outputs.insert(outputs.end(),
                       {{{part.name + "_packed", DType::i32, {part.rows, encoding.code_cols(part.cols)}},
                         index,
                         part,
                         encoding},
                        {{part.name + "_scale", DType::bf16, {part.rows, part.cols / encoding.group_cols}},
                         index,
                         part,
                         encoding,
                         Output::scales},
                        {{part.name + "_shape", DType::i32, {2}}, index, part, encoding, Output::shape}});
        continue;
      }
      outputs.push_back(
          {{part.name, quantized ? encoding.code_type() : format.dtype, part.shape}, index, part, encoding});
      if (!quantized) continue;
      const TensorEntry scales{part.name + (in_blocks ? "_scale_inv" : "_scale"),
                               encoding.scale_type(),
                               {part.rows / encoding.group_rows, encoding.scale_cols(part.cols)}};
      outputs.push_back({scales, index, part, encoding, Output::scales});
    }
  }
  return outputs;
}

// The linear modules that a quantized folder leaves alone, as its configuration must list them.
std::vector<std::string> unquantized_modules(const ModelConfig& config, std::span<const Output> outputs) {
  const ParameterTable table(config.spec);
  std::vector<std::string> modules = {"lm_head"};
  std::ranges::copy(carried_modules(config), std::back_inserter(modules));
  bool has_wide_experts = false;
  for (const Output& output : outputs) {
    if (!output.encoding.is_plain()) continue;
    const Parameter& parameter = table[output.parameter];
    const bool is_gate = parameter.kind == ParameterKind::table && parameter.layer != kNoLayer;
    const bool is_projection = parameter.kind == ParameterKind::projection;
    if (is_gate || (is_projection && !parameter.routed)) modules.push_back(output.part.module());
    if (is_projection && parameter.routed) has_wide_experts = true;
  }
  // vLLM takes even a stack of experts for linear layers, and asks after each by a name of its own making.
  if (has_wide_experts) modules.emplace_back(R"(re:.*\.experts\..*)");
  return modules;
}

std::vector<std::vector<Output>> plan_shards(std::span<const Output> outputs, int64_t shard_bytes) {
  std::vector<std::vector<Output>> shards(1);
  int64_t filled = 0;
  for (size_t at = 0; at < outputs.size(); ++at) {
    const Output& output = outputs[at];
    if (output.holds == Output::values) {
      int64_t bytes = output.bytes();
      for (size_t next = at + 1; next < outputs.size() && outputs[next].holds != Output::values; ++next)
        bytes += outputs[next].bytes();
      if (filled > 0 && bytes > shard_bytes - filled) {
        shards.emplace_back();
        filled = 0;
      }
      filled += bytes;
    }
    shards.back().push_back(output);
  }
  // With the widest types first, every tensor is aligned to its own, whatever the shapes.
  for (std::vector<Output>& shard : shards)
    std::ranges::stable_sort(shard, std::greater{}, &Output::alignment);
  return shards;
}

// Encodes one group's height of a matrix, whose first element is the tensor's `first`.
void encode_band(const Output& output, int64_t first, const float* values, std::byte* stored) {
  const Encoding& encoding = output.encoding;
  const int64_t cols = output.part.cols;
  require_finite(std::span(values, encoding.group_rows * cols), output.part.name, first);
  if (encoding.is_plain()) return convert(values, DType::f32, stored, output.entry.dtype, cols);
  const bool holds_scales = output.holds == Output::scales;
  std::vector<std::byte> codes(holds_scales ? encoding.group_rows * encoding.code_cols(cols) : 0);
  std::vector<std::byte> scales(encoding.group_rows * encoding.scale_bytes(cols));
  encoding.encode(values, cols, holds_scales ? codes.data() : stored, scales.data());
  if (holds_scales) std::copy_n(scales.data(), encoding.scale_bytes(cols), stored);
}

class WeightWriter {
 public:
  WeightWriter(const Path& file, std::span<const TensorEntry> entries, const RowReader& read_rows,
               const Rounder& round)
      : file_(file, entries), read_rows_(read_rows), round_(round) {}

  void write(const Output& output) {
    const StoredPart& part = output.part;
    if (output.entry.copy_of != nullptr)
      return file_.write(output.entry.copy_of->bytes.data(), output.bytes());
    if (output.encoding.is_integer()) {
      if (output.holds == Output::values) write_integers(output);
      return;
    }
    if (!part.is_plain()) {
      for (int64_t matrix = 0; matrix < part.matrices; ++matrix) write_rearranged(output, matrix);
      return;
    }
    const int64_t height = output.encoding.group_rows;
    for_each_row_block(
        part.rows / height, height * part.cols, [&](int64_t first, int64_t bands, float* values) {
          read_rows_(output.parameter, part.first_row + first * height, bands * height, values);
          write_bands(output, first, bands, values);
        });
  }

  void finish() { file_.finish(); }

 private:
  // All three tensors. Codes fill each word from its low bits up.
  void write_integers(const Output& output) {
    const Grid grid{.bits = format_of(output.encoding).bits(),
                    .group_cols = output.encoding.group_cols,
                    .factor_type = DType::bf16};
    GridMatrix matrix = round_(output.parameter, output.part, grid);
    std::vector<uint8_t>& codes = matrix.codes;
    for (size_t i = 0; grid.bits == 4 && i < codes.size() / 2; ++i)
      codes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    file_.write(codes.data(), output.bytes());

    std::vector<Bf16> scales(matrix.blocks.size());
    std::ranges::transform(matrix.blocks, scales.begin(),
                           [](const GridMatrix::Factors& block) { return Bf16(block.scale); });
    file_.write(scales.data(), std::ssize(scales) * size_of(DType::bf16));
    const int32_t shape[] = {static_cast<int32_t>(output.part.rows), static_cast<int32_t>(output.part.cols)};
    file_.write(shape, sizeof shape);
  }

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
    write_bands(output, top, height, arranged.data());
  }

  // Encodes and appends floats that are in the file's order.
  void write_bands(const Output& output, int64_t first_band, int64_t bands, const float* values) {
    const int64_t elements = output.encoding.group_rows * output.part.cols;
    const int64_t band_bytes = output.bytes() / (output.part.rows / output.encoding.group_rows);
    stored_.resize(bands * band_bytes);
    threads_.for_each(bands, [&](int64_t band, int /*worker*/) {
      encode_band(output, (first_band + band) * elements, values + band * elements,
                  &stored_[band * band_bytes]);
    });
    file_.write(stored_.data(), std::ssize(stored_));
  }

  TensorWriter file_;
  const RowReader& read_rows_;
  const Rounder& round_;
  ThreadPool threads_{usable_cores()};
  std::vector<std::byte> stored_;
};

void write_shard(const Path& file, std::span<const Output> outputs, const RowReader& read_rows,
                 const Rounder& round) {
  std::vector<TensorEntry> entries(outputs.size());
  std::ranges::transform(outputs, entries.begin(), &Output::entry);
  WeightWriter writer(file, entries, read_rows, round);
  for (const Output& output : outputs) writer.write(output);
  writer.finish();
}

void write_shards(const Path& folder, std::span<const std::vector<Output>> shards, const RowReader& read_rows,
                  const Rounder& round) {
  Json::object_t files;
  int64_t bytes = 0;
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, shards.size());
    write_shard(folder / name, shards[index], read_rows, round);
    for (const Output& output : shards[index]) {
      files.emplace_back(output.entry.name, name);
      bytes += output.bytes();
    }
  }
  write_json(folder / "model.safetensors.index.json",
             {{"metadata", {{"total_size", bytes}}}, {"weight_map", files}});
}

}  // namespace

void write_model(const Path& folder, const ModelConfig& config, WeightFormat format,
                 const RowReader& read_rows, int64_t shard_bytes, const Rounder& round) {
  std::vector<Output> outputs = plan_outputs(config, format);
  const std::vector<std::string> unquantized = unquantized_modules(config, outputs);
  for (const auto& [name, tensor] : config.carried.tensors())
    outputs.push_back({{name, DType::u8, tensor.shape, &tensor}});
  const std::vector<std::vector<Output>> shards = plan_shards(outputs, shard_bytes);
  if (shards.size() == 1) {
    write_shard(folder / "model.safetensors", shards.front(), read_rows, round);
  } else {
    write_shards(folder, shards, read_rows, round);
  }
  config.carried.require_unchanged();
  write_model_config(folder, config, format, unquantized);
}

double quantized_share(const ModelConfig& config, WeightFormat format) {
  const ParameterTable table(config.spec);
  int64_t quantized = 0;
  int64_t all = 0;
  for (const Output& output : plan_outputs(config, format)) {
    if (output.holds != Output::values || table[output.parameter].kind != ParameterKind::projection) continue;
    all += output.part.rows * output.part.cols;
    if (!output.encoding.is_plain()) quantized += output.part.rows * output.part.cols;
  }
  return static_cast<double>(quantized) / static_cast<double>(all);
}

}  // namespace tonic
