#include "model/batch.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

BatchInputs common_inputs(Pool& pool, int64_t max_rows) {
  return {.tokens = pool.add(DType::i32, max_rows, 1),
          .positions = pool.add(DType::i32, max_rows, 1),
          .tiles = pool.add_records<Tile>(max_rows),
          .tile_count = pool.add(DType::i32, 1, 1)};
}

// Sorts row numbers by their keys, a digit at a time: a comparison sort would be a visible share of a GPU
// step.
void sort_rows(std::span<const int32_t> keys, std::vector<int32_t>& order) {
  constexpr int kDigitBits = 12;  // Two digits cover ModelSpec::kMaxExtent.
  order.resize(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int32_t> sorted(order.size());
  for (const int shift : {0, kDigitBits}) {
    const auto digit = [&](int32_t row) { return (keys[row] >> shift) & ((1 << kDigitBits) - 1); };
    std::vector<int32_t> next(1 << kDigitBits);
    for (const int32_t row : order) ++next[digit(row)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (const int32_t row : order) sorted[next[digit(row)]++] = row;
    order.swap(sorted);
  }
}

}  // namespace

Batch::Batch(Pool& pool, int64_t max_rows, bool learned_positions) : device_(common_inputs(pool, max_rows)) {
  device_.order = pool.add(DType::i32, max_rows, 1);
  if (learned_positions) device_.position_order = pool.add(DType::i32, max_rows, 1);
}

Batch::Batch(Pool& pool, int64_t max_rows, int64_t max_sequences, int64_t context, int groups)
    : device_(common_inputs(pool, max_rows)) {
  for (int group = 0; group < groups; ++group) {
    device_.pages.push_back({.slots = pool.add(DType::i32, max_rows, 1),
                             .table = pool.add(DType::i32, max_sequences, ceil_div(context, kPageTokens))});
  }
}

BatchInputs Batch::inputs(int64_t rows, int64_t sequences) const {
  const int64_t most_tiles = device_.pages.empty() ? rows : std::min(rows, sequences + rows / Tile::kRows);
  BatchInputs inputs{.tokens = device_.tokens.slice(0, rows),
                     .positions = device_.positions.slice(0, rows),
                     .tiles = device_.tiles.slice(0, most_tiles),
                     .tile_count = device_.tile_count,
                     .order = device_.order.slice(0, rows),
                     .position_order = device_.position_order.slice(0, rows)};
  for (const auto& [slots, table] : device_.pages) {
    inputs.pages.push_back({slots.slice(0, rows), table.slice(0, sequences)});
  }
  return inputs;
}

void Batch::add_tiles(int32_t first_row, int32_t length, int32_t first_position, int32_t first_page) {
  for (int32_t done = 0; done < length; done += Tile::kRows) {
    tiles_.push_back({.first_row = first_row + done,
                      .rows = std::min(Tile::kRows, length - done),
                      .first_position = first_position + done,
                      .end_position = first_position + length,
                      .first_page = first_page});
  }
}

void Batch::upload_pages(Backend& backend, std::span<const Piece> pieces, int64_t rows, size_t group) {
  const auto& [slots, table] = device_.pages[group];
  require(std::ssize(pieces) <= table.rows, "a batch of {} sequences cannot take {}", table.rows,
          pieces.size());
  page_table_.clear();
  slots_.assign(rows, -1);
  for (int64_t row = 0; const Piece& piece : pieces) {
    const size_t first_page = page_table_.size();
    for (size_t index = group; index < piece.pages.size(); index += device_.pages.size()) {
      page_table_.push_back(piece.pages[index]);
    }
    for (const int64_t end = row + std::ssize(piece.tokens); row < end; ++row) {
      const int32_t page = page_table_[first_page + positions_[row] / kPageTokens];
      slots_[row] = page * kPageTokens + positions_[row] % kPageTokens;
    }
  }
  backend.upload_rows(slots, 0, rows, slots_.data());
  backend.upload(table.view(0, 1, std::ssize(page_table_)), page_table_.data());
}

void Batch::upload(Backend& backend, std::span<const Piece> pieces, int64_t rows) {
  const size_t groups = device_.pages.size();
  tokens_.clear();
  positions_.clear();
  tiles_.clear();
  for (size_t first_page = 0; const Piece& piece : pieces) {
    const int64_t first_row = std::ssize(tokens_);
    tokens_.insert(tokens_.end(), piece.tokens.begin(), piece.tokens.end());
    positions_.resize(tokens_.size());
    std::iota(positions_.begin() + first_row, positions_.end(), piece.first_position);
    add_tiles(first_row, std::ssize(piece.tokens), piece.first_position, first_page);
    if (groups > 0) first_page += piece.pages.size() / groups;
  }
  require(std::ssize(tokens_) <= rows && rows <= device_.rows(), "a batch of {} rows cannot take {} tokens",
          std::min(rows, device_.rows()), tokens_.size());

  for (size_t group = 0; group < groups; ++group) upload_pages(backend, pieces, rows, group);
  if (groups == 0) {
    // Padding takes part in attention, because a gradient of zero would not cancel a NaN left in its rows.
    for (int64_t row = std::ssize(tokens_); row < rows; row += Tile::kRows) {
      add_tiles(row, std::min<int64_t>(Tile::kRows, rows - row), 0, 0);
    }
  }

  tokens_.resize(rows, 0);
  positions_.resize(rows, 0);
  std::ranges::sort(tiles_, std::greater{},
                    [](const Tile& tile) { return std::pair(tile.end_position, tile.first_row); });
  const auto tile_count = static_cast<int32_t>(tiles_.size());
  backend.upload_rows(device_.tokens, 0, rows, tokens_.data());
  backend.upload_rows(device_.positions, 0, rows, positions_.data());
  backend.upload_rows(device_.tiles, 0, tile_count, tiles_.data());
  backend.upload(device_.tile_count, &tile_count);
  const auto upload_order = [&](const Tensor& order, std::span<const int32_t> keys) {
    if (!order) return;
    sort_rows(keys, order_);
    backend.upload_rows(order, 0, rows, order_.data());
  };
  upload_order(device_.order, tokens_);
  upload_order(device_.position_order, positions_);
}

}  // namespace tonic
