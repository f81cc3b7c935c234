#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <numeric>
#include <set>

#include <boost/algorithm/string/erase.hpp>

#include "checkpoint/centered_tables.h"
#include "checkpoint/families/drafters.h"
#include "checkpoint/nan_check.h"
#include "checkpoint/regrouping.h"
#include "core/error.h"
#include "core/host.h"
#include "core/random.h"

namespace tonic {
namespace {

// Buffers that follow from the configuration, scales of activations and of the KV cache, which Tonic takes
// afresh, and the zeros that some quantizers write for a module that has no bias or zero point.
bool is_redundant(std::string_view name, const StoredTensor& tensor) {
  const auto ends_in_any = [&](std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
  };
  return ends_in_any({".inv_freq", ".attn.bias", ".attn.masked_bias", ".weight_shape", ".input_scale",
                      ".input_global_scale", ".activation_scale", ".input_zero_point", ".q_scale", ".k_scale",
                      ".v_scale", ".kv_scale"}) ||
         (ends_in_any({".bias", "_zero_point"}) &&
          tensor.bytes.find_first_not_of('\0') == std::string_view::npos);
}

uint64_t hash_samples(const TensorFiles& files, uint64_t hash = 0) {
  constexpr size_t kSampleBytes = 1024;
  for (const auto& [name, tensor] : files.tensors()) {
    for (const char byte : tensor.bytes.substr(0, kSampleBytes))
      hash = Random(hash).bits(static_cast<uint8_t>(byte));
  }
  return hash;
}

constexpr std::string_view kTextModule = "language_model.";

// peft names a multimodal model's layers without their module where it has loaded the text model alone.
bool is_for_text_model(const Adapter& adapter) {
  return std::ranges::none_of(adapter.files().tensors(), [](const auto& named) {
    return named.first.find(kTextModule) != std::string::npos;
  });
}

// The rows of a matrix that a GGUF file has as a part of their own.
StoredPart slice_of(StoredPart whole, const StoredPart& piece) {
  whole.first_row = piece.first_row;
  whole.rows = piece.rows;
  whole.row_places.resize(piece.rows);
  std::iota(whole.row_places.begin(), whole.row_places.end(), piece.first_row);
  return whole;
}

std::string hex(uint64_t hash) { return fmt::format("{:016x}", hash); }

}  // namespace

Checkpoint::Checkpoint(Path path, std::shared_ptr<const Adapter> adapter)
    : path_(std::move(path)), adapter_(std::move(adapter)) {
  if (is_gguf(path_)) {
    config_ = gguf_.emplace(path_, files_).config();
  } else {
    open_folder();
  }
  find_parts();
}

Checkpoint::Checkpoint(Path path, ModelConfig config, TensorFiles files)
    : path_(std::move(path)), config_(std::move(config)), files_(std::move(files)) {
  regroup_tensors(files_, config_);
  find_parts();
}

std::optional<Checkpoint> Checkpoint::mtp_head() const {
  TensorFiles::Tensors tensors = config_.carried.tensors();
  if (!tensors.contains("mtp.fc.weight")) return std::nullopt;
  std::erase_if(tensors, [](const auto& named) { return !named.first.starts_with("mtp."); });
  TensorFiles files = config_.carried;
  files.replace_tensors(std::move(tensors));
  return Checkpoint(path_,
                    {.family = &mtp_family(), .spec = mtp_spec(config_.spec), .schemes = config_.schemes},
                    std::move(files));
}

Checkpoint Checkpoint::without_tables() const {
  ModelConfig config = config_;
  config.spec.drafter->has_embedding = config.spec.drafter->has_head = false;
  return {path_, std::move(config), files_};
}

TensorFiles Checkpoint::tables_for_drafter() const {
  const ModelSpec& spec = config_.spec;
  const RowReader read = rows();
  TensorFiles files;
  TensorFiles::Tensors tensors;
  for (const auto& [role, name] :
       {std::pair(Role::embedding, "embed_tokens.weight"), {Role::head, "lm_head.weight"}}) {
    const int parameter = ParameterTable(spec).index_of(role);
    const int64_t row_bytes = spec.hidden * size_of(DType::bf16);
    std::string bytes(spec.vocabulary * row_bytes, '\0');
    for_each_row_block(spec.vocabulary, spec.hidden, [&](int64_t first, int64_t count, float* values) {
      read(parameter, first, count, values);
      convert(values, DType::f32, &bytes[first * row_bytes], DType::bf16, count * spec.hidden);
    });
    tensors[name] = {.origin = name,
                     .type = StoredType::bf16,
                     .shape = {spec.vocabulary, spec.hidden},
                     .bytes = files.hold(std::move(bytes)),
                     .type_name = "BF16"};
  }
  files.replace_tensors(std::move(tensors));
  return files;
}

void Checkpoint::find_parts() {
  for (const Parameter& parameter : ParameterTable(config_.spec)) parts_.push_back(base_parts(parameter));
  set_aside_other_tensors();
  if (adapter_) attach_adapter();
  note_encodings();
}

void Checkpoint::open_folder() {
  config_ = read_model_config(path_);
  files_ = TensorFiles::of_model(path_);
  files_.rename([&](const std::string& stored) { return config_.family->usual_name(stored); });
  if (config_.family->is_multimodal() && adapter_ && is_for_text_model(*adapter_)) keep_text_model();
  if (config_.spec.drafter) settle_drafter_tables(config_.spec, files_);
  regroup_tensors(files_, config_);
  if (config_.spec.tied_head) settle_tied_head();
}

void Checkpoint::keep_text_model() {
  TensorFiles::Tensors tensors = files_.tensors();
  std::erase_if(tensors,
                [&](const auto& named) { return config_.family->carries(named.first, config_.spec); });
  files_.replace_tensors(std::move(tensors));
  files_.rename([](const std::string& name) { return boost::erase_first_copy(name, kTextModule); });
  tonic::keep_text_model(config_);
}

// An adapter's tensors are arranged as the family's are, even where a GGUF file's are not.
std::vector<Checkpoint::Part> Checkpoint::base_parts(const Parameter& parameter) const {
  const std::vector<StoredPart> usual = config_.family->parts(parameter, config_.spec);
  const std::vector<StoredPart> stored = gguf_ ? gguf_->parts(parameter) : usual;
  std::vector<Part> parts;
  parts.reserve(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) {
    const StoredPart place = usual.size() == stored.size() ? usual[i]
                             : parameter.routed            ? stored[i]
                                                           : slice_of(usual.front(), stored[i]);
    parts.push_back({place, PartReader(files_, stored[i], config_.schemes)});
  }
  return parts;
}

// A parameter takes an encoding that holds all of its parts, and is widened if there is none.
void Checkpoint::note_encodings() {
  const ParameterTable table(config_.spec);
  for (int index = 0; index < table.size(); ++index) {
    Encoding common = parts_[index].front().reader.encoding();
    for (const Part& part : parts_[index]) common = common_encoding(common, part.reader.encoding());
    if (table[index].kind == ParameterKind::projection ||
        (common.is_integer() && is_encodable_table(table[index], config_.spec)))
      config_.encodings[table[index].name()] = common;
  }
}

void Checkpoint::attach_adapter() {
  require_base_of(*adapter_);
  ModelSpec& spec = config_.spec;
  const StoredPart embedding = table_part(config_, Role::embedding);
  const StoredPart head = table_part(config_, Role::head);
  const StoredPart& stored_head = spec.tied_head ? embedding : head;
  const Adapter::Tables tables = adapter_->tables(embedding, head, spec);
  was_untied_ = spec.tied_head && !tables.tied;
  spec.vocabulary = tables.vocabulary;
  spec.tied_head = tables.tied;
  read_generation_config(adapter_->folder(), config_);

  parts_.clear();
  for (const Parameter& parameter : ParameterTable(spec)) {
    if (parameter.role == Role::embedding) {
      parts_.push_back({adapted(table_part(config_, Role::embedding), embedding, tables.embedding)});
    } else if (parameter.role == Role::head) {
      parts_.push_back({adapted(table_part(config_, Role::head), stored_head, tables.head)});
    } else {
      const std::vector<StoredPart> usual = config_.family->parts(parameter, spec);
      for (Part& part : parts_.emplace_back(base_parts(parameter))) {
        const StoredPart& whole = usual.size() == 1 ? usual.front() : part.place;
        part = adapted(part.place, part.reader.part(), adapter_->change_of(whole));
      }
    }
  }
  refuse_unused_changes(tables.head);
}

// `stored` is where the base has it.
Checkpoint::Part Checkpoint::adapted(const StoredPart& place, StoredPart stored,
                                     const Adapter::Change& change) const {
  if (!change.replacement.empty()) {
    stored = place;
    stored.name = change.replacement;
    return {place, PartReader(adapter_->files(), stored, {}), change};
  }
  const auto is_new = [&](int32_t id) { return id >= stored.rows; };
  const int64_t given = change.tokens ? std::ranges::count_if(change.tokens->ids, is_new) : 0;
  require(stored.rows + given >= place.rows,
          "the adapter {} has {} tokens, but lacks rows of {} for some past its base's {}",
          adapter_->folder().string(), place.rows, place.name, stored.rows);
  return {place, PartReader(files_, stored, config_.schemes), change};
}

// A head that stays tied is not among the parts.
void Checkpoint::refuse_unused_changes(const Adapter::Change& head) const {
  const auto& tensors = adapter_->files().tensors();
  std::set<const StoredTensor*> used;
  const auto use = [&](const Adapter::Change& change) {
    if (!change.replacement.empty()) used.insert(&tensors.at(change.replacement));
    if (change.pair) used.insert({change.pair->left, change.pair->right, change.pair->magnitudes});
    if (change.tokens) used.insert(change.tokens->values);
  };
  use(head);
  for (const std::vector<Part>& parts : parts_) {
    for (const Part& part : parts) use(part.change);
  }
  for (const auto& [name, tensor] : tensors) {
    require(used.contains(&tensor) || peft_names::is_spare(name), "{} adapts nothing in {}", tensor.origin,
            path_.string());
  }
}

// A tied pair may be saved under either name or under both, and a head that was trained apart is often saved
// with the flag still set. The tensors decide, as in transformers.
void Checkpoint::settle_tied_head() {
  const std::string head = table_part(config_, Role::head).name;
  const std::string embedding = table_part(config_, Role::embedding).name;
  const auto& tensors = files_.tensors();
  if (!tensors.contains(head)) return;
  if (tensors.contains(embedding)) {
    config_.spec.tied_head = tensors.at(head).bytes == tensors.at(embedding).bytes;
  } else {
    files_.rename([&](const std::string& name) { return name == head ? embedding : name; });
  }
}

void Checkpoint::set_aside_other_tensors() {
  std::set<const StoredTensor*> used;
  for (const std::vector<Part>& parts : parts_) {
    for (const Part& part : parts) std::ranges::copy(part.reader.tensors(), std::inserter(used, used.end()));
  }
  const std::string head = table_part(config_, Role::head).name;
  TensorFiles::Tensors carried;
  for (const auto& [name, tensor] : files_.tensors()) {
    if (used.contains(&tensor) || name == head) continue;
    if (config_.family->carries(name, config_.spec)) {
      carried.emplace(name, tensor);
    } else {
      require(is_redundant(name, tensor), "{} has no place in the {} model that config.json describes",
              tensor.origin, config_.family->name());
    }
  }
  if (carried.empty()) return;
  config_.carried = files_;
  config_.carried.replace_tensors(std::move(carried));
}

std::string Checkpoint::fingerprint() const {
  const uint64_t hash = hash_samples(files_);
  return hex(adapter_ ? hash_samples(adapter_->files(), hash) : hash);
}

AdapterBase Checkpoint::as_base(std::string name) const {
  return {std::move(name), hex(hash_samples(files_)), files_.checksum()};
}

void Checkpoint::require_base_of(const Adapter& adapter) const {
  const AdapterBase& recorded = adapter.base();
  require((recorded.fingerprint.empty() || recorded.fingerprint == hex(hash_samples(files_))) &&
              (recorded.checksum.empty() || recorded.checksum == files_.checksum()),
          "{} no longer holds the weights that the adapter {} was trained on", path_.string(),
          adapter.folder().string());
}

void Checkpoint::require_unchanged() const {
  files_.require_unchanged();
  if (adapter_) adapter_->files().require_unchanged();
}

void Checkpoint::Part::read(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const {
  reader.read(first_row, std::min(rows, reader.part().rows - first_row), values, threads);
  if (change.pair) change.pair->apply(place, first_row, rows, values, threads);
  if (change.tokens) change.tokens->apply(place.cols, first_row, rows, values);
}

RowReader Checkpoint::rows() const {
  const auto threads = std::make_shared<ThreadPool>(usable_cores());
  return [this, threads](int parameter, int64_t first_row, int64_t rows, float* values) {
    for (const Part& part : parts_[parameter]) {
      const StoredPart& place = part.place;
      const int64_t begin = std::max(first_row, place.first_row);
      const int64_t end = std::min(first_row + rows, place.first_row + place.rows);
      if (begin < end)
        part.read(begin - place.first_row, end - begin, values + (begin - first_row) * place.cols, *threads);
    }
    require_unchanged();
  };
}

void Checkpoint::load_into(Model& model) const {
  std::future<void> nan_check = begin_nan_check(files_);
  if (adapter_) begin_nan_check(adapter_->files()).get();
  ThreadPool threads(usable_cores());
  for (int parameter = 0; parameter < std::ssize(parts_); ++parameter) {
    for (const Part& part : parts_[parameter]) {
      const StoredPart& place = part.place;
      const bool merges = part.change.pair && !model.weight(parameter).lora;
      const Encoding& encoding = model.weight(parameter).values.encoding;
      if (!merges && !part.change.tokens && part.reader.part().rows == place.rows &&
          part.reader.loads_as_stored(encoding)) {
        part.reader.load_into(model, parameter, threads);
        continue;
      }
      const auto load = [&](int64_t first, int64_t rows, float* values) {
        part.read(first, rows, values, threads);
        model.load_rows(parameter, place.first_row + first, rows, values, DType::f32);
      };
      for_each_row_block(place.rows, place.cols, load, encoding.group_rows);
    }
  }
  center_tables(model, rows());
  require_unchanged();
  nan_check.get();
}

}  // namespace tonic
