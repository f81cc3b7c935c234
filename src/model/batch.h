#pragma once

#include <span>
#include <vector>

#include "ops/pool.h"

namespace tonic {

// Consecutive tokens of one sequence. Ids are within the vocabulary, and positions within the context.
struct Piece {
  std::span<const int32_t> tokens;

  // With a KV cache: how many of the sequence's tokens the cache already holds, and the sequence's pages as
  // [place][group], enough for this piece too.
  int32_t first_position = 0;
  std::span<const int32_t> pages;
};

// Where one group of layers stores a step's keys and values, and finds its sequences' pages.
struct PageInputs {
  Tensor slots;
  Tensor table;
};

// The decoder's inputs on the device: pieces laid end to end, then padding up to a fixed number of rows.
struct BatchInputs {
  Tensor tokens;
  Tensor positions;
  Tensor tiles;
  Tensor tile_count;
  Tensor order;                   // Without a cache: the rows, sorted by token.
  Tensor position_order;          // And by position, if asked for.
  std::vector<PageInputs> pages;  // With a cache, for each of its groups.

  int64_t rows() const { return tokens.rows; }
};

// Holds the inputs of any step of up to `max_rows` tokens.
class Batch {
 public:
  // Whole sequences that attend within the batch.
  Batch(Pool& pool, int64_t max_rows, bool learned_positions = false);

  // Pieces of sequences whose keys and values are in a KvCache.
  Batch(Pool& pool, int64_t max_rows, int64_t max_sequences, int64_t context, int groups);

  // What a program of `rows` rows reads, for steps of at most `sequences` pieces where there is a cache.
  BatchInputs inputs(int64_t rows, int64_t sequences = 0) const;

  // Lays the pieces out for such a program. Padding rows yield finite values without a cache, and anything
  // with one; they never affect other rows.
  void upload(Backend& backend, std::span<const Piece> pieces, int64_t rows);

 private:
  void add_tiles(int32_t first_row, int32_t length, int32_t first_position, int32_t first_page);
  void upload_pages(Backend& backend, std::span<const Piece> pieces, int64_t rows, size_t group);

  BatchInputs device_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> positions_;
  std::vector<Tile> tiles_;
  std::vector<int32_t> order_;
  std::vector<int32_t> slots_;
  std::vector<int32_t> page_table_;
};

}  // namespace tonic
