#include "checkpoint/gguf/model.h"

#include <strings.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/vocabulary.h"
#include "core/error.h"

namespace tonic {
namespace {

// As generation_config.json would have it.
std::string sampling_in(const Json& metadata) {
  Json settings = Json::object();
  for (const auto& [key, field] : {std::pair{"temp", "temperature"}, {"top_k", "top_k"}, {"top_p", "top_p"}}) {
    if (const auto found = metadata.find(fmt::format("general.sampling.{}", key)); found != metadata.end()) settings[field] = *found;
  }
  if (settings.empty()) return {};
  settings["do_sample"] = true;
  return settings.dump(2);
}

}  // namespace

bool is_gguf(const Path& model) { return strcasecmp(model.extension().c_str(), ".gguf") == 0 && !is_directory(model); }

GgufModel::GgufModel(Json metadata, const Path& path, TensorFiles& files)
    : metadata_(std::make_shared<const Json>(std::move(metadata))),
      path_(path),
      architecture_(GgufArchitecture::named(*metadata_, path)),
      config_(architecture_.read_config(*metadata_, files.tensors(), path)) {
  read_gguf_token_ids(*metadata_, config_);
  config_.generation_config = sampling_in(*metadata_);

  std::map<std::string, StoredTensor> unused = files.tensors();
  unused.erase(GgufArchitecture::kFrequencyDivisors);
  std::map<std::string, StoredTensor> parts;
  for (const GgufTensor& wanted : architecture_.tensors(config_)) {
    const auto found = unused.extract(wanted.name);
    require(!found.empty(), "{} has no tensor {}", path.string(), wanted.name);
    const StoredTensor& stored = found.mapped();
    require(stored.shape == wanted.shape(), "{} has the shape [{}], but the file's keys need [{}]", stored.origin,
            fmt::join(stored.shape, ", "), fmt::join(wanted.shape(), ", "));
    const size_t bytes = stored.bytes.size() / wanted.parts.size();
    for (size_t first = 0; const StoredPart& part : wanted.parts) {
      parts[part.name] = {stored.origin, stored.type, part.shape, stored.bytes.substr(first, bytes), stored.blocks};
      first += bytes;
    }
  }
  if (!unused.empty()) fail("{} has no place in the {} model that the file's keys describe", unused.begin()->second.origin, config_.family->name());
  files.replace_tensors(std::move(parts));
}

bool GgufModel::has_tokenizer() const { return has_gguf_tokenizer(*metadata_); }

Tokenizer GgufModel::tokenizer() const { return read_gguf_tokenizer(*metadata_, path_); }

Tokenizer load_gguf_tokenizer(const Path& path) {
  Json metadata;
  open_gguf(path, metadata);
  return read_gguf_tokenizer(metadata, path);
}

}  // namespace tonic
