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
#include "data/tally.h"
#include "data/token_stream.h"

namespace tonic {

struct SourcePosition {
  CursorPosition window_start;
  int64_t window = 0;  // Counted over all epochs.
  int64_t rows = 0;    // Dealt from it.
};

// A source's first window. Its seed is its own, so that runs with different seeds hold out the same text.
struct Survey {
  // Throws if the window has nothing to train on.
  Survey(const Source& source, Encoder& encoder, int64_t window_bytes, int64_t seq_len,
         const std::stop_token& stop);

  bool is_whole = false;
  double scale = 1;  // The source's size over the window's.
  std::vector<Example> examples;
  Tally tally;

  int64_t example_bytes = 0;
  int64_t streaming_bytes = 0;  // The memory that it takes to go on from window to window.
};

class SourceStream {
 public:
  // `options` are this source's share, and the survey's examples fit their length. `version` is DataSpec's.
  SourceStream(const Source& source, Encoder& encoder, const StreamOptions& options, int version,
               Survey survey, const std::stop_token& stop);

  const Survey& survey() const { return survey_; }  // Only a whole one keeps its examples.
  const HeldOut& held_out() const { return held_out_; }

  // The rows that hold all the source once, or an estimate of them.
  double rows_per_epoch() const { return rows_per_epoch_; }

  // Each shuffle packs into a few rows more or fewer, so the first passes over a whole source are counted.
  double rows_in(double epochs) const;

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

  void start_loading(const CursorPosition& start, int64_t number);
  Window load(const CursorPosition& start, int64_t number);
  Random packing_random(int64_t window) const { return random_.fork(1).fork(window); }
  void report_news(Tally tally);

  const Source& source_;
  Encoder& encoder_;
  StreamOptions options_;
  std::stop_token stop_;
  Random random_;
  Survey survey_;
  HeldOut held_out_;
  double rows_per_epoch_ = 0;
  Cursor cursor_;
  Tally reported_;  // What the user has been told of.

  SourcePosition position_;
  std::optional<Window> current_;
  std::future<Window> coming_;  // Last, so that its thread ends before what it uses.
};

}  // namespace tonic
