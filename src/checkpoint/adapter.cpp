#include "checkpoint/adapter.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightsFile = "adapter_model.safetensors";

// Tonic's own addition. It is a file apart, because peft warns of fields that it does not know.
constexpr const char* kBaseFile = "adapter_base.json";
constexpr int kBaseVersion = 1;

// Options that only say how the adapter was made, or which tensors its file holds.
constexpr std::string_view kHarmlessOptions[] = {
    "auto_mapping",        "eva_config",   "exclude_modules", "fan_in_fan_out", "inference_mode",
    "layers_pattern",      "lora_dropout", "megatron_core",   "peft_version",   "qalora_group_size",
    "layers_to_transform", "task_type",    "target_modules"};

// peft gains options with each release, and writes them all. One that is switched off changes nothing.
void refuse_other_options(const Json& options, const ConfigReader& fields) {
  for (const auto& [key, value] : options.items()) {
    if (fields.was_read(key) || std::ranges::count(kHarmlessOptions, key) > 0) continue;
    require(value.empty() || value == false, "{}: Tonic does not support the option {}", fields.origin(),
            key);
  }
}

std::string module_of(const StoredPart& part) { return part.name.substr(0, part.name.rfind('.')); }

std::string factor_name(const StoredPart& part, TrainedTensor::Kind kind) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module_of(part),
                     kind == TrainedTensor::lora_a ? 'A' : 'B');
}

// One of the file's tensors, and where it lies in a TrainedTensor.
struct Factor {
  TensorEntry entry;
  StoredPart place;  // Its rows, which in a B are ordered as the base's are.
  int64_t first_col;
};

std::vector<Factor> factors_of(const TrainedTensor& tensor, const std::vector<StoredPart>& parts,
                               int64_t rank) {
  std::vector<Factor> factors;
  for (int64_t first = 0; const StoredPart& part : parts) {
    const std::string name = factor_name(part, tensor.kind);
    if (tensor.kind == TrainedTensor::lora_a) {
      factors.push_back({{name, DType::f32, {rank, part.cols}}, {.first_row = first, .rows = rank}, 0});
    } else {
      factors.push_back({{name, DType::f32, {part.rows, rank}}, part, first});
    }
    first += rank;
  }
  return factors;
}

void write_options(const Path& folder, const ModelConfig& config, const LoraSpec& lora,
                   const std::string& base) {
  std::set<std::string> targets;
  bool transposed = false;
  for (const Parameter& parameter : ParameterTable(config.spec)) {
    if (lora.blocks(parameter).empty()) continue;
    for (const StoredPart& part : config.family->parts(parameter, config.spec)) {
      const std::string module = module_of(part);
      targets.insert(module.substr(module.rfind('.') + 1));
      transposed = part.transposed;
    }
  }
  const size_t at = base.starts_with('/') ? std::string::npos : base.find('@');
  write_json(folder / kConfigFile,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base.substr(0, at)},
              {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
              {"r", lora.rank},
              {"lora_alpha", lora.alpha},
              {"lora_dropout", 0.0},
              {"bias", "none"},
              {"fan_in_fan_out", transposed},
              {"target_modules", targets}});
}

}  // namespace

// A folder with a model of its own is that model, whatever else it holds.
bool Adapter::is_in(const Path& folder) {
  return exists(folder / kConfigFile) && !exists(folder / "config.json");
}

Adapter::Adapter(Path folder) : folder_(std::move(folder)), files_(folder_ / kWeightsFile) {
  const Json options = read_json(folder_ / kConfigFile);
  ConfigReader fields(options, (folder_ / kConfigFile).string());
  fields.support_only("peft_type", R"("LORA")");
  fields.support_only("bias", R"("none")");
  fields.support_only("init_lora_weights",
                      R"(true, false, "gaussian", "eva", "orthogonal")");  // Others alter W.
  base_.name = fields.text("base_model_name_or_path");
  if (const std::string revision = fields.text("revision", ""); !revision.empty())
    base_.name += "@" + revision;
  rank_ = fields.size("r", ModelSpec::kMaxExtent, 8);
  const auto rank = static_cast<double>(rank_);
  scale_ = fields.number("lora_alpha", 8) / (fields.flag("use_rslora", false) ? std::sqrt(rank) : rank);
  refuse_other_options(options, fields);

  if (!exists(folder_ / kBaseFile)) return;
  const Json base = read_json(folder_ / kBaseFile);
  ConfigReader base_fields(base, (folder_ / kBaseFile).string());
  base_fields.support_only("version", std::to_string(kBaseVersion));
  base_.fingerprint = base_fields.text("fingerprint");
}

