#include "model/batch.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

std::vector<Tile> tiles_of(std::span<const Piece> pieces, int64_t rows, int groups) {
  std::vector<Tile> tiles;
  const auto add_tiles = [&](int32_t first_row, int32_t length, int32_t first_position, int32_t first_page) {
    for (int32_t done = 0; done < length; done += Tile::kRows) {
      tiles.push_back({.first_row = first_row + done,
                       .rows = std::min(Tile::kRows, length - done),
                       .first_position = first_position + done,
                       .end_position = first_position + length,
                       .first_page = first_page});
    }
  };
  int64_t row = 0;
  for (size_t first_page = 0; const Piece& piece : pieces) {
    add_tiles(row, std::ssize(piece.tokens), piece.first_position, first_page);
    row += std::ssize(piece.tokens);
    if (groups > 0) first_page += piece.pages.size() / groups;
  }

  // Padding takes part in attention, because a gradient of zero would not cancel a NaN left in its rows.
  for (; groups == 0 && row < rows; row += Tile::kRows) {
    add_tiles(row, std::min<int64_t>(Tile::kRows, rows - row), 0, 0);
  }

  // With a cache, tiles of one row come last, for a kernel of their own.
  std::ranges::sort(tiles, std::greater{}, [&](const Tile& tile) {
    return std::tuple(groups > 0 && tile.rows > 1, tile.end_position, tile.first_row);
  });
  return tiles;
}

// Returns how many there are.
int32_t write_block_tiles(std::span<const Tile> tiles, Tile* written) {
  int32_t count = 0;
  for (const Tile& tile : tiles) {
    for (int32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row)
      written[count++] = {row, 1, tile.end_position - 1, tile.end_position, tile.first_page};
  }
  return count;
}

// Padding goes with the last piece, so that it reads no other adapter.
void write_adapter_offsets(std::span<const Piece> pieces, int64_t rows, std::span<int32_t> offsets) {
  std::ranges::fill(offsets, 0);
  for (const Piece& piece : pieces) offsets[piece.adapter + 1] += static_cast<int32_t>(piece.tokens.size());
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  std::ranges::fill(offsets.subspan(pieces.back().adapter + 1), static_cast<int32_t>(rows));
}

// The longest come first, since each is one long chain of work. Without a cache, padding is short sequences.
std::vector<SequenceSpan> spans_of(std::span<const Piece> pieces, int64_t padded_rows) {
  std::vector<SequenceSpan> spans;
  int32_t row = 0;
  int32_t staged = 0;
  const auto add_span = [&](int64_t rows, int32_t first_position, const StateSlots& slots) {
    if (rows == 0) return;
    spans.push_back({row, static_cast<int32_t>(rows), first_position, staged, slots.read, slots.write,
                     slots.snapshot, slots.snapshot_position});
    row += spans.back().rows;
    staged = spans.back().staged_row_of(spans.back().end());
  };
  for (const Piece& piece : pieces) add_span(std::ssize(piece.tokens), piece.first_position, piece.states);
  while (row < padded_rows) add_span(std::min<int64_t>(Tile::kRows, padded_rows - row), 0, {});
  std::ranges::stable_sort(spans, std::greater{}, &SequenceSpan::rows);
  return spans;
}

}  // namespace

// A digit at a time, since a comparison sort would show in a GPU step's time.
std::vector<int32_t> rows_in_order_of(std::span<const int32_t> keys) {
  constexpr int kDigitBits = 12;  // Two digits cover ModelSpec::kMaxExtent.
  std::vector<int32_t> order(keys.size());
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
  return order;
}

Batch::Batch(Pool& pool, int64_t max_rows, Extras extras)
    : max_rows_(max_rows), extras_(extras), words_(pool.add(DType::i32, layout(max_rows).end, 1)) {}

Batch::Batch(Pool& pool, int64_t max_rows, int64_t max_sequences, int64_t context, const CacheGroups& groups,
             int64_t header, Extras extras)
    : max_rows_(max_rows),
      extras_{.spans = groups.has_states,
              .block_tiles = extras.block_tiles,
              .next_tokens = extras.next_tokens,
              .adapters = extras.adapters},
      cache_groups_(groups),
      groups_(groups.count()),
      max_sequences_(max_sequences),
      max_pages_(ceil_div(context, kPageTokens)),
      header_(header),
      words_(pool.add(DType::i32, layout(max_rows).end, 1)) {}

int64_t Batch::most_spans(int64_t rows, int64_t sequences) const {
  return !extras_.spans ? 0 : groups_ > 0 ? std::min(rows, sequences) : rows;
}

// A span may start and end within a chunk.
int64_t Batch::most_chunks(int64_t rows, int64_t sequences) const {
  return extras_.spans ? std::min(rows, 2 * most_spans(rows, sequences) + rows / SequenceSpan::kChunk) : 0;
}

