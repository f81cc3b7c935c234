#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tonic {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

constexpr bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

// The offset of the first byte that belongs to no character, or npos.
size_t find_invalid_utf8(std::string_view text);

// Removes and returns all of `bytes` but a final character that more bytes could complete. Each maximal
// invalid sequence becomes U+FFFD, as in Python and Rust.
std::string take_complete_utf8(std::string& bytes);

// The rest need valid UTF-8.

// Removes and returns the first or the last character.
char32_t pop_front_char(std::string_view& text);
char32_t pop_back_char(std::string_view& text);

void append_utf8(std::string& text, char32_t character);

// Unicode's White_Space property.
bool is_white_space(char32_t character);

}  // namespace tonic
