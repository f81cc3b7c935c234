#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/host.h"
#include "core/random.h"

namespace tonic {
namespace {

// Buffers that follow from the configuration, and activation scales, which Tonic takes afresh for each token.
bool is_redundant(std::string_view tensor) {
  constexpr std::string_view kEndings[] = {".inv_freq", ".attn.bias", ".attn.masked_bias", ".input_scale"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return tensor.ends_with(ending); });
}

uint64_t hash_samples(const TensorFiles& files, uint64_t hash = 0) {
  constexpr size_t kSampleBytes = 1024;
  for (const auto& [name, tensor] : files.tensors()) {
    for (const char byte : tensor.bytes.substr(0, kSampleBytes))
      hash = Random(hash).bits(static_cast<uint8_t>(byte));
  }
  return hash;
}

std::string hex(uint64_t hash) { return fmt::format("{:016x}", hash); }

}  // namespace

Checkpoint::Checkpoint(Path folder, std::shared_ptr<const Adapter> adapter)
    : folder_(std::move(folder)),
      config_(read_model_config(folder_)),
      files_(TensorFiles::of_model(folder_)),
      adapter_(std::move(adapter)) {
  files_.rename([&](const std::string& stored) { return config_.family->usual_name(stored); });
  if (config_.spec.tied_head) settle_tied_head();

  std::set<bool> experts_are_mxfp4;
  for (const Parameter& parameter : ParameterTable(config_.spec)) {
    std::vector<Part>& parts = parts_.emplace_back();
    for (StoredPart& part : config_.family->parts(parameter, config_.spec)) {
      parts.push_back({PartReader(files_, std::move(part), config_.scale_block)});
      const PartReader& reader = parts.back().reader;
      if (parameter.kind != ParameterKind::projection) continue;
      is_fp8_ = is_fp8_ && reader.is_fp8_by_row();
      if (parameter.routed) experts_are_mxfp4.insert(reader.is_mxfp4());
    }
  }
  config_.mxfp4_experts = experts_are_mxfp4 == std::set{true};
  refuse_unused_tensors();
  if (adapter_) attach_adapter();
}

void Checkpoint::attach_adapter() {
  const std::string& expected = adapter_->base().fingerprint;
  require(expected.empty() || expected == hex(hash_samples(files_)),
          "{} no longer holds the weights that the adapter {} was trained on", folder_.string(),
          adapter_->folder().string());
  read_generation_config(adapter_->folder(), config_);
  is_fp8_ = false;
  std::set<const StoredTensor*> used;
  for (std::vector<Part>& parts : parts_) {
    for (auto& [reader, update] : parts) {
      update = adapter_->update_of(reader.part());
      if (update) used.insert({update->a, update->b});
    }
  }
  for (const auto& [name, tensor] : adapter_->files().tensors()) {
    require(used.contains(&tensor), "{} adapts no projection of {}", tensor.origin, folder_.string());
  }
}

std::string Checkpoint::table_tensor(Role role) const {
  const Parameter table{.role = role, .layer = kNoLayer, .kind = ParameterKind::table};
  return config_.family->parts(table, config_.spec).front().name;
}

// A tied pair may be saved under either name or under both, and a head that was trained apart is often saved
// with the flag still set. The tensors decide, as in transformers.
void Checkpoint::settle_tied_head() {
  const std::string head = table_tensor(Role::head);
  const std::string embedding = table_tensor(Role::embedding);
  const auto& tensors = files_.tensors();
  if (!tensors.contains(head)) return;
  if (tensors.contains(embedding)) {
    config_.spec.tied_head = tensors.at(head).bytes == tensors.at(embedding).bytes;
  } else {
    files_.rename([&](const std::string& name) { return name == head ? embedding : name; });
  }
}

void Checkpoint::refuse_unused_tensors() const {
  std::set<const StoredTensor*> used;
  for (const std::vector<Part>& parts : parts_) {
    for (const auto& [reader, update] : parts) used.insert({reader.values(), reader.scales()});
  }
  const std::string head = table_tensor(Role::head);
  for (const auto& [name, tensor] : files_.tensors()) {
    require(used.contains(&tensor) || name == head || is_redundant(name),
            "{} has no place in the {} model that config.json describes", tensor.origin,
            config_.family->name());
  }
}

std::string Checkpoint::fingerprint() const {
  const uint64_t hash = hash_samples(files_);
  return hex(adapter_ ? hash_samples(adapter_->files(), hash) : hash);
}

int Checkpoint::merging_threads() const { return adapter_ ? usable_cores() : 1; }

void Checkpoint::Part::read(int64_t first_row, int64_t rows, float* values, ThreadPool& threads) const {
  reader.read(first_row, rows, values);
  if (update) update->add_to(reader.part(), first_row, rows, values, threads);
}

RowReader Checkpoint::rows() const {
  const auto threads = std::make_shared<ThreadPool>(merging_threads());
  return [this, threads](int parameter, int64_t first_row, int64_t rows, float* values) {
    for (const Part& part : parts_[parameter]) {
      const StoredPart& stored = part.reader.part();
      const int64_t begin = std::max(first_row, stored.first_row);
      const int64_t end = std::min(first_row + rows, stored.first_row + stored.rows);
      if (begin < end)
        part.read(begin - stored.first_row, end - begin, values + (begin - first_row) * stored.cols,
                  *threads);
    }
  };
}

void Checkpoint::load_into(Model& model) const {
  ThreadPool threads(merging_threads());
  for (int parameter = 0; parameter < std::ssize(parts_); ++parameter) {
    for (const Part& part : parts_[parameter]) {
      if (!part.update) {
        part.reader.load_into(model, parameter);
        continue;
      }
      const StoredPart& stored = part.reader.part();
      for_each_row_block(stored.rows, stored.cols, [&](int64_t first, int64_t rows, float* values) {
        part.read(first, rows, values, threads);
        model.load_rows(parameter, stored.first_row + first, rows, values, DType::f32);
      });
    }
  }
}

}  // namespace tonic
