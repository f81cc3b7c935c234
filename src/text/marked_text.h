#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tonic {

// Text that knows which of its bytes may not be in a special token. `marks` has a byte for each of `text`.
struct MarkedView {
  static constexpr char kPlain = 1;

  std::string_view text;
  std::string_view marks;

  MarkedView slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), marks.substr(begin, end - begin)};
  }

  // `part` must point into `text`.
  MarkedView slice(std::string_view part) const {
    return {part, marks.substr(part.data() - text.data(), part.size())};
  }

  bool has_plain() const { return marks.find(kPlain) != std::string_view::npos; }
};

struct MarkedText {
  std::string text;
  std::string marks;

  MarkedView view() const { return {text, marks}; }

  void append(MarkedView more) {
    text += more.text;
    marks += more.marks;
  }

  void append(std::string_view more, bool plain) {
    text += more;
    marks.append(more.size(), plain ? MarkedView::kPlain : char{});
  }
};

}  // namespace tonic
