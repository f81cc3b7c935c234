#pragma once

#include <span>
#include <vector>

#include "model/cache_groups.h"
#include "ops/pool.h"
#include "spec/model_spec.h"

namespace tonic {

// The slots of recurrent state that a piece uses, as in SequenceSpan.
struct StateSlots {
  int32_t read = -1;
  int32_t write = -1;
  int32_t snapshot = -1;
  int32_t snapshot_position = -1;
};

// Consecutive tokens of one sequence. Ids are within the vocabulary, and positions within the context.
struct Piece {
  std::span<const int32_t> tokens;

  // With a KV cache: how many of the sequence's tokens the cache already holds, and the sequence's pages as
  // [place][group], enough for this piece too.
  int32_t first_position = 0;
  std::span<const int32_t> pages;

  StateSlots states;

  // Its last `awaited` tokens are still being chosen, and will be in the batch's header from this word on.
  int32_t awaited = 0;
  int32_t chosen_in = 0;

  int32_t next_token = 0;  // After its last, if that is known. Some drafters read it.
  int32_t adapter = 0;     // A slot of an AdapterBank. A batch's pieces are in the order of these.
};

// Where one group of layers stores a step's keys and values, and finds its sequences' pages.
struct PageInputs {
  Tensor slots;
  Tensor table;
};

// Takes rows from one layout to another, as Gather's fields of these names do.
struct RowCopy {
  Tensor indices;
  Tensor copies;
};

// The decoder's inputs on the device: pieces laid end to end, then padding up to a fixed number of rows.
struct BatchInputs {
  Tensor tokens;
  Tensor positions;
  Tensor tiles;
  Tensor tile_count;
  StepKind kind = StepKind::prefill;  // These two as in Attention.
  int32_t queries = 1;
  Tensor order;                   // Without a cache: the rows, sorted by token.
  Tensor position_order;          // And by position, if asked for.
  std::vector<PageInputs> pages;  // With a cache, for each of its groups.

  // For recurrent layers.
  Tensor spans;
  Tensor chunks;
  Tensor span_counts;

  // With a header: the batch's memory, and the word of it from which to fill in each token.
  Tensor words;
  Tensor token_sources;

  // For drafters. A block tile is one row, placed at the end of its piece so that it sees all of that.
  Tensor block_tiles;
  Tensor block_tile_count;
  Tensor next_sources;  // The word that has the token after each row's, once the step's outputs are chosen.

  Tensor adapter_offsets;  // Optional: where the rows of each slot of an AdapterBank start.

  // Optional, where sequences share rows. The tiles and spans are then of a layout in which each is whole.
  RowCopy to_sequences;
  RowCopy from_sequences;

  int64_t rows() const { return tokens.rows; }
};

// Row numbers, sorted by their keys, as GatherGrad takes them.
std::vector<int32_t> rows_in_order_of(std::span<const int32_t> keys);

// The inputs of any step of up to `max_rows` tokens. They lie end to end, to go to the device in one copy.
class Batch {
 public:
  struct Range {
    int64_t begin;
    int64_t end;
  };

  // The inputs that only some models read.
  struct Extras {
    bool position_order;
    bool spans;
    bool block_tiles;
    bool next_tokens;
    int adapters;

    static Extras of(const ModelSpec& spec) { return {spec.learned_positions, spec.is_recurrent()}; }
  };

  // Whole sequences that attend within the batch.
  Batch(Pool& pool, int64_t max_rows, Extras extras = {});

  // Pieces of sequences whose keys and values are in a KvCache. The first `header` words are the caller's.
  // With a context of zero there is no page table, and the caller borrows that of a batch with the same
  // pages.
  Batch(Pool& pool, int64_t max_rows, int64_t max_sequences, int64_t context, const CacheGroups& groups,
        int64_t header = 0, Extras extras = {});

  const Tensor& words() const { return words_; }

  // What a program of `rows` rows reads, for steps of at most `sequences` pieces where there is a cache.
  BatchInputs inputs(int64_t rows, int64_t sequences = 0, StepKind kind = StepKind::prefill,
                     int64_t queries = 1) const;

  // Lays the pieces out for such a program, in host memory that mirrors words(), and returns the ranges to
  // copy: one from the end of the header on, one for each further group's pages, and any spans'. Padding rows
  // yield finite values without a cache, and anything with one; they never affect other rows. Word i of the
  // header is to take the token after output_rows[i].
  std::vector<Range> stage(std::span<const Piece> pieces, int64_t rows, int32_t* mirror,
                           std::span<const int32_t> output_rows = {}) const;

  // Stages and copies them.
  void upload(Backend& backend, std::span<const Piece> pieces, int64_t rows);

 private:
  // The word at which each input starts.
  struct Layout {
    int64_t tile_count, tokens, positions, token_sources, next_tokens, next_sources, adapter_offsets, order,
        position_order, slots, block_tile_count, block_tiles, tiles, tables, span_counts, chunks, spans, end;
  };

  Layout layout(int64_t rows) const;
  int64_t most_spans(int64_t rows, int64_t sequences) const;
  int64_t most_chunks(int64_t rows, int64_t sequences) const;
  void stage_next_tokens(std::span<const Piece> pieces, int64_t rows, int32_t* mirror,
                         std::span<const int32_t> output_rows) const;
  Range stage_spans(std::span<const Piece> pieces, int64_t rows, int32_t* mirror) const;
  int64_t stage_pages(std::span<const Piece> pieces, int group, std::span<int32_t> slots,
                      int32_t* table) const;

  int64_t max_rows_;
  Extras extras_;
  CacheGroups cache_groups_;
  int groups_ = 0;  // Zero without a cache.
  int64_t max_sequences_ = 0;
  int64_t max_pages_ = 0;  // Of one sequence in one group.
  int64_t header_ = 0;
  Tensor words_;
  std::vector<int32_t> mirror_;
};

}  // namespace tonic
