#include "data/cursor.h"

#include <algorithm>
#include <utility>

#include "data/permutation.h"

namespace tonic {
namespace {

constexpr size_t kOpenFiles = 8;
constexpr int64_t kTurnsInAWindow = 64;

}  // namespace

Cursor::Cursor(const Source& source, Random random, int64_t window_bytes, std::stop_token stop)
    : source_(source), random_(random), window_bytes_(window_bytes), stop_(std::move(stop)) {}

RecordWindow Cursor::read(const CursorPosition& from) {
  if (std::exchange(position_, std::nullopt) != from) {
    lanes_.clear();
    for (const CursorPosition::OpenFile& file : from.open) lanes_.push_back({.at = file});
  }
  const std::vector<int64_t> files = permutation(std::ssize(source_.files), random_.fork(from.epoch));
  RecordWindow window{.end = {.epoch = from.epoch, .files_begun = from.files_begun}};
  CursorPosition& end = window.end;
  for (int64_t room = window_bytes_;;) {
    while (lanes_.size() < kOpenFiles && end.files_begun < std::ssize(files)) {
      lanes_.push_back({.at = {.file = files[end.files_begun++]}});
    }
    if (lanes_.empty() || room <= 0) break;
    Lane lane = std::move(lanes_.front());
    lanes_.pop_front();
    if (take_turn(lane, from.epoch, room, window)) lanes_.push_back(std::move(lane));
  }

  if (lanes_.empty()) end = {.epoch = from.epoch + 1};
  for (const Lane& lane : lanes_) end.open.push_back(lane.at);
  position_ = end;
  std::ranges::sort(window.records, {}, &Record::id);
  return window;
}

bool Cursor::take_turn(Lane& lane, int64_t epoch, int64_t& room, RecordWindow& window) const {
  if (!lane.reader) {
    lane.reader = std::make_unique<RecordReader>(source_, lane.at.file, window_bytes_, stop_);
    lane.parts = permutation(lane.reader->parts(), random_.fork(epoch).fork(lane.at.file));
    if (lane.at.parts_done >= std::ssize(lane.parts)) return false;
    lane.reader->start(lane.parts[lane.at.parts_done], lane.at.items);
  }
  RecordReader& reader = *lane.reader;
  window.stored_bytes -= reader.stored_bytes_read();
  for (const int64_t last = room - window_bytes_ / kTurnsInAWindow; room >= last;) {
    if (std::optional<Record> record = reader.next()) {
      room -= record->bytes();
      window.records.push_back(std::move(*record));
      continue;
    }
    window.stored_bytes += reader.stored_bytes_read();
    if (++lane.at.parts_done == std::ssize(lane.parts)) return false;
    reader.start(lane.parts[lane.at.parts_done]);
  }
  window.stored_bytes += reader.stored_bytes_read();
  lane.at.items = reader.items_read();
  return true;
}

}  // namespace tonic
