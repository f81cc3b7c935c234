#include "checkpoint/peft/adapter.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "checkpoint/config_reader.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kBaseFile = "adapter_base.json";
constexpr int kBaseVersion = 2;

std::string in_module(const StoredPart& part, std::string_view name) {
  return fmt::format("base_model.model.{}.{}", part.module(), name);
}

Path weights_file(const Path& folder) {
  const Path pickle = folder / "adapter_model.bin";
  if (!exists(folder / Adapter::kWeightsFile) && exists(pickle)) refuse_pickle(pickle);
  return folder / Adapter::kWeightsFile;
}

AdapterBase read_base(const Path& folder, const std::string& name) {
  if (!exists(folder / kBaseFile)) return {name};
  const Json record = read_json(folder / kBaseFile);
  ConfigReader fields(record, (folder / kBaseFile).string());
  fields.support_only("version", fmt::format("1, {}", kBaseVersion));
  return {name, fields.text("fingerprint"), fields.integer("version", 1) > 1 ? fields.text("checksum") : ""};
}

// Some columns of a matrix, as rows.
std::vector<float> read_columns(const StoredTensor& matrix, int64_t first, int64_t count) {
  const int64_t height = matrix.shape.front();
  std::vector<float> line(count);
  std::vector<float> columns(count * height);
  for (int64_t row = 0; row < height; ++row) {
    matrix.read(row * matrix.shape.back() + first, count, line.data());
    for (int64_t i = 0; i < count; ++i) columns[i * height + row] = line[i];
  }
  return columns;
}

void set_norm(std::span<float> row, float norm) {
  double squares = 0;
  for (const double value : row) squares += value * value;
  const auto factor = static_cast<float>(norm / std::sqrt(squares));
  for (float& value : row) value *= factor;
}

}  // namespace

std::string peft_names::factor(const StoredPart& part, char letter) {
  return in_module(part, fmt::format("lora_{}.weight", letter));
}

std::string peft_names::token_rows(const StoredPart& table) {
  return in_module(table, "token_adapter.trainable_tokens_delta");
}

std::string peft_names::whole(const StoredPart& part, std::string_view wrapper) {
  return in_module(part, fmt::format("{}{}", wrapper, part.name.substr(part.module().size() + 1)));
}

bool peft_names::is_spare(std::string_view tensor) {
  return tensor.find(".modules_to_save.") != std::string_view::npos ||
         tensor.find(".original_module.") != std::string_view::npos;
}

void AdapterBase::write_record(const Path& folder) const {
  write_json(folder / kBaseFile,
             {{"version", kBaseVersion}, {"fingerprint", fingerprint}, {"checksum", checksum}});
}

void Adapter::Pair::apply(const StoredPart& part, int64_t first_row, int64_t rows, float* values,
                          ThreadPool& threads) const {
  const int64_t cols = part.cols;
  std::vector<float> lefts(rows * rank);
  std::vector<float> rights(rank * cols);
  if (transposed) {
    lefts = read_columns(*left, first_row, rows);
    rights = read_columns(*right, 0, rank);
  } else {
    for (int64_t row = 0; row < rows; ++row)
      left->read(part.stored_row(first_row + row) * rank, rank, &lefts[row * rank]);
    right->read(0, rank * cols, rights.data());
  }
  threads.for_each(rows, [&](int64_t row, int /*worker*/) {
    std::vector<float> product(cols);
    for (int64_t k = 0; k < rank; ++k) {
      const float factor = lefts[row * rank + k];
      for (int64_t col = 0; col < cols; ++col) product[col] += factor * rights[k * cols + col];
    }
    const std::span<float> merged(values + row * cols, cols);
    for (int64_t col = 0; col < cols; ++col) merged[col] += static_cast<float>(scale) * product[col];
    if (magnitudes == nullptr) return;
    float magnitude = 0;
    magnitudes->read(part.stored_row(first_row + row), 1, &magnitude);
    set_norm(merged, magnitude);
  });
}

void Adapter::TokenRows::apply(int64_t cols, int64_t first_row, int64_t rows, float* table) const {
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t row = ids[i] - first_row;
    if (row >= 0 && row < rows) values->read(i * cols, cols, table + row * cols);
  }
}

// A folder with a model of its own is that model, whatever else it holds.
bool Adapter::is_in(const Path& folder) {
  return exists(folder / AdapterOptions::kFile) && !exists(folder / "config.json");
}

Adapter::Adapter(Path folder)
    : folder_(std::move(folder)),
      options_(folder_),
      files_(weights_file(folder_)),
      base_(read_base(folder_, options_.base_name())) {}

const StoredTensor* Adapter::find(const std::string& name) const {
  const auto found = files_.tensors().find(name);
  return found == files_.tensors().end() ? nullptr : &found->second;
}

