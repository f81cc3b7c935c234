#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>

#include "data/files/sources.h"
#include "data/records/record_layout.h"

namespace tonic {

// The records of one of a source's files. Faults in its contents come as broken records, so that one place
// decides what to do about them.
class RecordReader {
 public:
  // For `split_above`, see split_lines().
  RecordReader(const Source& source, int64_t file, int64_t split_above, const std::stop_token& stop);

  int64_t parts() const { return splitter_ ? splitter_->parts() : 1; }

  // Goes to where items_read() was `items` in that part.
  void start(int64_t part, int64_t items = 0);

  // The part's next record that is not blank.
  std::optional<Record> next();

  int64_t items_read() const { return next_id_.item; }
  double stored_bytes_read() const { return splitter_ ? splitter_->stored_bytes_read() : 0; }

  // Adds what has become of the fields of the records so far.
  void report(FieldUse& use) const {
    if (layout_) layout_->report(use);
  }

 private:
  RecordLayout choose_layout(std::span<const RecordField> fields, const Source& source) const;
  void open_parquet(const Source& source);
  std::optional<std::string_view> next_item();

  StoredBytes stored_;
  std::unique_ptr<Splitter> splitter_;  // Null if the file is damaged from the start.
  std::optional<RecordLayout> layout_;  // Unless it is a text file.
  RecordId next_id_;
  std::string fault_;  // Of the last item. If the part has ended with it, it is damage to the file.
  bool has_ended_ = false;
};

// What the first records of a file of JSON, or of a table, show of it.
struct FileSample {
  std::vector<RecordField> fields;
  int64_t items = 0;
};

FileSample sample_file(const DataFile& file, const FieldNames& names);

// Throws, naming the file and the line, unless the source skips bad records.
void refuse_unless_skipped(const Source& source, const Record& broken);

}  // namespace tonic
