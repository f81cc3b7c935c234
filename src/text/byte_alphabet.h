#pragma once

// Byte-level vocabularies spell each byte as one visible character: itself where Latin-1 prints it, and
// otherwise the next free one from U+0100 on. A space is U+0120.

#include <optional>
#include <string>
#include <string_view>

namespace tonic {

std::string spell_bytes(std::string_view bytes);

// The inverse, if every character is in the alphabet.
std::optional<std::string> unspell_bytes(std::string_view spelling);

}  // namespace tonic
