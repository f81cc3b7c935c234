#pragma once

// Linear with a weight in one of the encodings of core/integer_codes.h, by integer dot products.
//
// A token's inputs are first rounded to int8, with a scale for each part of 16 or 32. A tile, some tokens by
// some panels with an output in each lane, then takes the depth in those parts. A part's integer sums are
// exact, and are scaled and added to floats in order. So an output's bits do not depend on the shape of its
// tile.

#include "backend/cpu/packing.h"
#include "backend/cpu/simd/byte_products.h"
#include "backend/cpu/simd/tiles.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

constexpr int kChunkQuads = kIntegerChunk / 4;

// Weights in groups of 16 take a chunk in two parts. So do those of eight bits, whose own error is smaller
// than that of the inputs. The others take it in one.
struct InputChunk {
  uint32_t quads[kChunkQuads];  // In the weights' order.
  float scales[2];              // For each part.
  int32_t starts[2];            // What takes the centre off the weights' codes.
  float totals[2];              // The sum of its inputs, which meets the weights' offset.
};

// A NaN or an infinity makes the scale, and so every output of the token, one too.
template <class T>
TONIC_OUT_OF_LINE void quantize_inputs(const T* inputs, int64_t chunks, int parts, int centre,
                                       InputChunk* target) {
  constexpr int kVectors = kIntegerChunk / kLanes;
  for (int64_t index = 0; index < chunks; ++index, inputs += kIntegerChunk) {
    InputChunk& chunk = target[index];
    for (int part = 0; part < parts; ++part) {
      const int first = part * kVectors / parts;
      const int end = first + kVectors / parts;
      Ints largest{};
      for (int v = first; v < end; ++v) {
        const auto magnitude = Ints(Words(load(inputs + v * kLanes)) & 0x7fffffffU);
        largest = magnitude > largest ? magnitude : largest;
      }
      const float scale =
          Floats(Ints{} + fold(largest, [](Ints a, Ints b) { return a > b ? a : b; }))[0] / 127;
      const float inverse = scale >= 0x1p-126F ? 1 / scale : 0;

      Ints sums{};
      for (int v = first; v < end; ++v) {
        constexpr float kRounder = 0x1.8p23F;
        const Ints levels =
            Ints(Words(load(inputs + v * kLanes) * inverse + kRounder) - Words(splat(kRounder))) &
            (splat(inverse) > 0);
        store_bytes(reinterpret_cast<int8_t*>(chunk.quads) + v * kLanes, levels);
        sums += levels;
      }
      const int32_t sum = fold(sums, [](Ints a, Ints b) { return a + b; });
      chunk.scales[part] = scale;
      chunk.starts[part] = -centre * sum;
      chunk.totals[part] = static_cast<float>(sum) * scale;
    }
    for (int octet = 0; octet < kChunkQuads; octet += 4) {
      using Bytes = int8_t __attribute__((vector_size(16)));
      const auto bytes = read<Bytes>(chunk.quads + octet);
      write(chunk.quads + octet,
            __builtin_shufflevector(bytes, bytes, 0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15));
    }
  }
}

// One panel of a weight. Both tensors are packed in words, so two f16 scales share one.
template <IntegerFormat kFormat>
struct IntegerPanel {
  const uint32_t* codes;
  const uint32_t* records;

  TONIC_INLINE Words word(const uint32_t* words, int64_t index, int vector) const {
    return read<Words>(words + index * kPanelWidth + vector * kLanes);
  }

  // As add_byte_products() takes it.
  TONIC_INLINE Words quad(int64_t chunk, int index, int vector) const {
    constexpr uint32_t kBytes = 0x01010101;
    if constexpr (kFormat.values_in_word() == 4) return word(codes, chunk * kChunkQuads + index, vector);
    const Words low =
        word(codes, chunk * kChunkQuads / 2 + index / 2, vector) >> (index % 2 * 4) & 0x0f * kBytes;
    if constexpr (kFormat.has_table()) return look_up_bytes(level_table(kFormat.codes), low);
    if constexpr (kFormat.high_words() == 0) return low;
    constexpr int kHighBits = kFormat.high_words();
    const Words high = word(records, chunk * (1 + kHighBits) + 1 + index * kHighBits / 8, vector);
    const int place = index * kHighBits % 8;
    return low |
           ((place < 4 ? high << (4 - place) : high >> (place - 4)) & ((1 << kHighBits) - 1) * 0x10 * kBytes);
  }

