#pragma once

#include <string_view>

#include "grammar/characters.h"

namespace tonic {

enum class RegexMatch : uint8_t {
  whole,     // The pattern describes all of the text.
  anywhere,  // Any text may surround it, unless ^ or $ forbids that. This is JSON Schema's way.
};

// Reads ECMAScript's syntax, over code points. Throws an Error that names what it lacks, such as lookbehind.
Rule regex_rule(Rules& rules, std::string_view pattern, Spelling spelling = in_utf8,
                RegexMatch match = RegexMatch::whole);

}  // namespace tonic
