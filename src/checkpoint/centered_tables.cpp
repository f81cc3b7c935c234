#include "checkpoint/centered_tables.h"

#include <numeric>

namespace tonic {
namespace {

// An adapter that trains the tables stores their rows as its base has them.
bool can_center(const Model& model) {
  const std::optional<LoraSpec>& lora = model.format().lora;
  return model.format().activations == DType::bf16 &&
         (!lora || (lora->tokens.empty() && lora->whole.empty()));
}

// The mean of a sample of the rows, if in some column it dwarfs that column's spread and passes the table's.
std::optional<std::vector<float>> common_offset(const Parameter& table, int index,
                                                const RowReader& read_rows) {
  constexpr int64_t kSampledRows = 1024;
  constexpr double kDwarfs = 8;
  const int64_t count = std::min(table.rows, kSampledRows);
  std::vector<float> row(table.cols);
  std::vector<double> means(table.cols);
  std::vector<double> variances(table.cols);
  for (int64_t sample = 0; sample < count; ++sample) {
    read_rows(index, sample * table.rows / count, 1, row.data());
    for (int64_t col = 0; col < table.cols; ++col) {
      const double before = row[col] - means[col];
      means[col] += before / (sample + 1);
      variances[col] += before * (row[col] - means[col]) / count;
    }
  }
  const double mean_variance = std::accumulate(variances.begin(), variances.end(), 0.0) / table.cols;
  for (int64_t col = 0; col < table.cols; ++col) {
    if (means[col] * means[col] > std::max(kDwarfs * kDwarfs * variances[col], mean_variance))
      return std::vector<float>(means.begin(), means.end());
  }
  return std::nullopt;
}

}  // namespace

std::optional<RowReader> with_centered_tables(const ModelSpec& spec, const RowReader& read_rows) {
  if (!spec.learned_positions || !spec.tied_head) return std::nullopt;
  const ParameterTable table(spec);
  const int tokens = table.index_of(Role::embedding);
  const int positions = table.index_of(Role::positions);
  std::optional<std::vector<float>> found = common_offset(table[tokens], tokens, read_rows);
  if (!found) return std::nullopt;
  return [=, offset = std::move(*found)](int parameter, int64_t first_row, int64_t rows, float* values) {
    read_rows(parameter, first_row, rows, values);
    if (parameter != tokens && parameter != positions) return;
    for (int64_t row = 0; row < rows; ++row) {
      for (const float shift : offset) *values++ += parameter == tokens ? -shift : shift;
    }
  };
}

std::optional<RowReader> with_centered_tables(const Model& model, const RowReader& read_rows) {
  return can_center(model) ? with_centered_tables(model.spec(), read_rows) : std::nullopt;
}

void center_tables(Model& model, const RowReader& read_rows) {
  const std::optional<RowReader> centered = with_centered_tables(model, read_rows);
  if (!centered) return;
  for (const Role role : {Role::embedding, Role::positions}) {
    const int index = model.parameters().index_of(role);
    const Parameter& table = model.parameters()[index];
    for_each_row_block(table.rows, table.cols, [&](int64_t first, int64_t rows, float* values) {
      (*centered)(index, first, rows, values);
      model.load_rows(index, first, rows, values, DType::f32);
    });
  }
}

}  // namespace tonic
