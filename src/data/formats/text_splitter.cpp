#include "data/formats/text_splitter.h"

#include <algorithm>
#include <utility>

#include "core/files.h"
#include "core/sizes.h"

namespace tonic {

void TextSplitter::open(int64_t begin, int64_t end) {
  place_ = {.offset = begin};
  stream_.emplace(stored_, begin, end);
  buffer_.clear();
  used_ = 0;
  line_ = 1;
  bytes_read_ = 0;
  after_return_ = false;
}

bool TextSplitter::fill() {
  place_.line = line_;
  buffer_.erase(0, std::exchange(used_, 0));
  const size_t before = buffer_.size();
  if (!stream_->append_to(buffer_)) return false;
  if (after_return_ || buffer_.find('\r', before) != kNowhere) unify_line_ends(before);
  return true;
}

bool TextSplitter::fill_to(size_t index) {
  while (index >= rest().size()) {
    if (index > kMaxItemBytes)
      throw BadData(fmt::format("the record is over the limit of {}", format_bytes(kMaxItemBytes)));
    if (!fill()) return false;
  }
  return true;
}

size_t TextSplitter::find_first_of(std::string_view characters, size_t from) {
  for (; has(from); from = rest().size()) {
    // For one character, this is the far faster memchr().
    const size_t found = characters.size() == 1 ? rest().find(characters.front(), from)
                                                : rest().find_first_of(characters, from);
    if (found != kNowhere) return found;
  }
  return rest().size();
}

// Before anything is measured, so that the kind of line end does not move the cuts in a long document.
void TextSplitter::unify_line_ends(size_t from) {
  size_t kept = from;
  for (const char byte : std::string_view(buffer_).substr(from)) {
    if (byte != '\n' || !after_return_) buffer_[kept++] = byte == '\r' ? '\n' : byte;
    after_return_ = byte == '\r';
  }
  bytes_read_ += static_cast<int64_t>(buffer_.size() - kept);
  buffer_.resize(kept);
}

std::string_view TextSplitter::take(size_t length) {
  const std::string_view taken = rest().substr(0, length);
  used_ += taken.size();
  bytes_read_ += std::ssize(taken);
  line_ += std::ranges::count(taken, '\n');
  return taken;
}

bool TextSplitter::find_item(std::string_view separator, std::string_view blank) {
  constexpr size_t kMostIndent = 1 << 20;
  const size_t lookahead = std::max(separator.size(), kByteOrderMark.size());
  while (true) {
    const size_t first = std::min(rest().find_first_not_of(blank), rest().size());
    const size_t indent = first - take(rest().substr(0, first).rfind('\n') + 1).size();
    if (rest().size() < indent + lookahead && indent < kMostIndent && fill()) continue;

    const std::string_view text = rest().substr(indent);
    if (text.starts_with(kByteOrderMark)) {
      take(indent + kByteOrderMark.size());
    } else if (!separator.empty() && text.starts_with(separator)) {
      take(indent + separator.size());
    } else if (indent >= kMostIndent) {
      take(indent);
    } else {
      place_.line = line_;
      return !text.empty();
    }
  }
}

}  // namespace tonic
