#include "model/position_tables.h"

#include <algorithm>
#include <cmath>

#include "core/host.h"
#include "core/thread_pool.h"

namespace tonic {
namespace {

// The first layer whose tables are the same as this one's.
size_t first_rotating_like(const ModelSpec& spec, size_t layer) {
  const auto key = [](const AttentionSpec& one) {
    return std::tie(one.rotary, one.head_dim, one.query_growth);
  };
  const auto first = std::ranges::find_if(spec.layers, [&](const LayerSpec& other) {
    return other.attends() && key(other.attention()) == key(spec.layers[layer].attention());
  });
  return first - spec.layers.begin();
}

// fill(position, row) gives each row in double: in float, angles are off by a thousandth of a radian from
// position 16,384 on.
template <class Fill>
void upload_by_position(Backend& backend, const Tensor& table, const Fill& fill) {
  constexpr int64_t kWorthThreads = 1 << 18;
  ThreadPool threads(table.count() > kWorthThreads ? usable_cores() : 1);
  std::vector<double> scratch(threads.size() * table.cols);
  std::vector<std::byte> stored(table.bytes());
  threads.for_each(table.rows, [&](int64_t position, int worker) {
    double* row = &scratch[worker * table.cols];
    fill(position, row);
    convert(row, DType::f64, &stored[position * table.row_bytes()], table.dtype, table.cols);
  });
  backend.upload(table, stored.data());
}

}  // namespace

std::vector<PositionTables> declare_position_tables(Pool& pool, const ModelSpec& spec, DType dtype,
                                                    int64_t context) {
  std::vector<PositionTables> tables(spec.layers.size());
  for (size_t layer = 0; layer < tables.size(); ++layer) {
    if (!spec.layers[layer].attends()) continue;
    const AttentionSpec& attention = spec.layers[layer].attention();
    if (const size_t first = first_rotating_like(spec, layer); first < layer) {
      tables[layer] = tables[first];
      continue;
    }
    tables[layer].rotary = pool.add(dtype, context, attention.rotary.width(attention.head_dim));
    if (attention.query_growth.rate != 0 && context > attention.query_growth.period)
      tables[layer].query_scales = pool.add(dtype, context, 1);
  }
  return tables;
}

void upload_position_tables(Backend& backend, const ModelSpec& spec,
                            const std::vector<PositionTables>& tables) {
  for (size_t layer = 0; layer < tables.size(); ++layer) {
    const auto& [rotary, query_scales] = tables[layer];
    if (!rotary || first_rotating_like(spec, layer) < layer) continue;
    const AttentionSpec& attention = spec.layers[layer].attention();
    const std::vector<double> frequencies =
        rotary_frequencies(attention.rotary, attention.head_dim, rotary.rows);
    const double amplitude = rotary_amplitude(attention.rotary);
    upload_by_position(backend, rotary, [&](int64_t position, double* row) {
      for (size_t i = 0; i < frequencies.size(); ++i) {
        row[i] = amplitude * std::cos(position * frequencies[i]);
        row[frequencies.size() + i] = amplitude * std::sin(position * frequencies[i]);
      }
    });
    if (!query_scales) continue;
    upload_by_position(backend, query_scales,
                       [growth = attention.query_growth](int64_t position, double* row) {
                         const int64_t periods = position / growth.period;
                         *row = 1 + growth.rate * std::log1p(periods);
                       });
  }
}

}  // namespace tonic
