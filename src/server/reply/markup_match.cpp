#include "server/reply/markup_match.h"

#include <algorithm>

#include "chat/markup.h"

namespace tonic {
namespace {

// The text is matched afresh each time that it grows, so it cannot stay undecided for long.
constexpr size_t kMaxUndecidedBytes = 1024;

// `rest` is the markup after the slot. A key may be nearly anything, up to what follows it there.
size_t end_of_slot(char slot, std::string_view rest, std::string_view text, size_t begin) {
  const std::string_view follower = without_layout(rest).substr(0, 1);
  const auto belongs = [&](char c) {
    return slot == kKeySlot ? c != '\n' && !follower.starts_with(c) : is_in_name(c);
  };
  return std::find_if_not(text.begin() + begin, text.end(), belongs) - text.begin();
}

}  // namespace

MarkupMatch match_markup(std::string_view markup, std::string_view text) {
  using Verdict = MarkupMatch::Verdict;
  text = text.substr(0, kMaxUndecidedBytes);
  const MarkupMatch ran_out{text.size() < kMaxUndecidedBytes ? Verdict::maybe : Verdict::no};
  MarkupMatch match{Verdict::yes};
  for (markup = without_layout(markup); !markup.empty(); markup = without_layout(markup.substr(1))) {
    const char expected = markup.front();
    const size_t at = text.find_first_not_of(kLayout, match.size);
    if (at == std::string_view::npos) return ran_out;
    if (expected == kNameSlot || expected == kWordSlot || expected == kKeySlot) {
      match.size = end_of_slot(expected, markup.substr(1), text, at);
      if (match.size == text.size()) return ran_out;
      if (expected != kWordSlot) match.word = text.substr(at, match.size - at);
    } else {
      match.size = at + (text[at] == expected ? 1 : 0);
    }
    if (match.size == at) return {};
  }
  return match;
}

}  // namespace tonic
