#include "grammar/characters.h"

#include <algorithm>

#include <fmt/core.h>

namespace tonic {
namespace {

// The numbers `first` to `last` as a byte that starts with `marker`, then `trailing` continuation bytes.
Rule utf8_range(Rules& rules, char32_t first, char32_t last, int trailing, char32_t marker) {
  const int shift = 6 * trailing;
  const char32_t low_bits = (1U << shift) - 1;
  const auto with_heads = [&](char32_t from, char32_t to) {
    const Rule heads = rules.range(marker | from >> shift, marker | to >> shift);
    if (trailing == 0) return heads;
    return rules.sequence(heads, utf8_range(rules, from & low_bits, to & low_bits, trailing - 1, 0x80));
  };
  const auto split_before = [&](char32_t middle) {
    return rules.choice({utf8_range(rules, first, middle - 1, trailing, marker),
                         utf8_range(rules, middle, last, trailing, marker)});
  };
  if (first >> shift == last >> shift) return with_heads(first, last);
  if ((first & low_bits) != 0) return split_before((first | low_bits) + 1);
  if ((last & low_bits) != low_bits) return split_before(last & ~low_bits);
  return with_heads(first, last);
}

const Characters& escaped_characters() {
  static const Characters characters{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  return characters;
}

// What follows the backslash.
std::string escape_of(char32_t character) {
  constexpr std::u32string_view kNamed = U"\"\\\b\f\n\r\t";
  constexpr std::string_view kNames = "\"\\bfnrt";
  const size_t index = kNamed.find(character);
  return index != kNamed.npos ? std::string(1, kNames[index]) : fmt::format("u{:04x}", uint32_t{character});
}

}  // namespace

Characters all_but(Characters characters) {
  std::ranges::sort(characters, {}, &CharacterRange::first);
  Characters others;
  char32_t next = 0;
  for (const auto [first, last] : characters) {
    if (first > next) others.push_back({next, first - 1});
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) others.push_back({next, kLastCharacter});
  return others;
}

Characters plain_characters() { return all_but(escaped_characters()); }

Rule in_utf8(Rules& rules, const Characters& characters) {
  struct Form {
    CharacterRange range;
    int trailing;
    char32_t marker;
  };
  static constexpr Form kForms[] = {{{0, 0x7F}, 0, 0},
                                    {{0x80, 0x7FF}, 1, 0xC0},
                                    {{0x800, 0xD7FF}, 2, 0xE0},
                                    {{0xE000, 0xFFFF}, 2, 0xE0},
                                    {{0x10000, kLastCharacter}, 3, 0xF0}};
  std::vector<Rule> options;
  for (const CharacterRange& range : characters) {
    for (const Form& form : kForms) {
      const char32_t first = std::max(range.first, form.range.first);
      const char32_t last = std::min(range.last, form.range.last);
      if (first <= last) options.push_back(utf8_range(rules, first, last, form.trailing, form.marker));
    }
  }
  return rules.choice(options);
}

Rule in_json_string(Rules& rules, const Characters& characters) {
  const auto common_with = [others = all_but(characters)](const Characters& set) {
    Characters outside = all_but(set);
    outside.insert(outside.end(), others.begin(), others.end());
    return all_but(std::move(outside));
  };
  std::vector<Rule> escapes;
  for (const auto [first, last] : common_with(escaped_characters())) {
    for (char32_t character = first; character <= last; ++character) {
      escapes.push_back(rules.text(escape_of(character)));
    }
  }
  return rules.choice({in_utf8(rules, common_with(plain_characters())),
                       rules.sequence(rules.text("\\"), rules.choice(escapes))});
}

}  // namespace tonic
