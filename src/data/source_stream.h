#pragma once

// One source's rows. While those of one window are dealt, the next window is read and tokenized on another
// thread. A source that fits in one window is tokenized once, and only packed anew for each epoch.

#include <cstdint>
#include <future>
#include <optional>
#include <stop_token>
#include <vector>

#include "data/cursor.h"
#include "data/packing.h"
#include "data/token_stream.h"

namespace tonic {

struct SourcePosition {
  CursorPosition window_start;
  int64_t window = 0;  // Counted over all epochs.
  int64_t rows = 0;    // Dealt from it.
};

// What a first window shows of a source. It is drawn with a seed of its own, so that runs with different
// seeds hold out the same text.
struct Survey {
  bool is_whole = false;
  double scale = 1;  // The source's size over the window's.

  int64_t documents = 0;
  int64_t tokens = 0;  // Usable ones.
  int64_t rows = 0;    // For a whole source, without what is held out.
  int64_t chats = 0;
  int64_t chats_cut = 0;
  int64_t chats_dropped = 0;
  int64_t skipped = 0;
  std::vector<int32_t> target_counts;  // By token id.
};

class SourceStream {
 public:
  // Surveys the source. `options` are this source's share of them.
  SourceStream(const Source& source, Encoder& encoder, const StreamOptions& options,
               const std::stop_token& stop);

  const Survey& survey() const { return survey_; }
  const HeldOut& held_out() const { return held_out_; }

  // Starts on the first window in the background.
  void prefetch();

  // Valid until the next call.
  const Row& next();

  const SourcePosition& position() const { return position_; }
  void seek(const SourcePosition& position);

 private:
  struct Window {
    std::vector<Example> examples;
    std::vector<Row> rows;
    CursorPosition end;
  };

  void tally(std::span<const Example> examples);
  void start_loading(const CursorPosition& start, int64_t number);
  Window load(const CursorPosition& start, int64_t number);

  const Source& source_;
  Encoder& encoder_;
  StreamOptions options_;
  std::stop_token stop_;
  Random random_;
  Survey survey_;
  HeldOut held_out_;
  std::vector<Example> whole_;
  Cursor cursor_;

  SourcePosition position_;
  std::optional<Window> current_;
  std::future<Window> coming_;  // Last, so that its thread ends before what it uses.
};

}  // namespace tonic
