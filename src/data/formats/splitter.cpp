// The splitters whose items can be found from anywhere in a file, and which so have many parts.

#include "data/formats/splitter.h"

#include <algorithm>
#include <initializer_list>

#include "core/sizes.h"
#include "data/formats/text_splitter.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr int64_t kPartBytes = 1 << 20;
constexpr std::string_view kSeparator = "<|endoftext|>";

class PartedSplitter : public TextSplitter {
 public:
  PartedSplitter(StoredBytes& stored, int64_t split_above) : TextSplitter(stored) {
    const DataFile& file = stored.file();
    if (file.compression == Compression::none && file.size > std::max(split_above, 2 * kPartBytes)) {
      parts_ = ceil_div(file.size, kPartBytes);
    }
  }

  int64_t parts() const final { return parts_; }
  void start(int64_t part) final { open(start_of(part), start_of(part + 1)); }

 protected:
  std::string_view take_trimmed(size_t length) {
    const std::string_view item = take(length);
    return item.substr(0, item.find_last_not_of(kBlank) + 1);
  }

 private:
  // The first boundary between items at or after a stored byte.
  virtual int64_t boundary_after(int64_t offset) = 0;

  // A part starts at the first boundary after its nominal start, which its neighbours find as well.
  int64_t start_of(int64_t part) {
    if (part == 0 || part == parts_) return part == 0 ? 0 : stored().file().size;
    return boundary_after(part * kPartBytes);
  }

  int64_t parts_ = 1;
};

class LineSplitter final : public PartedSplitter {
 public:
  using PartedSplitter::PartedSplitter;

  std::optional<std::string_view> next() override {
    if (!find_item()) return std::nullopt;
    return take_trimmed(find_first_of("\n"));
  }

 private:
  int64_t boundary_after(int64_t offset) override {
    constexpr int64_t kStep = 64 << 10;
    const int64_t size = stored().file().size;
    for (const int64_t last = std::min<int64_t>(offset + kMaxItemBytes + kStep, size); offset < last;
         offset += kStep) {
      const size_t found = stored().read(offset, kStep).find('\n');
      if (found != kNowhere) return offset + static_cast<int64_t>(found);
    }
    return std::min(offset, size);
  }
};

class DocumentSplitter final : public PartedSplitter {
 public:
  using PartedSplitter::PartedSplitter;

  std::optional<std::string_view> next() override {
    if (!find_item(kSeparator)) return std::nullopt;
    return take_trimmed(document_length());
  }

 private:
  // The best place to end a document that has gone on for long, as early in `text` as may be.
  static size_t find_break(std::string_view text) {
    for (const std::string_view mark : std::initializer_list<std::string_view>{kSeparator, "\n", " "}) {
      if (const size_t at = text.find(mark); at != kNowhere) return at;
    }
    return std::ranges::find_if_not(text, is_continuation_byte) - text.begin();
  }

  int64_t boundary_after(int64_t offset) override {
    return offset + static_cast<int64_t>(find_break(stored().read(offset, kPartBytes)));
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

std::unique_ptr<Splitter> split_documents(StoredBytes& stored, int64_t split_above) {
  return std::make_unique<DocumentSplitter>(stored, split_above);
}

std::unique_ptr<Splitter> split_lines(StoredBytes& stored, int64_t split_above) {
  return std::make_unique<LineSplitter>(stored, split_above);
}

}  // namespace tonic