Batch::Layout Batch::layout(int64_t rows) const {
  int64_t next = header_;
  const auto take = [&](int64_t words) { return std::exchange(next, checked_sum({next, words})); };
  return {.tile_count = take(1),
          .tokens = take(rows),
          .positions = take(rows),
          .token_sources = take(header_ > 0 ? rows : 0),
          .next_tokens = take(extras_.next_tokens ? rows : 0),
          .next_sources = take(extras_.next_tokens ? rows : 0),
          .adapter_offsets = take(extras_.adapters > 0 ? extras_.adapters + 2 : 0),
          .order = take(groups_ == 0 ? rows : 0),
          .position_order = take(extras_.position_order ? rows : 0),
          .slots = take(groups_ * rows),
          .block_tile_count = take(extras_.block_tiles ? 1 : 0),
          .block_tiles = take(extras_.block_tiles ? rows * kWordsIn<Tile> : 0),
          .tiles = take(rows * kWordsIn<Tile>),
          .tables = take(checked_product({groups_, max_sequences_, max_pages_})),
          .span_counts = take(extras_.spans ? 2 : 0),
          .chunks = take(most_chunks(rows, max_sequences_) * kWordsIn<Chunk>),
          .spans = take(most_spans(rows, max_sequences_) * kWordsIn<SequenceSpan>),
          .end = next};
}

BatchInputs Batch::inputs(int64_t rows, int64_t sequences, StepKind kind, int64_t queries) const {
  const Layout at = layout(rows);
  const auto column = [&](int64_t first, bool present = true) {
    return present ? words_.view(first, rows, 1) : Tensor{};
  };
  const int64_t most_tiles = groups_ == 0 ? rows : std::min(rows, sequences + rows / Tile::kRows);
  BatchInputs inputs{.tokens = column(at.tokens),
                     .positions = column(at.positions),
                     .tiles = words_.view(at.tiles, most_tiles, kWordsIn<Tile>),
                     .tile_count = words_.view(at.tile_count, 1, 1),
                     .kind = kind,
                     .queries = static_cast<int32_t>(queries),
                     .order = column(at.order, groups_ == 0),
                     .position_order = column(at.position_order, extras_.position_order),
                     .words = words_,
                     .token_sources = column(at.token_sources, header_ > 0),
                     .next_sources = column(at.next_sources, extras_.next_tokens)};
  for (int group = 0; group < groups_; ++group) {
    inputs.pages.push_back(
        {column(at.slots + group * rows),
         words_.view(at.tables + group * max_sequences_ * max_pages_, sequences, max_pages_)});
  }
  if (extras_.adapters > 0) inputs.adapter_offsets = words_.view(at.adapter_offsets, extras_.adapters + 2, 1);
  if (extras_.block_tiles) {
    inputs.block_tiles = words_.view(at.block_tiles, rows, kWordsIn<Tile>);
    inputs.block_tile_count = words_.view(at.block_tile_count, 1, 1);
  }
  if (extras_.spans) {
    inputs.spans = words_.view(at.spans, most_spans(rows, sequences), kWordsIn<SequenceSpan>);
    inputs.chunks = words_.view(at.chunks, most_chunks(rows, sequences), kWordsIn<Chunk>);
    inputs.span_counts = words_.view(at.span_counts, 2, 1);
  }
  return inputs;
}

