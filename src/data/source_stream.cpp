#include "data/source_stream.h"

#include <algorithm>
#include <utility>

namespace tonic {

namespace {

// A share of less than a sequence is held out too, unless the source is so small that each document counts.
bool can_spare(int64_t share, const Tally& tally, int64_t seq_len, int version) {
  constexpr int64_t kFewestDocuments = 25;
  const bool is_enough =
      tally.documents >= kFewestDocuments || (tally.prompted == 0 && share >= HeldOut::kShortestStretch);
  return share >= seq_len || (version > 1 && is_enough);
}

}  // namespace

Survey::Survey(const Source& source, Encoder& encoder, int64_t window_bytes, int64_t seq_len,
               const std::stop_token& stop) {
  RecordWindow first = Cursor(source, Random(0), window_bytes, stop).read({});
  const int64_t records = std::ssize(first.records);
  examples = encoder.encode(source, std::move(first.records), seq_len, stop);
  is_whole = first.end.epoch > 0;
  if (!is_whole) scale = std::max(1.0, source.bytes() / std::max(1.0, first.stored_bytes));
  tally.fields = std::move(first.fields);
  tally.add(records, examples, seq_len);

  for (const Example& example : examples)
    example_bytes += static_cast<int64_t>(sizeof example +
                                          sizeof(int32_t) * (example.ids.size() + example.targets.size()));
  // One window is dealt while the records of the next become its examples, and each open file has buffers.
  constexpr int64_t kFileBytes = 2 << 20;
  streaming_bytes = 2 * example_bytes + window_bytes + kFileBytes * std::ssize(first.end.open);

  require(!examples.empty(), "{} {}", source.name, records == 0 ? "is empty" : "has only bad records");
  if (tally.tokens > 0) return;
  require(tally.dropped == 0,
          "{} has nothing to train on: no answer starts within the first {} tokens (see --seq-len)",
          source.name, seq_len + 1);
  require(tally.prompted == 0, "{} has nothing to train on{}", source.name,
          describe_findings(source, tally, is_whole));
  fail("{} holds no document of two tokens or more", source.name);
}

SourceStream::SourceStream(const Source& source, Encoder& encoder, const StreamOptions& options, int version,
                           Survey survey, const std::stop_token& stop)
    : source_(source),
      encoder_(encoder),
      options_(options),
      stop_(stop),
      random_(options.seed),
      survey_(std::move(survey)),
      cursor_(source, random_.fork(0), options.window_bytes, stop),
      reported_(survey_.tally) {
  const int64_t tokens = survey_.tally.tokens;
  const auto share = static_cast<int64_t>(options.held_out_share * survey_.scale * tokens);
  if (can_spare(share, survey_.tally, options.seq_len, version)) {
    held_out_ =
        HeldOut(survey_.examples, std::min({share, options.held_out_targets, tokens / 2}), options.seq_len);
  }
  const HeldOut nothing;
  rows_per_epoch_ = survey_.scale * std::ssize(pack(survey_.examples, survey_.is_whole ? held_out_ : nothing,
                                                    options.seq_len, Random(0)));
  if (!survey_.is_whole) survey_.examples = std::vector<Example>();
}

double SourceStream::rows_in(double epochs) const {
  constexpr double kCountedEpochs = 16;
  const int counted = survey_.is_whole ? static_cast<int>(std::min(epochs, kCountedEpochs)) : 0;
  double rows = (epochs - counted) * rows_per_epoch_;
  for (int epoch = 0; epoch < counted; ++epoch)
    rows += std::ssize(pack(survey_.examples, held_out_, options_.seq_len, packing_random(epoch)));
  return rows;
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
    const int64_t records = std::ssize(read.records);
    window = {.examples = encoder_.encode(source_, std::move(read.records), options_.seq_len, stop_),
              .end = std::move(read.end)};
    Tally tally{.fields = std::move(read.fields)};
    tally.add(records, window.examples, options_.seq_len);
    report_news(std::move(tally));
  }
  window.rows = pack(survey_.is_whole ? survey_.examples : window.examples, held_out_, options_.seq_len,
                     packing_random(number));
  return window;
}

// A later window may lose what the survey's did not. Each kind of loss is reported once.
void SourceStream::report_news(Tally tally) {
  bool is_news = !std::ranges::includes(reported_.fields.left_out, tally.fields.left_out);
  for (int64_t Tally::*loss : {&Tally::cut, &Tally::dropped, &Tally::unanswered, &Tally::lack_reasoning}) {
    is_news |= reported_.*loss == 0 && tally.*loss > 0;
    reported_.*loss += tally.*loss;
  }
  if (is_news)
    fmt::print(stderr, "Further on in {}{}\n", source_.name,
               describe_findings({}, tally, /*is_whole=*/false));
  reported_.fields.left_out.merge(tally.fields.left_out);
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
