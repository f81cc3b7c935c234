#include "runtime/model_source.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include <fmt/format.h>

#include "checkpoint/presets.h"
#include "core/console.h"
#include "core/error.h"
#include "data/files/data_file.h"
#include "hub/hub.h"
#include "server/request/settings.h"
#include "train/run/checksums.h"
#include "train/run/folder.h"
#include "train/run/recipe.h"

namespace tonic {
namespace {

std::string folder_name(const Path& folder) {
  const Path normal = absolute(folder).lexically_normal();
  return (normal.has_filename() ? normal : normal.parent_path()).filename();
}

Path base_folder(const Path& adapter, const std::string& base, Needs needs) {
  try {
    return model_folder(base, needs);
  } catch (const Error& error) {
    fail("the adapter {} needs its base_model_name_or_path: {}", adapter.string(), error.what());
  }
}

bool has_tokenizer(const Path& folder) { return exists(folder / "tokenizer.json"); }

// A folder with no other model stands for its GGUF file, if it has just one.
Path model_in(const Path& folder) {
  if (exists(folder / "config.json") || Adapter::is_in(folder)) return folder;
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (const std::string name = entry.path().filename(); names_gguf_model(name)) names.insert(name);
  }
  require(names.size() <= 1, "{} holds several models, so name one of them: {}", folder.string(),
          fmt::join(names, ", "));
  return names.empty() ? folder : folder / *names.begin();
}

// An adapter may bring a template alone, or its own settings for the base's vocabulary.
Tokenizer borrowed_tokenizer(const Path& adapter, const Path& base) {
  Tokenizer::Files files = is_gguf(base)
                               ? load_gguf_tokenizer(base).files()
                               : Tokenizer::Files{{"tokenizer.json", read_text(base / "tokenizer.json")}};
  const bool has_settings = exists(adapter / "tokenizer_config.json");
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja", Tokenizer::kToolTemplateFile}) {
    const Path file = (has_settings || exists(adapter / name) ? adapter : base) / name;
    if (exists(file)) files[name] = read_text(file);
  }
  return Tokenizer(std::move(files), has_settings ? adapter : base);
}

}  // namespace

Path pull_with_progress(const std::string& repo, Needs needs) {
  return pull_model(repo,
                    {.weights = needs == Needs::everything, .progress = transfer_progress("Downloading")});
}

Path model_folder(const std::string& model, Needs needs) {
  Path folder = model;
  if (!exists(folder) && is_model_id(model)) {
    // A slip such as runs/tinny is not worth a request, and its name is nobody else's business.
    require(!exists(folder.parent_path()),
            "there is no model folder {0}; if it is a Hub id, `tonic pull {0}` prints a folder to use",
            model);
    try {
      return pull_with_progress(model, needs);
    } catch (const Error& error) {
      fail("{} (and there is no folder of that name)", error.what());
    }
  }
  require(exists(folder), "there is no model folder {}", model);
  if (is_gguf(folder)) return folder;
  if (is_regular_file(folder)) refuse_pickle(folder);
  require(is_directory(folder), "{} is a file, but a model is a folder or a GGUF file", model);
  if (!exists(folder / RunFolder::kRunFile)) return model_in(is_symlink(folder) ? canonical(folder) : folder);

  // The link is followed once, so that every file comes from one checkpoint even while the run goes on.
  require(exists(folder / "latest"), "the training run {} has no checkpoint yet", model);
  return canonical(folder / "latest");
}

Tokenizer load_tokenizer(const std::string& model) {
  const Path folder = model_folder(model, Needs::tokenizer);
  if (is_gguf(folder)) return load_gguf_tokenizer(folder);
  if (has_tokenizer(folder) || !Adapter::is_in(folder)) return Tokenizer::load(folder);
  return borrowed_tokenizer(folder,
                            base_folder(folder, AdapterOptions(folder).base_name(), Needs::tokenizer));
}

ModelSource ModelSource::open(const std::string& model) {
  ModelSource source = open_any(model);
  require(!source.spec().drafter,
          "{} is a drafter, which only guesses another model's tokens: give it to --draft", model);
  return source;
}