std::string Adapter::replacement_of(const StoredPart& part) const {
  for (const std::string_view wrapper : {{}, {"base_layer."}, peft_names::kTokenWrapper}) {
    if (std::string name = peft_names::whole(part, wrapper); find(name) != nullptr) return name;
  }
  return {};
}

std::optional<Adapter::Pair> Adapter::pair_of(const StoredPart& part) const {
  const std::string embedding_a = in_module(part, "lora_embedding_A");
  const bool transposed = find(embedding_a) != nullptr;
  if (part.shape.size() != 2 || (!transposed && find(peft_names::factor(part, 'A')) == nullptr))
    return std::nullopt;
  const int64_t rank = options_.rank_of(part.module());
  Pair pair{.transposed = transposed, .rank = rank, .scale = options_.scale_of(part.module())};
  if (transposed) {
    require(!options_.uses_dora(), "{}: Tonic does not support use_dora on an embedding",
            find(embedding_a)->origin);
    pair.left = &files_.at(embedding_a, {rank, part.rows});
    pair.right = &files_.at(in_module(part, "lora_embedding_B"), {part.cols, rank});
    return pair;
  }
  pair.right = &files_.at(peft_names::factor(part, 'A'), {rank, part.cols});
  pair.left = &files_.at(peft_names::factor(part, 'B'), {part.rows, rank});
  if (options_.uses_dora())
    pair.magnitudes = &files_.at(in_module(part, "lora_magnitude_vector"), {part.rows});
  return pair;
}

std::optional<Adapter::TokenRows> Adapter::tokens_of(const StoredPart& table,
                                                     std::vector<int32_t> ids) const {
  const std::string name = peft_names::token_rows(table);
  if (ids.empty() || find(name) == nullptr) return std::nullopt;
  const StoredTensor& values = files_.at(name, {std::ssize(ids), table.cols});
  return TokenRows{std::move(ids), &values};
}

Adapter::Change Adapter::change_of(const StoredPart& part) const {
  return {.replacement = replacement_of(part), .pair = pair_of(part)};
}

bool Adapter::changes_alike(const Change& embedding, const Change& head) const {
  const auto whole = [&](const Change& change) {
    return change.replacement.empty() ? "" : find(change.replacement)->bytes;
  };
  const auto rows = [](const Change& change) {
    return change.tokens ? std::pair(change.tokens->ids, change.tokens->values->bytes)
                         : std::pair<std::vector<int32_t>, std::string_view>();
  };
  return !embedding.pair && !head.pair && whole(embedding) == whole(head) && rows(embedding) == rows(head);
}

Adapter::Tables Adapter::tables(StoredPart embedding, StoredPart head, const ModelSpec& base) const {
  const std::vector<int32_t> embedding_ids = options_.tokens_of(embedding.module(), true);
  std::vector<int32_t> head_ids = options_.tokens_of(head.module(), false);
  if (head_ids.empty() && base.tied_head) head_ids = embedding_ids;
  Tables tables{
      .embedding = {.replacement = replacement_of(embedding), .tokens = tokens_of(embedding, embedding_ids)},
      .head = {.replacement = replacement_of(head), .tokens = tokens_of(head, head_ids)},
      .vocabulary = base.vocabulary};

  // What is loaded into one of a tied pair shows in both, unless it goes into a copy of that module.
  const bool copies_embedding = options_.saves_whole(embedding.module());
  const bool copies_head =
      options_.saves_whole(head.module()) || (copies_embedding && options_.keeps_tying());
  if (base.tied_head) {
    if (tables.head.replacement.empty() && !copies_embedding)
      tables.head.replacement = tables.embedding.replacement;
    if (tables.embedding.replacement.empty() && !copies_head)
      tables.embedding.replacement = tables.head.replacement;
    if (!tables.head.tokens) tables.head.tokens = tables.embedding.tokens;
  }

  for (const Change* change : {&tables.head, &tables.embedding}) {
    const StoredTensor* whole = find(change->replacement);
    if (whole != nullptr && !whole->shape.empty()) tables.vocabulary = whole->shape.front();
  }
  for (const Change* change : {&tables.head, &tables.embedding}) {
    if (change->tokens)
      tables.vocabulary = std::max<int64_t>(tables.vocabulary, std::ranges::max(change->tokens->ids) + 1);
  }
  embedding.rows = head.rows = tables.vocabulary;
  tables.embedding.pair = pair_of(embedding);
  tables.head.pair = pair_of(head);
  tables.tied =
      base.tied_head && copies_embedding == copies_head && changes_alike(tables.embedding, tables.head);
  return tables;
}

}  // namespace tonic