  // Of a group: its scale, or its offset.
  TONIC_INLINE Floats factor(int64_t group, bool is_offset, int vector) const {
    const int64_t half = kFormat.has_offsets ? 2 * group + is_offset : group;
    return widen_f16(
        truncate(word(records, half / 2 * (1 + kFormat.high_words()), vector) >> (half % 2 * 16)));
  }

  // Integer arithmetic fills the processor's window, which leaves too few loads in flight.
  TONIC_INLINE void prefetch(int64_t chunk, int64_t group) const {
    constexpr int kWords = kIntegerChunk / kFormat.values_in_word();
    constexpr int kAhead = 64 / kWords;  // Chunks, which are 4 KiB of codes.
    constexpr int kRecordWords = 1 + kFormat.high_words();
#pragma GCC unroll 8
    for (int i = 0; i < kWords; ++i)
      __builtin_prefetch(codes + ((chunk + kAhead) * kWords + i) * kPanelWidth);
    const int64_t record = kFormat.has_offsets ? group : group / 2;
#pragma GCC unroll 3
    for (int i = 0; i < kRecordWords; ++i)
      __builtin_prefetch(records + ((record + kAhead) * kRecordWords + i) * kPanelWidth);
  }
};

// Rows and panels past the last repeat it.
struct IntegerTile {
  View<const InputChunk> inputs;
  int rows;
  View<const uint32_t> codes;  // A panel in each row.
  View<const uint32_t> records;
  int panels;
  int64_t chunks;
  int group_shift;  // From a part of a chunk to its group.
};

// Both the integer and the float sums of the widest tile just fit in 32 registers. With 16, the floats wait
// in memory.
constexpr int kIntegerTileRows = kLanes < 8 ? 1 : 4;
constexpr int integer_tile_panels(int rows) { return kRegisters == 32 && rows > 1 ? 3 : 1; }
constexpr int kIntegerTileCols = integer_tile_panels(kIntegerTileRows) * kPanelWidth;

template <IntegerFormat kFormat, int kParts, int kRows>
void multiply_integer_tile(const IntegerTile& tile, float (*results)[kIntegerTileCols]) {
  constexpr int kPanels = integer_tile_panels(kRows);
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kQuads = kChunkQuads / kParts;
  const InputChunk* inputs[kRows];
  IntegerPanel<kFormat> panels[kPanels];
  for (int row = 0; row < kRows; ++row) inputs[row] = tile.inputs[row < tile.rows ? row : 0];
  for (int p = 0; p < kPanels; ++p)
    panels[p] = {tile.codes[p < tile.panels ? p : 0], tile.records[p < tile.panels ? p : 0]};

  Floats totals[kRows][kVectors] = {};
  for (int64_t chunk = 0; chunk < tile.chunks; ++chunk) {
    if constexpr (kRows == 1) {
#pragma GCC unroll 4
      for (const auto& panel : panels) panel.prefetch(chunk, chunk * kParts >> tile.group_shift);
    }
#pragma GCC unroll 2
    for (int part = 0; part < kParts; ++part) {
      ByteSums<kFormat.bits()> sums[kRows][kVectors];
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i)
        sums[i / kVectors][i % kVectors].start(inputs[i / kVectors][chunk].starts[part]);
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; ++quad) {
        Words codes[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          codes[v] = panels[v / kPanelVectors].quad(chunk, part * kQuads + quad, v % kPanelVectors);
#pragma GCC unroll 16
        for (int i = 0; i < kRows * kVectors; ++i)
          sums[i / kVectors][i % kVectors].add(
              codes[i % kVectors], inputs[i / kVectors][chunk].quads[part * kQuads + quad], quad, kQuads);
      }

      const int64_t group = (chunk * kParts + part) >> tile.group_shift;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const IntegerPanel<kFormat>& panel = panels[v / kPanelVectors];
        const Floats scale = panel.factor(group, false, v % kPanelVectors);
        const Floats offset = kFormat.has_offsets ? panel.factor(group, true, v % kPanelVectors) : Floats{};
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const InputChunk& input = inputs[row][chunk];
          Floats& total = totals[row][v];
          total = mul_add(__builtin_convertvector(sums[row][v].total(), Floats), scale * input.scales[part],
                          total);
          if (kFormat.has_offsets) total = mul_add(offset, splat(input.totals[part]), total);
        }
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i)
    store(results[i / kVectors] + i % kVectors * kLanes, totals[i / kVectors][i % kVectors]);
}

// The tiles of one encoding, for one row and for several.
struct IntegerTiles {
  using Multiply = void (*)(const IntegerTile&, float (*)[kIntegerTileCols]);

