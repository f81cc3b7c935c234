#pragma once

#include <vector>

#include "grammar/rules.h"

namespace tonic {

constexpr char32_t kLastCharacter = 0x10FFFF;

// Both ends are included.
struct CharacterRange {
  char32_t first;
  char32_t last;
};

// The ranges may overlap, and come in any order.
using Characters = std::vector<CharacterRange>;

Characters all_but(Characters characters);

// Those that a JSON string holds without an escape.
Characters plain_characters();

// Each gives the rule for one character of a set. Surrogates are not characters.
using Spelling = Rule (*)(Rules& rules, const Characters& characters);

Rule in_utf8(Rules& rules, const Characters& characters);

// A character has one spelling here, the one that Json::dump() writes: an escape only where JSON demands it.
Rule in_json_string(Rules& rules, const Characters& characters);

}  // namespace tonic