std::optional<Adapter::Update> Adapter::update_of(const StoredPart& part) const {
  const std::string a = factor_name(part, TrainedTensor::lora_a);
  if (part.shape.size() != 2 || !files_.tensors().contains(a)) return std::nullopt;
  return Update{&files_.at(a, {rank_, part.cols}),
                &files_.at(factor_name(part, TrainedTensor::lora_b), {part.rows, rank_}),
                static_cast<float>(scale_)};
}

void Adapter::Update::add_to(const StoredPart& part, int64_t first_row, int64_t rows, float* values,
                             ThreadPool& threads) const {
  const int64_t rank = a->shape.front();
  const int64_t cols = part.cols;
  std::vector<float> a_values(rank * cols);
  a->read(0, rank * cols, a_values.data());
  threads.for_each(rows, [&](int64_t row, int /*worker*/) {
    std::vector<float> b_row(rank);
    b->read(part.stored_row(first_row + row) * rank, rank, b_row.data());
    std::vector<float> product(cols);
    for (int64_t k = 0; k < rank; ++k) {
      for (int64_t col = 0; col < cols; ++col) product[col] += b_row[k] * a_values[k * cols + col];
    }
    for (int64_t col = 0; col < cols; ++col) values[row * cols + col] += scale * product[col];
  });
}

RowReader Adapter::rows(const ModelConfig& config, const LoraSpec& lora) const {
  const ParameterTable table(config.spec);
  return [this, config, table, tensors = trained_tensors(table, lora)](int index, int64_t first_row,
                                                                       int64_t rows, float* values) {
    const TrainedTensor& tensor = tensors[index];
    std::fill_n(values, rows * tensor.cols, 0.0F);
    for (const auto& [entry, place, first_col] :
         factors_of(tensor, config.family->parts(table[tensor.parameter], config.spec), rank_)) {
      const StoredTensor& stored = files_.at(entry.name, entry.shape);
      const int64_t width = entry.shape.back();
      const int64_t end = std::min(first_row + rows, place.first_row + place.rows);
      for (int64_t row = std::max(first_row, place.first_row); row < end; ++row) {
        stored.read(place.stored_row(row - place.first_row) * width, width,
                    values + (row - first_row) * tensor.cols + first_col);
      }
    }
  };
}

LoraSpec lora_for(const ModelConfig& config, int64_t rank, double alpha) {
  const ModelSpec& spec = config.spec;
  const ParameterTable table(spec);
  require(rank <= spec.hidden, "a LoRA rank of {} is past the model's width of {}", rank, spec.hidden);
  return {.rank = rank,
          .alpha = alpha,
          .by_segment = config.family->parts(table[table.index_of(Role::qkv, 0)], spec).size() > 1,
          .feed_forward = std::ranges::none_of(table, &Parameter::routed)};
}

void write_adapter(const Path& folder, const ModelConfig& config, const LoraSpec& lora,
                   const AdapterBase& base, const RowReader& read_rows) {
  const ParameterTable table(config.spec);
  const std::vector<TrainedTensor> tensors = trained_tensors(table, lora);
  std::vector<std::vector<Factor>> factors;
  std::vector<TensorEntry> entries;
  for (const TrainedTensor& tensor : tensors) {
    factors.push_back(
        factors_of(tensor, config.family->parts(table[tensor.parameter], config.spec), lora.rank));
    for (const Factor& factor : factors.back()) entries.push_back(factor.entry);
  }

  TensorWriter writer(folder / kWeightsFile, entries);
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const int64_t cols = tensors[index].cols;
    std::vector<float> values(tensors[index].rows * cols);
    read_rows(index, 0, tensors[index].rows, values.data());
    require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
            "{} holds a value that is not finite", tensors[index].name);
    for (const auto& [entry, place, first_col] : factors[index]) {
      const int64_t width = entry.shape.back();
      std::vector<float> stored(place.rows * width);
      for (int64_t row = 0; row < place.rows; ++row) {
        std::copy_n(&values[(place.first_row + row) * cols + first_col], width,
                    &stored[place.stored_row(row) * width]);
      }
      writer.write(stored.data(), std::ssize(stored) * size_of(DType::f32));
    }
  }
  writer.finish();
  write_options(folder, config, lora, base.name);
  write_generation_config(folder, config);
  write_json(folder / kBaseFile, {{"version", kBaseVersion}, {"fingerprint", base.fingerprint}});
}

}  // namespace tonic