std::vector<Batch::Range> Batch::stage(std::span<const Piece> pieces, int64_t rows, int32_t* mirror,
                                       std::span<const int32_t> output_rows) const {
  int64_t length = 0;
  for (const Piece& piece : pieces) length += std::ssize(piece.tokens);
  require(length <= rows && rows <= max_rows_, "a batch of {} rows cannot take {} tokens",
          std::min(rows, max_rows_), length);
  require(groups_ == 0 || std::ssize(pieces) <= max_sequences_, "a batch of {} sequences cannot take {}",
          max_sequences_, pieces.size());

  const Layout at = layout(rows);
  const std::span<int32_t> tokens(mirror + at.tokens, rows);
  const std::span<int32_t> positions(mirror + at.positions, rows);
  std::ranges::fill(tokens, 0);
  std::ranges::fill(positions, 0);
  if (header_ > 0) std::iota(mirror + at.token_sources, mirror + at.token_sources + rows, at.tokens);
  for (int64_t row = 0; const Piece& piece : pieces) {
    std::ranges::copy(piece.tokens, &tokens[row]);
    std::iota(&positions[row], &positions[row] + piece.tokens.size(), piece.first_position);
    row += std::ssize(piece.tokens);
    int32_t* const sources_end = mirror + at.token_sources + row;
    if (piece.awaited > 0) std::iota(sources_end - piece.awaited, sources_end, piece.chosen_in);
  }
  if (extras_.adapters > 0)
    write_adapter_offsets(pieces, rows, {mirror + at.adapter_offsets, mirror + at.order});
  if (extras_.next_tokens) stage_next_tokens(pieces, rows, mirror, output_rows);
  if (groups_ == 0) std::ranges::copy(rows_in_order_of(tokens), mirror + at.order);
  if (extras_.position_order) std::ranges::copy(rows_in_order_of(positions), mirror + at.position_order);

  const std::vector<Tile> tiles = tiles_of(pieces, rows, groups_);
  mirror[at.tile_count] = static_cast<int32_t>(tiles.size());
  std::ranges::copy(std::as_bytes(std::span(tiles)), reinterpret_cast<std::byte*>(mirror + at.tiles));
  if (extras_.block_tiles)
    mirror[at.block_tile_count] = write_block_tiles(tiles, reinterpret_cast<Tile*>(mirror + at.block_tiles));

  std::vector<Range> ranges = {{header_, at.tiles + std::ssize(tiles) * kWordsIn<Tile>}};
  for (int group = 0; group < groups_; ++group) {
    const int64_t table = at.tables + group * max_sequences_ * max_pages_;
    const int64_t listed =
        stage_pages(pieces, group, {mirror + at.slots + group * rows, tokens.size()}, mirror + table);
    if (group == 0) ranges.back().end = table + listed;
    if (group > 0 && listed > 0) ranges.push_back({table, table + listed});
  }
  if (extras_.spans) ranges.push_back(stage_spans(pieces, rows, mirror));
  return ranges;
}

void Batch::stage_next_tokens(std::span<const Piece> pieces, int64_t rows, int32_t* mirror,
                              std::span<const int32_t> output_rows) const {
  const Layout at = layout(rows);
  int32_t* next = mirror + at.next_tokens;
  std::fill_n(next, rows, 0);
  for (const Piece& piece : pieces) {
    next = std::ranges::copy(piece.tokens.subspan(1), next).out;
    *next++ = piece.next_token;
  }
  std::iota(mirror + at.next_sources, mirror + at.next_sources + rows, at.next_tokens);
  for (int32_t word = 0; const int32_t row : output_rows) mirror[at.next_sources + row] = word++;
}

Batch::Range Batch::stage_spans(std::span<const Piece> pieces, int64_t rows, int32_t* mirror) const {
  const Layout at = layout(rows);
  const std::vector<SequenceSpan> spans = spans_of(pieces, groups_ == 0 ? rows : 0);
  std::vector<Chunk> chunks;
  for (int32_t index = 0; index < std::ssize(spans); ++index) {
    for (int32_t first = spans[index].begin(); first < spans[index].end(); first += SequenceSpan::kChunk)
      chunks.push_back({index, first});
  }
  mirror[at.span_counts] = static_cast<int32_t>(spans.size());
  mirror[at.span_counts + 1] = static_cast<int32_t>(chunks.size());
  std::ranges::copy(std::as_bytes(std::span(chunks)), reinterpret_cast<std::byte*>(mirror + at.chunks));
  std::ranges::copy(std::as_bytes(std::span(spans)), reinterpret_cast<std::byte*>(mirror + at.spans));
  return {at.span_counts, at.spans + std::ssize(spans) * kWordsIn<SequenceSpan>};
}

// Returns the length of the table.
int64_t Batch::stage_pages(std::span<const Piece> pieces, int group, std::span<int32_t> slots,
                           int32_t* table) const {
  std::ranges::fill(slots, -1);
  int64_t listed = 0;
  for (int64_t row = 0; const Piece& piece : pieces) {
    const auto page_at = [&](int64_t place) {
      return piece.pages[place * groups_ + group] * cache_groups_.parts_of(group);
    };
    for (int64_t i = 0, position = piece.first_position; i < std::ssize(piece.tokens); ++i, ++position)
      slots[row++] = page_at(position / kPageTokens) * kPageTokens + position % kPageTokens;
    if (max_pages_ == 0) continue;
    require(std::ssize(piece.pages) <= max_pages_ * groups_, "a sequence has more pages than its context");
    for (int64_t place = 0; place < std::ssize(piece.pages) / groups_; ++place)
      table[listed++] = page_at(place);
  }
  return listed;
}

void Batch::upload(Backend& backend, std::span<const Piece> pieces, int64_t rows) {
  mirror_.resize(words_.rows);
  for (const auto [begin, end] : stage(pieces, rows, mirror_.data())) {
    backend.upload_rows(words_, begin, end - begin, &mirror_[begin]);
  }
}

}  // namespace tonic
