#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "data/files/data_file.h"
#include "data/records/shapes.h"

namespace tonic {

// A place in a file, for messages.
struct Place {
  int64_t offset = 0;  // The stored byte that `line` counts from.
  int64_t line = 1;    // Or the row, in Parquet.
};

// "PATH, line 7". It may have to read the file up to there.
std::string describe(const DataFile& file, Place place);

// A fault in one item, after which the rest of its part can still be read.
class BadItem : public Error {
 public:
  using Error::Error;
};

// Cuts a file into items: a text file's documents, or the records of any other as JSON. A file has
// parts that can be read in any order, so that shuffling reaches all over a large one.
class Splitter {
 public:
  virtual ~Splitter() = default;

  virtual int64_t parts() const = 0;
  virtual void start(int64_t part) = 0;

  // The part's next item, valid until the next call. Throws BadItem, or BadData if the rest is lost.
  virtual std::optional<std::string_view> next() = 0;

  // Where the last item starts, or the damage was met.
  virtual Place place() const = 0;

  // How much of the stored file the part's items so far account for.
  virtual double stored_bytes_read() const = 0;
};

// Lines are JSONL's records. A file that is not compressed has many parts if it is over `split_above` bytes.
std::unique_ptr<Splitter> split_documents(StoredBytes& stored, int64_t split_above);
std::unique_ptr<Splitter> split_lines(StoredBytes& stored, int64_t split_above);

// JSONL, a JSON array, or JSON objects that each take several lines.
std::unique_ptr<Splitter> split_json(StoredBytes& stored, int64_t split_above);

// CSV or TSV. `names` helps to tell the header from a title above it.
std::unique_ptr<Splitter> split_table(StoredBytes& stored, const FieldNames& names);

// For the splitters that write JSON.
inline void append_json_string(std::string_view text, std::string& json) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  json += '"';
  for (const char byte : text) {
    if (static_cast<unsigned char>(byte) < ' ' || byte == '"' || byte == '\\') {
      json.append("\\u00").append({kDigits[byte >> 4], kDigits[byte & 15]});
    } else {
      json += byte;
    }
  }
  json += '"';
}

}  // namespace tonic
