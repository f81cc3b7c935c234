#pragma once

// Reads a source a window at a time, epoch after epoch. Each epoch takes the files in a new order, and each
// file's parts too. Several files are open at once and take turns, so a window is drawn from many places even
// if the files can only be read from their start.

#include <cstdint>
#include <deque>
#include <memory>
#include <stop_token>
#include <vector>

#include "core/random.h"
#include "data/formats/record_reader.h"

namespace tonic {

struct CursorPosition {
  struct OpenFile {
    int64_t file = 0;
    int64_t parts_done = 0;
    int64_t items = 0;  // Of the next part.

    bool operator==(const OpenFile&) const = default;
  };

  int64_t epoch = 0;
  int64_t files_begun = 0;
  std::vector<OpenFile> open;  // In the order of their turns.

  bool operator==(const CursorPosition&) const = default;
};

struct RecordWindow {
  std::vector<Record> records;  // In the order of the files, and all of one epoch.
  double stored_bytes = 0;      // How much of the files they account for.
  FieldUse fields;
  CursorPosition end;
};

class Cursor {
 public:
  Cursor(const Source& source, Random random, int64_t window_bytes, std::stop_token stop = {});

  // The window that starts at `from`. That is quick if the last one ended there; otherwise each compressed
  // file is unpacked again up to its place.
  RecordWindow read(const CursorPosition& from);

 private:
  struct Lane {
    CursorPosition::OpenFile at;
    std::unique_ptr<RecordReader> reader;  // Null until it is opened.
    std::vector<int64_t> parts;            // In this epoch's order.

    bool has_more() const { return at.parts_done < std::ssize(parts); }
  };

  void open(Lane& lane, int64_t epoch) const;
  void open_together(int64_t epoch);

  // Adds records to the window, counting their bytes off `room`. Returns whether the file has more.
  bool take_turn(Lane& lane, int64_t epoch, int64_t& room, RecordWindow& window) const;

  const Source& source_;
  Random random_;
  int64_t window_bytes_;
  std::stop_token stop_;

  std::deque<Lane> lanes_;
  std::optional<CursorPosition> position_;  // Of the lanes, unless reading has failed.
};

}  // namespace tonic
