#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/random.h"

namespace tonic {
namespace {

// The tensor that would hold the head, if it were not tied.
std::string head_tensor(const Family& family) {
  return family.modules({.role = Role::head, .layer = kNoLayer}).front() + kWeightSuffix;
}

// Kernels widen FP8 by moving its bits, which would read a NaN as a large number.
void refuse_fp8_nans(const StoredTensor& tensor) {
  require(tensor.bytes.find('\x7f') == std::string_view::npos &&
              tensor.bytes.find('\xff') == std::string_view::npos,
          "{} holds NaN", tensor.origin);
}

}  // namespace

Checkpoint::Checkpoint(Path folder)
    : folder_(std::move(folder)),
      config_(read_model_config(folder_)),
      files_(TensorFiles::of_model(folder_)) {
  untie_if_head_differs();
  for (const Parameter& parameter : ParameterTable(config_.spec)) {
    for (const Segment& segment : segments_.emplace_back(find_segments(parameter))) {
      if (parameter.kind == ParameterKind::projection && segment.scales == nullptr) is_fp8_ = false;
    }
  }
  refuse_unused_tensors();
}

// A head that was trained apart is often saved with the flag still set. The tensors decide, as in
// transformers.
void Checkpoint::untie_if_head_differs() {
  const auto head = files_.tensors().find(head_tensor(*config_.family));
  if (!config_.spec.tied_head || head == files_.tensors().end()) return;
  const ParameterTable table(config_.spec);
  const Segment embedding = find_segments(table[table.index_of(Role::embedding)]).front();
  config_.spec.tied_head = head->second.bytes == embedding.values->bytes;
}

std::vector<Checkpoint::Segment> Checkpoint::find_segments(const Parameter& parameter) const {
  std::vector<Segment> segments;
  for (const StoredSegment& stored : stored_segments(*config_.family, parameter)) {
    const StoredTensor& values = files_.at(stored.module + kWeightSuffix, stored.shape);
    const bool scaled = values.type == StoredType::fp8;
    segments.push_back(
        {.first_row = stored.first_row,
         .rows = stored.rows,
         .cols = parameter.cols,
         .values = &values,
         .scales = scaled ? &files_.at(stored.module + kScaleSuffix, {stored.rows, 1}) : nullptr});
  }
  return segments;
}

void Checkpoint::refuse_unused_tensors() const {
  std::set<const StoredTensor*> used;
  for (const std::vector<Segment>& segments : segments_) {
    for (const Segment& segment : segments) used.insert({segment.values, segment.scales});
  }
  const std::string head = head_tensor(*config_.family);
  for (const auto& [name, tensor] : files_.tensors()) {
    const bool redundant = name == head || name.ends_with("rotary_emb.inv_freq");
    require(used.contains(&tensor) || redundant, "{} has no place in the {} model that config.json describes",
            tensor.origin, config_.family->name());
  }
}

std::string Checkpoint::fingerprint() const {
  constexpr size_t kSampleBytes = 1024;
  uint64_t hash = 0;
  for (const std::vector<Segment>& segments : segments_) {
    for (const Segment& segment : segments) {
      for (const char byte : segment.values->bytes.substr(0, kSampleBytes)) {
        hash = Random(hash).bits(static_cast<uint8_t>(byte));
      }
    }
  }
  return fmt::format("{:016x}", hash);
}

void Checkpoint::Segment::read_row(int64_t row, float* widened) const {
  values->read(row * cols, cols, widened);
  if (scales == nullptr) return;
  float scale = 0;
  scales->read(row, 1, &scale);
  for (int64_t col = 0; col < cols; ++col) widened[col] *= scale;
}

RowReader Checkpoint::rows() const {
  return [this](int parameter, int64_t first_row, int64_t rows, float* values) {
    for (const Segment& segment : segments_[parameter]) {
      const int64_t end = std::min(first_row + rows, segment.first_row + segment.rows);
      for (int64_t row = std::max(first_row, segment.first_row); row < end; ++row) {
        segment.read_row(row - segment.first_row, values + (row - first_row) * segment.cols);
      }
    }
  };
}

void Checkpoint::load_into(Model& model) const {
  for (int parameter = 0; parameter < std::ssize(segments_); ++parameter) {
    for (const Segment& segment : segments_[parameter]) {
      if (segment.values->type == StoredType::f16) {
        for_each_row_block(segment.rows, segment.cols, [&](int64_t first, int64_t rows, float* values) {
          segment.values->read(first * segment.cols, rows * segment.cols, values);
          model.load_rows(parameter, segment.first_row + first, rows, values, DType::f32);
        });
        continue;
      }
      std::vector<float> scales;
      if (segment.scales != nullptr) {
        refuse_fp8_nans(*segment.values);
        scales.resize(segment.rows);
        segment.scales->read(0, segment.rows, scales.data());
      }
      model.load_rows(parameter, segment.first_row, segment.rows, segment.values->bytes.data(),
                      memory_type(segment.values->type), scales.empty() ? nullptr : scales.data());
    }
  }
}

}  // namespace tonic
