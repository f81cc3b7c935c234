#include "data/source_stream.h"

#include <algorithm>
#include <utility>

namespace tonic {

SourceStream::SourceStream(const Source& source, Encoder& encoder, const StreamOptions& options,
                           const std::stop_token& stop)
    : source_(source),
      encoder_(encoder),
      options_(options),
      stop_(stop),
      random_(options.seed),
      cursor_(source, random_.fork(0), options.window_bytes, stop) {
  RecordWindow first = Cursor(source, Random(0), options.window_bytes, stop).read({});
  const int64_t records = std::ssize(first.records);
  std::vector<Example> examples = encoder.encode(source, std::move(first.records), stop);
  survey_.is_whole = first.end.epoch > 0;
  if (!survey_.is_whole) survey_.scale = std::max(1.0, source.bytes() / std::max(1.0, first.stored_bytes));
  survey_.skipped = records - std::ssize(examples);
  tally(examples);

  require(!examples.empty(), "{} {}", source.name, records == 0 ? "is empty" : "has only bad records");
  require(survey_.tokens > 0 || survey_.chats == 0,
          "{} has nothing to train on: none of {} chats has a token of the assistant's among its first {} "
          "(see --seq-len)",
          source.name, survey_.chats, options.seq_len + 1);
  require(survey_.tokens > 0, "{} holds no document of two tokens or more", source.name);

  const auto share = static_cast<int64_t>(options.held_out_share * survey_.scale * survey_.tokens);
  if (share >= options.seq_len) {
    held_out_ =
        HeldOut(examples, std::min({share, options.held_out_targets, survey_.tokens / 2}), options.seq_len);
  }
  const HeldOut nothing;
  survey_.rows =
      std::ssize(pack(examples, survey_.is_whole ? held_out_ : nothing, options.seq_len, Random(0)));
  if (survey_.is_whole) whole_ = std::move(examples);
}

void SourceStream::tally(std::span<const Example> examples) {
  survey_.documents = std::ssize(examples);
  survey_.target_counts.resize(options_.vocabulary);
  for (const Example& example : examples) {
    const Excerpt usable = usable_part(example, options_.seq_len);
    survey_.tokens += usable.size();
    for (const int32_t target : usable.targets) {
      if (target != kNoTarget) ++survey_.target_counts[target];
    }
    if (!example.is_chat) continue;
    ++survey_.chats;
    if (usable.size() == 0) {
      ++survey_.chats_dropped;
    } else if (usable.trained() < example.trained().trained()) {
      ++survey_.chats_cut;
    }
  }
}

void SourceStream::prefetch() {
  if (!current_ && !coming_.valid()) start_loading(position_.window_start, position_.window);
}

void SourceStream::start_loading(const CursorPosition& start, int64_t number) {
  coming_ = std::async(survey_.is_whole ? std::launch::deferred : std::launch::async, &SourceStream::load,
                       this, start, number);
}

SourceStream::Window SourceStream::load(const CursorPosition& start, int64_t number) {
  Window window{.end = {.epoch = start.epoch + 1}};
  if (!survey_.is_whole) {
    RecordWindow read = cursor_.read(start);
    window = {.examples = encoder_.encode(source_, std::move(read.records), stop_),
              .end = std::move(read.end)};
  }
  window.rows = pack(survey_.is_whole ? whole_ : window.examples, held_out_, options_.seq_len,
                     random_.fork(1).fork(number));
  return window;
}

const Row& SourceStream::next() {
  while (true) {
    if (!current_) {
      prefetch();
      current_ = coming_.get();
      start_loading(current_->end, position_.window + 1);
    }
    if (position_.rows < std::ssize(current_->rows)) return current_->rows[position_.rows++];
    position_ = {.window_start = current_->end, .window = position_.window + 1};
    current_.reset();
  }
}

void SourceStream::seek(const SourcePosition& position) {
  coming_ = {};
  current_.reset();
  position_ = position;
}

}  // namespace tonic