ModelSource ModelSource::open_any(const std::string& model) {
  const Path folder = model_folder(model, Needs::everything);
  const auto adapter = Adapter::is_in(folder) ? std::make_shared<const Adapter>(folder) : nullptr;
  const std::string& base = adapter ? adapter->base().name : model;
  const Path weights = adapter ? base_folder(folder, base, Needs::everything) : folder;
  ModelSource source;
  source.checkpoint_ = std::make_shared<const Checkpoint>(weights, adapter);
  // The parts of a split file are found by its name, so a link to it is not followed.
  const Path lasting = is_directory(weights)
                           ? canonical(weights)
                           : canonical(absolute(weights).parent_path()) / weights.filename();
  source.base_name_ = exists(Path(base)) ? lasting.string() : base;
  source.folder_ = folder;
  source.config_ = source.checkpoint_->config();
  source.name_ = exists(Path(model)) ? folder_name(model) : model;
  return source;
}

ModelSource ModelSource::open_or_preset(const std::string& model, const std::string& arch) {
  const std::string extension = lower_case(Path(model).extension());
  const bool is_recipe = (extension == ".yaml" || extension == ".yml") && is_regular_file(Path(model));
  if (!is_preset(model) && !is_recipe) {
    require(exists(Path(model)) || model.find('/') != std::string::npos,
            "{} is neither a model folder nor a preset ({})", model, preset_names());
    require(arch.empty(), "--arch goes with a preset: {} has a family of its own", model);
    return open(model);
  }
  if (is_recipe) return of_preset(model, read_recipe(model, arch).model);
  return of_preset(model,
                   preset_config(model, arch.empty() ? preset_family(model) : find_family(arch, "--arch")));
}

ModelSource ModelSource::of_preset(std::string name, ModelConfig config) {
  ModelSource source;
  source.name_ = std::move(name);
  source.config_ = std::move(config);
  return source;
}

ModelSource ModelSource::with_adapter(const Path& folder) const {
  require(checkpoint_ != nullptr && !checkpoint_->adapter(),
          "{} is no base for adapters: serve the model that they adapt", name_);
  require(Adapter::is_in(folder), "{} has no adapter_config.json", folder.string());
  ModelSource source = *this;
  source.checkpoint_ =
      std::make_shared<const Checkpoint>(checkpoint_->path(), std::make_shared<const Adapter>(folder));
  source.folder_ = folder;
  source.config_ = source.checkpoint_->config();
  return source;
}

std::optional<ModelSource> ModelSource::mtp_head() const {
  std::optional<Checkpoint> head = checkpoint_ != nullptr ? checkpoint_->mtp_head() : std::nullopt;
  if (!head) return std::nullopt;
  ModelSource source = of_preset(fmt::format("{}'s MTP head", name_), head->config());
  source.checkpoint_ = std::make_shared<const Checkpoint>(std::move(*head));
  return source;
}

Tokenizer ModelSource::tokenizer() const {
  require(checkpoint_ != nullptr, "the preset {} has no tokenizer", name_);
  if (checkpoint_->gguf() && !checkpoint_->adapter()) return checkpoint_->gguf()->tokenizer();
  if (has_tokenizer(folder_) || !checkpoint_->adapter()) return Tokenizer::load(folder_);
  return borrowed_tokenizer(folder_, checkpoint_->path());
}

std::optional<Tokenizer> ModelSource::tokenizer_if_any() const {
  if (checkpoint_ == nullptr) return std::nullopt;
  const bool base_has_one =
      checkpoint_->gguf() ? checkpoint_->gguf()->has_tokenizer() : has_tokenizer(checkpoint_->path());
  return base_has_one || has_tokenizer(folder_) ? std::optional(tokenizer()) : std::nullopt;
}

std::vector<int32_t> ModelSource::eos_ids(const Tokenizer& tokenizer) const {
  std::vector<int32_t> ids = config_.eos_ids;
  if (const auto own = tokenizer.eos_id(); own && std::ranges::count(ids, *own) == 0) ids.push_back(*own);
  return ids;
}

Sampling ModelSource::sampling_defaults(const std::string& generation_config) const {
  return default_sampling(generation_config == "auto" ? config_.generation_config : "");
}

void require_same_tokens(const ModelSource& one, const ModelSource& other, std::string_view flag) {
  const std::optional<Tokenizer> first = one.tokenizer_if_any();
  const std::optional<Tokenizer> second = other.tokenizer_if_any();
  for (int32_t id = 0; first && second && id < std::min(first->vocab_size(), second->vocab_size()); ++id) {
    require(first->token_bytes(id) == second->token_bytes(id) ||
                (first->is_special(id) && second->is_special(id)),
            "{} needs two models with the same tokenizer, but {} and {} differ at token {}", flag, one.name(),
            other.name(), id);
  }
}

