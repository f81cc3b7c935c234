#pragma once

// The rows that a run trains on: its sources, shuffled, tokenized, packed and mixed, epoch after epoch. They
// are a function of the data, the tokenizer and the options alone. Memory does not grow with the data.

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/json.h"
#include "data/data_spec.h"
#include "data/excerpt.h"
#include "text/tokenizer.h"

namespace tonic {

// What the first window of each source shows.
struct FirstWindows {
  int64_t longest_prompted = 0;  // The shortest row in which no example with a prompt would be cut or split.
  bool are_whole = true;         // They are all the data.
  int64_t stream_bytes = 0;      // About the most memory that the stream will take,
  int64_t bytes_to_come = 0;     // and how much of that it takes only once rows are asked for.
};

struct StreamOptions {
  int64_t vocabulary = 0;  // The model's. Every id must be below it.
  int64_t seq_len = 0;

  // If set, `seq_len` is only the most, and this returns the length to use.
  std::function<int64_t(const FirstWindows&)> choose_seq_len;

  uint64_t seed = 0;

  // A source with no validation split sets aside this share of its tokens, unless it is tiny. All together
  // hold out at most `held_out_targets`, or `held_out_rows` if those hold more. The choice does not depend on
  // the seed.
  double held_out_share = 0;
  int64_t held_out_targets = 0;
  int64_t held_out_rows = 0;

  // How much text is shuffled at a time, over all the sources.
  int64_t window_bytes = 16 << 20;
};

struct SourceInfo {
  std::string name;
  std::string summary;  // A line for the user: its files, size, share and whatever was cut or left out.
  double weight = 0;    // Its share of the tokens. The shares add up to one.
  std::vector<Excerpt> held_out;  // Never trained on. None is longer than a sequence, and there may be none.
  int64_t tokens_served = 0;      // In all the rows so far, those before a seek() included.
};

// Rows, with the tokens that they point into.
struct OwnedRows {
  std::vector<Row> rows;
  std::shared_ptr<const std::vector<int32_t>> tokens;
};

class TokenStream {
 public:
  // Lists the sources and reads a window of each. `tokenizer` may be null if every record holds `input_ids`.
  TokenStream(const DataSpec& data, const Tokenizer* tokenizer, const StreamOptions& options);
  ~TokenStream();

  std::span<const SourceInfo> sources() const;

  // What --eval-data names, with no weight. If there is any, the sources hold nothing out.
  std::span<const SourceInfo> eval_sources() const;

  int64_t seq_len() const;
  const FirstWindows& first_windows() const;

  // Sixteen hex digits that change with the files' contents, the weights, the fields and the tokenizer, but
  // not with where the files lie.
  const std::string& fingerprint() const;

  // The rows that hold all the data once, and those of the first passes over it. For a source larger than its
  // window, these are estimates.
  int64_t rows_per_epoch() const;
  double rows_in(double epochs) const;

  // No row, and nothing held out, has more tokens than this, even where sequences may be longer.
  int64_t most_row_tokens() const;

  // Of the targets in the first windows, in nats: the loss of a model that knows only how common tokens are.
  double unigram_entropy() const;

  // Whether any of those windows holds a chat.
  bool has_chats() const;

  // The next rows, each with at least one trained target. If it throws, as for a broken record or a lost
  // network, a position taken earlier is still good.
  OwnedRows next(int64_t rows);

  // Where next() goes on. It is small and takes microseconds.
  Json position() const;

  // Goes to a position of a stream with the same fingerprint and options.
  void seek(const Json& position);

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

// Makes `data` what it was for the stream that gave this position, so that a new one can go on from it.
void continue_from(const Json& position, DataSpec& data);

}  // namespace tonic
