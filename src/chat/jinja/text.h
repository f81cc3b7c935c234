#pragma once

// Strings as Python sees them, a code point an element. Each element also has flags that say where it came
// from, and keeps them through whatever the template does with it. So compare texts with the functions here,
// which ignore the flags.

#include <compare>
#include <cstddef>
#include <string>
#include <string_view>

namespace tonic::jinja {

using Text = std::u32string;
using TextView = std::u32string_view;

constexpr size_t kNowhere = TextView::npos;

constexpr int kCodePointBits = 21;
constexpr char32_t kPlain = 1U << 31;        // It may not be part of a special token.
constexpr char32_t kFromHistory = 1U << 30;  // It is from a message before the answer that is being found,
constexpr char32_t kFromAnswer = 1U << 29;   // or from that answer.

constexpr char32_t code_point(char32_t element) { return element & ((1U << kCodePointBits) - 1); }
constexpr char32_t flags_of(char32_t element) { return element ^ code_point(element); }

Text from_utf8(std::string_view bytes, char32_t flag = 0);
std::string to_utf8(TextView text);

// Appends within the budget and the limit on a text's length.
void append(Text& text, TextView more);

std::strong_ordering compare(TextView a, TextView b);
bool equal(TextView a, TextView b);
size_t find(TextView text, TextView part);

// Python's str.isspace().
bool is_space(char32_t element);

}  // namespace tonic::jinja
