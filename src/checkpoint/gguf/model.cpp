#include "checkpoint/gguf/model.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <strings.h>

#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/vocabulary.h"
#include "core/error.h"

namespace tonic {
namespace {

// Keys under "general.sampling.", and the same in generation_config.json.
constexpr std::pair<const char*, const char*> kSamplingFields[] = {
    {"temp", "temperature"}, {"top_k", "top_k"}, {"top_p", "top_p"}};

// As generation_config.json would have it.
std::string sampling_in(const Json& metadata) {
  Json settings = Json::object();
  for (const auto& [key, field] : kSamplingFields) {
    if (const auto found = metadata.find(fmt::format("general.sampling.{}", key)); found != metadata.end())
      settings[field] = *found;
  }
  if (settings.empty()) return {};
  return settings.dump(2);
}

// llama.cpp keeps or drops an extent of one as it pleases.
Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

std::shared_ptr<const Json> open_metadata(const Path& path, TensorFiles& files) {
  const auto metadata = std::make_shared<Json>();
  files = open_gguf(path, *metadata);
  return metadata;
}

}  // namespace

bool is_gguf(const Path& model) {
  return is_regular_file(model) && (strcasecmp(model.extension().c_str(), ".gguf") == 0 ||
                                    MappedFile(model).bytes().starts_with(kGgufMagic));
}

GgufModel::GgufModel(const Path& path, TensorFiles& files)
    : metadata_(open_metadata(path, files)),
      path_(path),
      architecture_(GgufArchitecture::named(*metadata_, path)),
      config_(architecture_.read_config(*metadata_, files.tensors(), path)) {
  read_gguf_token_ids(*metadata_, config_);
  config_.generation_config = sampling_in(*metadata_);

  TensorFiles::Tensors unused = files.tensors();
  std::erase_if(unused, [&](const auto& named) {
    return architecture_.is_spare(named.first, *metadata_, config_.spec);
  });
  TensorFiles::Tensors parts;
  for (const GgufTensor& wanted : architecture_.tensors(config_, files.tensors())) {
    const auto found = unused.extract(wanted.name);
    require(!found.empty(), "{} has no tensor {}", path.string(), wanted.name);
    const StoredTensor& stored = found.mapped();
    require(without_ones(stored.shape) == without_ones(wanted.shape),
            "{} has the shape [{}], but the file's keys need [{}]", stored.origin,
            fmt::join(stored.shape, ", "), fmt::join(wanted.shape, ", "));
    require(stored.blocks == nullptr || stored.shape.back() == wanted.parts.front().cols,
            "{} is quantized, but is not a matrix", stored.origin);
    const size_t row_bytes = stored.bytes.size() / wanted.rows();
    for (size_t first = 0; const StoredPart& part : wanted.parts) {
      const size_t bytes = part.rows * row_bytes;
      parts[part.name] = {stored.origin, stored.type, part.shape, stored.bytes.substr(first, bytes),
                          stored.blocks};
      first += bytes;
    }
  }
  if (!unused.empty())
    fail("{} has no place in the {} model that the file's keys describe", unused.begin()->second.origin,
         config_.family->name());
  files.replace_tensors(std::move(parts));
}

bool GgufModel::has_tokenizer() const { return has_gguf_tokenizer(*metadata_); }

Tokenizer GgufModel::tokenizer() const { return read_gguf_tokenizer(*metadata_, path_); }

Json gguf_sampling_keys(const ModelConfig& config) {
  Json keys = Json::object();
  if (config.generation_config.empty()) return keys;
  const Json settings = parse_json(config.generation_config, "generation_config.json");
  for (const auto& [key, field] : kSamplingFields) {
    if (!settings.contains(field) || !settings[field].is_number()) continue;
    const bool is_count = std::string_view(key) == "top_k";
    keys[fmt::format("general.sampling.{}", key)] =
        is_count ? Json(settings[field].get<int32_t>()) : Json(settings[field].get<double>());
  }
  return keys;
}

Tokenizer load_gguf_tokenizer(const Path& path) {
  TensorFiles files;
  return read_gguf_tokenizer(*open_metadata(path, files), path);
}

}  // namespace tonic
