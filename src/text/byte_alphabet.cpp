#include "text/byte_alphabet.h"

#include <array>
#include <cstdint>

#include "text/utf8.h"

namespace tonic {
namespace {

struct Alphabet {
  std::array<char16_t, 256> character_of{};
  std::array<int16_t, 512> byte_of{};

  constexpr Alphabet() {
    byte_of.fill(-1);
    char16_t next_free = 0x100;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool prints = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
      character_of[byte] = prints ? byte : next_free++;
      byte_of[character_of[byte]] = byte;
    }
  }
};

constexpr Alphabet kAlphabet;

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    const char16_t character = kAlphabet.character_of[static_cast<uint8_t>(byte)];
    if (character < 0x80) {
      spelling += byte;
    } else {
      append_utf8(spelling, character);
    }
  }
  return spelling;
}

std::optional<std::string> unspell_bytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const char32_t character = pop_front_char(spelling);
    if (character >= kAlphabet.byte_of.size() || kAlphabet.byte_of[character] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.byte_of[character]);
  }
  return bytes;
}

}  // namespace tonic
