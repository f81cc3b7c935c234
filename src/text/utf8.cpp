#include "text/utf8.h"

#include <bit>
#include <cstdint>

#include <utf8proc.h>

namespace tonic {
namespace {

// The longest start of a text that could begin a character, or else its first byte.
struct Prefix {
  enum State { character, unfinished, invalid };

  size_t length;
  State state;
};

Prefix scan_prefix(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {1, Prefix::character};
  if (lead < 0xC2 || lead > 0xF4) return {1, Prefix::invalid};

  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  const uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const size_t length = std::countl_one(lead);
  for (size_t i = 1; i < length; ++i) {
    if (i == text.size()) return {i, Prefix::unfinished};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (i == 1 ? byte < low || byte > high : !is_continuation_byte(text[i])) return {i, Prefix::invalid};
  }
  return {length, Prefix::character};
}

}  // namespace

size_t find_invalid_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const Prefix prefix = scan_prefix({text.data() + at, text.size() - at});
    if (prefix.state != Prefix::character) return at;
    at += prefix.length;
  }
  return std::string_view::npos;
}

std::string take_complete_utf8(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Prefix prefix = scan_prefix(rest);
    if (prefix.state == Prefix::unfinished) break;
    text += prefix.state == Prefix::character ? rest.substr(0, prefix.length) : kReplacementCharacter;
    rest.remove_prefix(prefix.length);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

char32_t pop_front_char(std::string_view& text) {
  int32_t character = 0;
  text.remove_prefix(
      utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &character));
  return character;
}

char32_t pop_back_char(std::string_view& text) {
  size_t begin = text.size() - 1;
  while (is_continuation_byte(text[begin])) --begin;
  std::string_view last = text.substr(begin);
  text.remove_suffix(last.size());
  return pop_front_char(last);
}

void append_utf8(std::string& text, char32_t character) {
  uint8_t bytes[4];
  text.append(reinterpret_cast<const char*>(bytes),
              utf8proc_encode_char(static_cast<int32_t>(character), bytes));
}

bool is_white_space(char32_t character) {
  if (character <= 0x85)
    return character == ' ' || (character >= '\t' && character <= '\r') || character == 0x85;
  const auto category = utf8proc_category(static_cast<int32_t>(character));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

}  // namespace tonic
