#pragma once

// Strings as Python sees them, a code point an element. Each element also says whether it came from a message
// or from the template, and keeps that through whatever the template does with it. So compare texts with the
// functions here, which ignore the flag.

#include <compare>
#include <cstddef>
#include <string>
#include <string_view>

namespace tonic::jinja {

using Text = std::u32string;
using TextView = std::u32string_view;

constexpr char32_t kFromMessage = 1U << 31;

constexpr char32_t code_point(char32_t element) { return element & ~kFromMessage; }

Text from_utf8(std::string_view bytes, char32_t flag = 0);
std::string to_utf8(TextView text);

// Appends within the budget and the limit on a text's length.
void append(Text& text, TextView more);

std::strong_ordering compare(TextView a, TextView b);
bool equal(TextView a, TextView b);
size_t find(TextView text, TextView part, size_t from = 0);

// Python's str.isspace().
bool is_space(char32_t element);

}  // namespace tonic::jinja
