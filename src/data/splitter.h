#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "data/data_file.h"

namespace tonic {

// A place in a file, for messages.
struct Place {
  int64_t offset = 0;  // The stored byte that `line` counts from.
  int64_t line = 1;    // Or the row, in Parquet.
};

// "PATH, line 7". It may have to read the file up to there.
std::string describe(const DataFile& file, Place place);

// Cuts a file into items: a text file's documents, or the JSON objects of a JSONL or Parquet file. A file has
// parts that can be read in any order, so that shuffling reaches all over a large one.
class Splitter {
 public:
  virtual ~Splitter() = default;

  virtual int64_t parts() const = 0;
  virtual void start(int64_t part) = 0;

  // The part's next item, valid until the next call. After BadData, the rest of the part is lost.
  virtual std::optional<std::string_view> next() = 0;

  // Where the last item starts, or the damage was met.
  virtual Place place() const = 0;

  // How much of the stored file the part's items so far account for.
  virtual double stored_bytes_read() const = 0;
};

// For text and JSONL. A file that is not compressed has many parts if it is over `split_above` bytes.
std::unique_ptr<Splitter> split_text(StoredBytes& stored, int64_t split_above);

}  // namespace tonic