  Multiply one_row;
  Multiply several_rows;
  int parts;
  int centre;

  template <IntegerFormat kFormat, int kParts>
  static IntegerTiles of() {
    return {multiply_integer_tile<kFormat, kParts, 1>,
            multiply_integer_tile<kFormat, kParts, kIntegerTileRows>, kParts,
            ByteSums<kFormat.bits()>::kCentre};
  }
};

inline IntegerTiles integer_tiles_for(const Encoding& encoding) {
  return with_integer_format(encoding, [&]<class Format>(Format) {
    constexpr IntegerFormat kFormat = Format::kValue;
    return IntegerTiles::of < kFormat,
           kFormat.pairs_groups() || kFormat.codes == Encoding::Codes::int8 ? 2 : 1 > ();
  });
}

// A task takes a strip of one expert's weights, which stays in the second-level cache, for some of its
// tokens. One token takes its strip a panel at a time, so that the weights are read in the order of their
// addresses.
template <class T, class Experts>
void run_integer_linear(const Linear& op, const Experts& experts, Job& job) {
  constexpr int64_t kTaskRows = 256;
  constexpr int64_t kStreamedPanels = 8;
  const IntegerTiles tiles = integer_tiles_for(op.weight.encoding);
  const int64_t chunks = op.x.cols / kIntegerChunk;
  const View<InputChunk> inputs{job.shared<InputChunk>(1, round_up(op.x.rows * chunks, kCacheLine)).data,
                                chunks};
  int64_t* first_tasks = job.shared<int64_t>(1, experts.count() + 1).data;
  if (job.is_rehearsal()) return;
  job.for_each_row(op.x.rows, op.x.cols, [&](int64_t row, int) {
    quantize_inputs(row_of<T>(op.x, row), chunks, tiles.parts, tiles.centre, inputs[row]);
  });

  const auto strip_width = [&](int64_t expert) {
    return experts.rows(expert) == 1 ? kStreamedPanels * kPanelWidth : kIntegerTileCols;
  };
  first_tasks[0] = 0;
  for (int64_t expert = 0; expert < experts.count(); ++expert) {
    first_tasks[expert + 1] = first_tasks[expert] + ceil_div(experts.rows(expert), kTaskRows) *
                                                        ceil_div(op.out.cols, strip_width(expert));
  }
  job.for_each(first_tasks[experts.count()], [&](int64_t task, int) {
    int64_t expert = 0;
    while (first_tasks[expert + 1] <= task) ++expert;
    const int64_t strips = ceil_div(op.out.cols, strip_width(expert));
    const int64_t first_col = (task - first_tasks[expert]) % strips * strip_width(expert);
    const int64_t top = (task - first_tasks[expert]) / strips * kTaskRows;
    const int64_t end_col = std::min(first_col + strip_width(expert), op.out.cols);
    const int64_t end = experts.first_row(expert) + std::min(top + kTaskRows, experts.rows(expert));

    IntegerTile tile{
        .chunks = chunks,
        .group_shift = __builtin_ctzll(op.weight.encoding.group_cols * tiles.parts / kIntegerChunk)};
    alignas(kCacheLine) float results[kIntegerTileRows][kIntegerTileCols];
    for (int64_t row = experts.first_row(expert) + top; row < end; row += kIntegerTileRows) {
      tile.inputs = {inputs[row], chunks};
      tile.rows = std::min<int64_t>(kIntegerTileRows, end - row);
      const int64_t tile_cols = integer_tile_panels(tile.rows) * kPanelWidth;
      for (int64_t left = first_col; left < end_col; left += tile_cols) {
        const int64_t cols = std::min(tile_cols, end_col - left);
        tile.codes = words_of(op.weight, expert).from(left / kPanelWidth, 0);
        tile.records = words_of(op.weight.scales, expert).from(left / kPanelWidth, 0);
        tile.panels = ceil_div(cols, kPanelWidth);
        (tile.rows == 1 ? tiles.one_row : tiles.several_rows)(tile, results);
        const T* bias = row_of<T>(op.bias, expert * op.out.cols + left);
        for (int i = 0; i < tile.rows; ++i) {
          for (int64_t col = 0; col < cols; col += kLanes) {
            const Floats sums =
                load(results[i] + col) + (bias != nullptr ? load(bias + col, cols - col) : Floats{});
            store(row_of<T>(op.out, row + i) + left + col, sums, cols - col);
          }
        }
      }
    }
  });
}

}  // namespace tonic::cpu::TONIC_ISA
