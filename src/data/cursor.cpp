#include "data/cursor.h"

#include <algorithm>
#include <future>
#include <utility>

#include "data/permutation.h"

namespace tonic {
namespace {

constexpr int64_t kTurnsInAWindow = 64;

// Each takes megabytes of buffers, so a job of many sources, whose windows are small, opens fewer of each.
size_t most_open_files(int64_t window_bytes) { return std::clamp<int64_t>(window_bytes >> 19, 2, 8); }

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
  const auto fill_lanes = [&] {
    while (lanes_.size() < most_open_files(window_bytes_) && end.files_begun < std::ssize(files)) {
      lanes_.push_back({.at = {.file = files[end.files_begun++]}});
    }
  };
  fill_lanes();
  open_together(from.epoch);
  for (int64_t room = window_bytes_; room > 0 && !lanes_.empty(); fill_lanes()) {
    Lane lane = std::move(lanes_.front());
    lanes_.pop_front();
    const bool has_more = take_turn(lane, from.epoch, room, window);
    lane.reader->report(window.fields);
    if (has_more) lanes_.push_back(std::move(lane));
  }

  if (lanes_.empty()) end = {.epoch = from.epoch + 1};
  for (const Lane& lane : lanes_) end.open.push_back(lane.at);
  position_ = end;
  std::ranges::sort(window.records, {}, &Record::id);
  return window;
}

void Cursor::open(Lane& lane, int64_t epoch) const {
  lane.reader = std::make_unique<RecordReader>(source_, lane.at.file, window_bytes_, stop_);
  lane.parts = permutation(lane.reader->parts(), random_.fork(epoch).fork(lane.at.file));
  if (lane.has_more()) lane.reader->start(lane.parts[lane.at.parts_done], lane.at.items);
}

// Opening a file waits for the network, or unpacks much of it to find its place.
void Cursor::open_together(int64_t epoch) {
  std::vector<std::future<void>> openings;
  for (Lane& lane : lanes_) {
    if (!lane.reader) openings.push_back(std::async(std::launch::async, [&] { open(lane, epoch); }));
  }
  for (std::future<void>& opening : openings) opening.get();
}

bool Cursor::take_turn(Lane& lane, int64_t epoch, int64_t& room, RecordWindow& window) const {
  if (!lane.reader) open(lane, epoch);
  if (!lane.has_more()) return false;
  RecordReader& reader = *lane.reader;
  window.stored_bytes -= reader.stored_bytes_read();
  for (const int64_t last = room - window_bytes_ / kTurnsInAWindow; room >= last;) {
    if (std::optional<Record> record = reader.next()) {
      room -= record->bytes();
      window.records.push_back(std::move(*record));
      continue;
    }
    window.stored_bytes += reader.stored_bytes_read();
    ++lane.at.parts_done;
    if (!lane.has_more()) return false;
    reader.start(lane.parts[lane.at.parts_done]);
  }
  window.stored_bytes += reader.stored_bytes_read();
  lane.at.items = reader.items_read();
  return true;
}

}  // namespace tonic