namespace {

Encodings encodings_for(const ModelSpec& spec, const Encodings& stored, const std::string& dtype) {
  if (dtype == "auto") return stored;
  const Encoding asked = encoding_named(dtype).value_or(Encoding{});
  Encodings encodings;
  for (const Parameter& parameter : ParameterTable(spec)) {
    const bool is_table = asked.is_integer() && is_encodable_table(parameter, spec);
    if (!is_table && parameter.kind != ParameterKind::projection) continue;
    const Encoding own = stored.contains(parameter.name()) ? stored.at(parameter.name()) : Encoding{};
    const bool stays = own == kMxfp4 || (own.is_integer() && (is_table || own.codes == asked.codes));
    encodings[parameter.name()] = stays ? own : is_table ? kInt8 : asked;
  }
  return encodings;
}

}  // namespace

ModelFormat ModelSource::format(const std::string& dtype) const {
  Encodings stored = config_.encodings;
  if (checkpoint_ != nullptr && checkpoint_->adapter()) {
    for (auto& [_, encoding] : stored) encoding = encoding == kMxfp4 ? encoding : Encoding{};
  }
  return {.activations = dtype == "f32" ? DType::f32 : DType::bf16,
          .encodings = encodings_for(spec(), stored, dtype)};
}

Encodings frozen_encodings(const ModelConfig& config, const std::string& dtype, bool with_lora) {
  const bool asks_for_integers = encoding_named(dtype).value_or(Encoding{}).is_integer();
  require(with_lora || !asks_for_integers, "--dtype {} freezes the weights, so it needs --lora", dtype);
  Encodings encodings = with_lora ? encodings_for(config.spec, config.encodings, dtype) : Encodings{};
  const bool keeps_mxfp4 = dtype == "auto" || asks_for_integers;
  std::erase_if(encodings, [&](const auto& one) {
    return one.second == kMxfp4 ? !keeps_mxfp4 : !one.second.is_integer();
  });
  return encodings;
}

std::string describe(const ModelFormat& format) {
  const bool has_mxfp4 =
      std::ranges::any_of(format.encodings, [](const auto& one) { return one.second == kMxfp4; });
  return format.dtype_name() + (has_mxfp4 ? " with MXFP4 experts" : "");
}

namespace {

// The most exact dtype in which the weights would leave room to work, or else how many devices they need.
std::string what_would_fit(const ModelSource& source, const Model& model, int64_t free) {
  constexpr double kWeightsShare = 0.85;
  const double room = std::max(kWeightsShare * static_cast<double>(free), 1.0);
  int64_t least = model.bytes();
  for (const char* dtype : {"bf16", "fp8", "int4"}) {
    ModelFormat format = source.format(dtype);
    format.context = model.format().context;
    format.tensor_parallel = model.format().tensor_parallel;
    const int64_t bytes = Model(model.backend(), source.spec(), format).bytes();
    if (static_cast<double>(bytes) <= room)
      return fmt::format("it would fit with --dtype {}, in {}", dtype, format_bytes(bytes));
    least = std::min(least, bytes);
  }
  const double times = static_cast<double>(least) / room;
  std::string smaller = fmt::format("a model of up to about {} parameters would fit with --dtype int4",
                                    format_count(static_cast<double>(model.parameters().count()) / times));
  if (model.backend().info().is_host || model.format().tensor_parallel != nullptr) return smaller;
  return fmt::format("{}, and so would this one on {} such devices", smaller,
                     std::bit_ceil(static_cast<uint64_t>(std::ceil(times))));
}

}  // namespace

LoadedModel load_model(const ModelSource& source, const DeviceOptions& options, int64_t context,
                       const Ranks& ranks) {
  require(context <= source.spec().context, "{} has a context of {} tokens, so it cannot take {}",
          source.name(), source.spec().context, context);
  if (source.checkpoint() != nullptr && ranks.leads()) verify_weights(source.folder());
  ModelFormat format = source.format(options.dtype);
  format.context = context;

  LoadedModel loaded{open_device(options, ranks)};
  format.tensor_parallel = loaded.communicator.get();
  loaded.model = std::make_unique<Model>(*loaded.backend, source.spec(), format);
  require_memory(*loaded.backend, loaded.model->bytes() * loaded.sharers,
                 fmt::format("{} in {}", source.name(), describe(loaded.model->format())),
                 [&](int64_t free) { return what_would_fit(source, *loaded.model, free / loaded.sharers); });
  if (const std::string note = text_only_note(source.config());
      !note.empty() && ranks.leads() && options.announces)
    fmt::print(stderr, "{}\n", note);
  ranks.gather(0);  // Ranks that share a device have all looked at it before any takes from it.
  loaded.model->allocate();
  source.load_into(*loaded.model);
  return loaded;
}

}  // namespace tonic
