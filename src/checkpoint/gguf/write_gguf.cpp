#include "checkpoint/gguf/write_gguf.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/gguf/vocabulary.h"
#include "checkpoint/nan_check.h"
#include "core/error.h"

namespace tonic {
namespace {

class HeaderBytes {
 public:
  template <class T>
  void number(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void text(std::string_view value) {
    number<uint64_t>(value.size());
    bytes_ += value;
  }

  // llama.cpp insists on each key's type. Its integers are unsigned alone, and signed in a list.
  void typed_value(const Json& value) {
    if (!value.is_array()) {
      number(type_of(value, GgufValue::u32));
      return scalar(value);
    }
    number(GgufValue::array);
    number(value.empty() ? GgufValue::string : type_of(value.front(), GgufValue::i32));
    number<uint64_t>(value.size());
    for (const Json& item : value) scalar(item);
  }

  void tensor(std::string_view name, const Shape& shape, uint32_t type, int64_t bytes) {
    text(name);
    number<uint32_t>(shape.size());
    std::for_each(shape.rbegin(), shape.rend(), [&](int64_t extent) { number(extent); });
    number(type);
    number(std::exchange(offset_, offset_ + round_up(bytes, kGgufAlignment)));
  }

  std::string finish() && {
    bytes_.resize(round_up(std::ssize(bytes_), kGgufAlignment));
    return std::move(bytes_);
  }

 private:
  static GgufValue type_of(const Json& value, GgufValue integers) {
    using enum GgufValue;
    return value.is_string()         ? string
           : value.is_boolean()      ? boolean
           : value.is_number_float() ? f32
                                     : integers;
  }

  void scalar(const Json& value) {
    if (value.is_string()) return text(value.get_ref<const std::string&>());
    if (value.is_boolean()) return number<uint8_t>(value.get<bool>());
    value.is_number_float() ? number(value.get<float>()) : number(value.get<int32_t>());
  }

  std::string bytes_{kGgufMagic};
  int64_t offset_ = 0;
};

uint32_t id_of(StoredType floats) {
  return std::ranges::find(kGgufFloats, floats, [](const auto& one) { return one.second; })->first;
}

void write_padding(OutputFile& file, int64_t bytes) {
  constexpr char kZeros[kGgufAlignment] = {};
  file.write(kZeros, round_up(bytes, kGgufAlignment) - bytes);
}

// Less what only training uses, and with the precision of a file's keys.
ModelSpec as_in_gguf(ModelSpec spec) {
  spec.padding_token.reset();
  spec.balancing_weight = 0;
  spec.norm_eps = static_cast<float>(spec.norm_eps);
  for (AttentionSpec& attention : attentions_of(spec)) {
    attention.rotary.theta = static_cast<float>(attention.rotary.theta);
    if (attention.window >= spec.context) attention.window = 0;
    if (auto* by_pair = std::get_if<LongScaling>(&attention.rotary.scaling)) {
      for (double& factor : by_pair->short_factors) factor = static_cast<float>(factor);
      for (double& factor : by_pair->long_factors) factor = static_cast<float>(factor);
    }
  }
  return spec;
}

std::string_view bytes_of(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

}  // namespace

int64_t GgufWriter::Planned::row_bytes() const {
  const int64_t cols = tensor.parts.front().cols;
  return type != nullptr ? type->blocks().row_bytes(cols) : cols * size_of(memory_type(floats));
}

int64_t GgufWriter::Planned::bytes() const { return tensor.rows() * row_bytes(); }

GgufWriter::GgufWriter(const ModelConfig& config, const GgufRecipe* recipe,
                       const std::optional<Tokenizer>& tokenizer,
                       const std::map<std::string, std::string>& templates)
    : spec_(config.spec), table_(spec_), rotary_tensors_(gguf_rotary_tensors(spec_)) {
  constexpr uint32_t kMostlyBf16 = 32;
  const GgufArchitecture architecture = GgufArchitecture::of(config);
  for (const GgufTensor& tensor : architecture.tensors(config)) {
    const Parameter& parameter = table_[tensor.parameter];
    const bool is_large = parameter.kind == ParameterKind::projection || parameter.role == Role::embedding ||
                          parameter.role == Role::head || parameter.role == Role::layer_embeddings;
    tensors_.push_back({tensor, recipe != nullptr ? recipe->type_of(tensor, parameter, spec_) : nullptr,
                        is_large ? StoredType::bf16 : StoredType::f32});
  }

  Json metadata = architecture.metadata_of(config);
  require_same_model(metadata, architecture);
  metadata["general.file_type"] = recipe != nullptr ? recipe->file_type : kMostlyBf16;
  metadata["general.quantization_version"] = 2;
  metadata.update(gguf_sampling_keys(config));
  for (const auto& [name, text] : templates)
    metadata["tokenizer.chat_template" + (name == "default" ? "" : "." + name)] = text;
  metadata.update(tokenizer ? gguf_tokenizer_keys(*tokenizer, config)
                            : Json{{"tokenizer.ggml.model", "none"}});
  header_ = header_with(metadata);
}

// Whatever has no key is lost, so this reads the keys back.
void GgufWriter::require_same_model(const Json& metadata, const GgufArchitecture& architecture) const {
  TensorFiles::Tensors listed;
  for (const Planned& planned : tensors_) listed[planned.tensor.name].shape = planned.tensor.shape;
  for (const auto& [name, values] : rotary_tensors_)
    listed[name] = {"", StoredType::f32, {std::ssize(values)}, bytes_of(values)};
  const ModelSpec own = as_in_gguf(spec_);
  const ModelSpec read =
      as_in_gguf(architecture.read_config(metadata, listed, "GGUF cannot hold this model").spec);
  const auto require_same = [&](std::string_view what, const auto& part_of) {
    require(std::ranges::equal(own.layers, read.layers, {}, part_of, part_of),
            "GGUF cannot hold this model's {}", what);
  };
  const auto in_attention = [](auto member) {
    return [member](const LayerSpec& layer) {
      return layer.attends() ? std::optional(layer.attention().*member) : std::nullopt;
    };
  };
  require_same("layer_types", &LayerSpec::attends);
  require_same("sliding_window", in_attention(&AttentionSpec::window));
  require_same("rope_scaling, or its choice of layers that rotate", in_attention(&AttentionSpec::rotary));
  require_same("scale of attention's scores", in_attention(&AttentionSpec::scale));
  require_same("attention", &LayerSpec::mixer);
  require_same("feed-forward layers", &LayerSpec::feed_forward);
  require(own == read, "GGUF cannot hold this model's norms");
}

std::string GgufWriter::header_with(const Json& metadata) const {
  constexpr uint32_t kVersion = 3;
  HeaderBytes header;
  header.number(kVersion);
  header.number<uint64_t>(tensors_.size() + rotary_tensors_.size());
  header.number<uint64_t>(metadata.size());
  for (const auto& [key, value] : metadata.items()) {
    header.text(key);
    header.typed_value(value);
  }
  for (const auto& [name, values] : rotary_tensors_)
    header.tensor(name, {std::ssize(values)}, id_of(StoredType::f32), std::ssize(bytes_of(values)));
  for (const Planned& planned : tensors_)
    header.tensor(planned.tensor.name, planned.tensor.shape,
                  planned.type != nullptr ? planned.type->id : id_of(planned.floats), planned.bytes());
  return std::move(header).finish();
}

double GgufWriter::quantized_share() const {
  double quantized = 0;
  double all = 0;
  for (const auto& [tensor, type, _] : tensors_) {
    if (table_[tensor.parameter].kind != ParameterKind::projection) continue;
    for (const StoredPart& part : tensor.parts) {
      all += static_cast<double>(part.rows * part.cols);
      if (type != nullptr) quantized += static_cast<double>(part.rows * part.cols);
    }
  }
  return quantized / all;
}

void GgufWriter::write(const Path& path, const RowReader& read_rows, const Rounder& round) const {
  OutputFile file(path);
  file.write(header_.data(), std::ssize(header_));
  for (const auto& [name, values] : rotary_tensors_) {
    const int64_t bytes = std::ssize(bytes_of(values));
    file.write(values.data(), bytes);
    write_padding(file, bytes);
  }

  for (const Planned& planned : tensors_) {
    const int parameter = planned.tensor.parameter;
    for (const StoredPart& part : planned.tensor.parts) {
      std::vector<uint8_t> bytes(part.rows * planned.row_bytes());
      const auto place_of = [&](int64_t row) { return &bytes[part.stored_row(row) * planned.row_bytes()]; };
      if (planned.type != nullptr) {
        const GridMatrix matrix = round(parameter, part, planned.type->grid);
        for (int64_t row = 0; row < part.rows; ++row)
          planned.type->write_row(matrix, row, part.cols, place_of(row));
      } else {
        for_each_row_block(part.rows, part.cols, [&](int64_t first, int64_t rows, float* values) {
          read_rows(parameter, part.first_row + first, rows, values);
          part.alter_rows(std::span(values, rows * part.cols));
          require_finite(std::span(values, rows * part.cols), part.name, first * part.cols);
          for (int64_t row = 0; row < rows; ++row)
            convert(values + row * part.cols, DType::f32, place_of(first + row), memory_type(planned.floats),
                    part.cols);
        });
      }
      file.write(bytes.data(), std::ssize(bytes));
    }
    write_padding(file, planned.bytes());
  }
  file.finish();
}

}  // namespace tonic
