#include "data/splitter.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "core/files.h"
#include "core/sizes.h"
#include "data/byte_stream.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr int64_t kPartBytes = 1 << 20;
constexpr int64_t kMaxLineBytes = 64 << 20;
constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kBlank = " \t\r\n";
constexpr std::string_view kSeparator = "<|endoftext|>";

// The best place to end a document that has gone on for long, as early in `text` as may be.
size_t find_break(std::string_view text) {
  for (const std::string_view mark : std::initializer_list<std::string_view>{kSeparator, "\n", " "}) {
    if (const size_t at = text.find(mark); at != kNowhere) return at;
  }
  return std::ranges::find_if_not(text, is_continuation_byte) - text.begin();
}

class TextSplitter final : public Splitter {
 public:
  TextSplitter(StoredBytes& stored, int64_t split_above)
      : stored_(stored), file_(stored.file()), is_jsonl_(file_.format == DataFormat::jsonl) {
    if (file_.compression == Compression::none && file_.size > std::max(split_above, 2 * kPartBytes)) {
      parts_ = ceil_div(file_.size, kPartBytes);
    }
  }

  int64_t parts() const override { return parts_; }

  void start(int64_t part) override {
    place_ = {.offset = start_of(part)};
    stream_.emplace(stored_, place_.offset, start_of(part + 1));
    buffer_.clear();
    used_ = 0;
    line_ = 1;
    bytes_read_ = 0;
    after_return_ = false;
  }

  std::optional<std::string_view> next() override {
    if (!skip_blank_lines()) return std::nullopt;
    place_.line = line_;
    const std::string_view item = take(is_jsonl_ ? line_length() : document_length());
    return item.substr(0, item.find_last_not_of(kBlank) + 1);
  }

  Place place() const override { return place_; }
  double stored_bytes_read() const override { return bytes_read_ * stream_->stored_ratio(); }

 private:
  // A part starts at the first boundary after its nominal start, which its neighbours find as well.
  int64_t start_of(int64_t part) {
    constexpr int64_t kStep = 64 << 10;
    if (part == 0 || part == parts_) return part == 0 ? 0 : file_.size;
    int64_t at = part * kPartBytes;
    if (!is_jsonl_) return at + static_cast<int64_t>(find_break(stored_.read(at, kPartBytes)));
    for (const int64_t last = std::min(at + kMaxLineBytes + kStep, file_.size); at < last; at += kStep) {
      const size_t found = stored_.read(at, kStep).find('\n');
      if (found != kNowhere) return at + static_cast<int64_t>(found);
    }
    return std::min(at, file_.size);
  }

  std::string_view rest() const { return std::string_view(buffer_).substr(used_); }

  // Lengthens rest(), or returns false at the end.
  bool fill() {
    place_.line = line_;
    buffer_.erase(0, std::exchange(used_, 0));
    const size_t before = buffer_.size();
    if (!stream_->append_to(buffer_)) return false;
    if (after_return_ || buffer_.find('\r', before) != kNowhere) unify_line_ends(before);
    return true;
  }

  // Before anything is measured, so that the kind of line end does not move the cuts in a long document.
  void unify_line_ends(size_t from) {
    size_t kept = from;
    for (const char byte : std::string_view(buffer_).substr(from)) {
      if (byte != '\n' || !after_return_) buffer_[kept++] = byte == '\r' ? '\n' : byte;
      after_return_ = byte == '\r';
    }
    bytes_read_ += static_cast<int64_t>(buffer_.size() - kept);
    buffer_.resize(kept);
  }

  std::string_view take(size_t length) {
    const std::string_view taken = rest().substr(0, length);
    used_ += taken.size();
    bytes_read_ += std::ssize(taken);
    line_ += std::ranges::count(taken, '\n');
    return taken;
  }

  // And separators and byte order marks, which files that were joined have in the middle too. Returns whether
  // anything is left.
  bool skip_blank_lines() {
    while (true) {
      const size_t first = std::min(rest().find_first_not_of(kBlank), rest().size());
      const size_t indent = first - take(rest().substr(0, first).rfind('\n') + 1).size();
      if (rest().size() < indent + kSeparator.size() && indent < kPartBytes && fill()) continue;

      const std::string_view text = rest().substr(indent);
      if (text.starts_with(kByteOrderMark)) {
        take(indent + kByteOrderMark.size());
      } else if (!is_jsonl_ && text.starts_with(kSeparator)) {
        take(indent + kSeparator.size());
      } else if (indent >= kPartBytes) {
        take(indent);
      } else {
        return !text.empty();
      }
    }
  }

  size_t line_length() {
    for (size_t searched = 0;;) {
      if (const size_t end = rest().find('\n', searched); end != kNowhere) return end;
      searched = rest().size();
      if (searched > kMaxLineBytes) {
        throw BadData(fmt::format("the line is over the limit of {}", format_bytes(kMaxLineBytes)));
      }
      if (!fill()) return searched;
    }
  }

  size_t document_length() {
    constexpr size_t kLongest = 2 * kPartBytes;
    while (true) {
      const std::string_view text = rest().substr(0, kLongest);
      if (const size_t end = text.find(kSeparator); end != kNowhere) return end;
      if (text.size() == kLongest) return kPartBytes + find_break(text.substr(kPartBytes));
      if (!fill()) return rest().size();
    }
  }

  StoredBytes& stored_;
  const DataFile& file_;
  bool is_jsonl_;
  int64_t parts_ = 1;

  std::optional<ByteStream> stream_;
  std::string buffer_;
  size_t used_ = 0;
  int64_t line_ = 1;  // Of rest().
  Place place_;
  int64_t bytes_read_ = 0;
  bool after_return_ = false;
};

}  // namespace

std::string describe(const DataFile& file, Place place) {
  if (file.format == DataFormat::parquet) return fmt::format("{}, row {}", file.name, place.line);
  const int64_t most_to_count = file.dataset ? int64_t{64} << 20 : int64_t{16} << 30;
  if (place.offset > most_to_count) {
    return fmt::format("{}, line {} from byte {}", file.name, place.line, place.offset);
  }
  StoredBytes stored(file, {});
  for (int64_t at = 0; at < place.offset; at += kPartBytes) {
    place.line += std::ranges::count(stored.read(at, std::min(kPartBytes, place.offset - at)), '\n');
  }
  return fmt::format("{}, line {}", file.name, place.line);
}

std::unique_ptr<Splitter> split_text(StoredBytes& stored, int64_t split_above) {
  return std::make_unique<TextSplitter>(stored, split_above);
}

}  // namespace tonic
