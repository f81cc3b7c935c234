#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/random.h"

namespace tonic {
namespace {

// Buffers that follow from the configuration, and activation scales, which Tonic takes afresh for each token.
bool is_redundant(std::string_view tensor) {
  constexpr std::string_view kEndings[] = {".inv_freq", ".attn.bias", ".attn.masked_bias", ".input_scale"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return tensor.ends_with(ending); });
}

}  // namespace

Checkpoint::Checkpoint(Path folder)
    : folder_(std::move(folder)),
      config_(read_model_config(folder_)),
      files_(TensorFiles::of_model(folder_)) {
  files_.rename([&](const std::string& stored) { return config_.family->usual_name(stored); });
  if (config_.spec.tied_head) settle_tied_head();

  std::set<bool> experts_are_mxfp4;
  for (const Parameter& parameter : ParameterTable(config_.spec)) {
    std::vector<PartReader>& readers = readers_.emplace_back();
    for (StoredPart& part : config_.family->parts(parameter, config_.spec)) {
      const PartReader& reader = readers.emplace_back(files_, std::move(part), config_.scale_block);
      if (parameter.kind != ParameterKind::projection) continue;
      is_fp8_ = is_fp8_ && reader.is_fp8_by_row();
      if (parameter.routed) experts_are_mxfp4.insert(reader.is_mxfp4());
    }
  }
  has_mxfp4_experts_ = experts_are_mxfp4 == std::set{true};
  refuse_unused_tensors();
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
  for (const std::vector<PartReader>& readers : readers_) {
    for (const PartReader& reader : readers) used.insert({reader.values(), reader.scales()});
  }
  const std::string head = table_tensor(Role::head);
  for (const auto& [name, tensor] : files_.tensors()) {
    require(used.contains(&tensor) || name == head || is_redundant(name),
            "{} has no place in the {} model that config.json describes", tensor.origin,
            config_.family->name());
  }
}

std::string Checkpoint::fingerprint() const {
  constexpr size_t kSampleBytes = 1024;
  uint64_t hash = 0;
  for (const auto& [name, tensor] : files_.tensors()) {
    for (const char byte : tensor.bytes.substr(0, kSampleBytes))
      hash = Random(hash).bits(static_cast<uint8_t>(byte));
  }
  return fmt::format("{:016x}", hash);
}

RowReader Checkpoint::rows() const {
  return [this](int parameter, int64_t first_row, int64_t rows, float* values) {
    for (const PartReader& reader : readers_[parameter]) {
      const StoredPart& part = reader.part();
      const int64_t begin = std::max(first_row, part.first_row);
      const int64_t end = std::min(first_row + rows, part.first_row + part.rows);
      if (begin < end)
        reader.read(begin - part.first_row, end - begin, values + (begin - first_row) * part.cols);
    }
  };
}

void Checkpoint::load_into(Model& model) const {
  for (int parameter = 0; parameter < std::ssize(readers_); ++parameter) {
    for (const PartReader& reader : readers_[parameter]) reader.load_into(model, parameter);
  }
}

}  // namespace tonic
