#pragma once

#include <cstdint>
#include <string_view>

namespace tonic {

// Whether a text that is still growing begins with some markup (chat/markup.h). White space counts for
// nothing in either.
struct MarkupMatch {
  enum class Verdict : uint8_t { no, maybe, yes };

  Verdict verdict = Verdict::no;
  size_t size = 0;        // Through the markup's last visible character.
  std::string_view word;  // What stands in the slot for a name or a key.

  bool is_undecided() const { return verdict == Verdict::maybe; }
  explicit operator bool() const { return verdict == Verdict::yes; }
};

MarkupMatch match_markup(std::string_view markup, std::string_view text);

}  // namespace tonic
