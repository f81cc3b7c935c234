#include "chat/jinja/text.h"

#include <algorithm>

#include "chat/jinja/limits.h"
#include "text/utf8.h"

namespace tonic::jinja {

Text from_utf8(std::string_view bytes, char32_t flag) {
  require(find_invalid_utf8(bytes) == std::string_view::npos, "a string is not valid UTF-8");
  Text text;
  while (!bytes.empty()) text += pop_front_char(bytes) | flag;
  return text;
}

std::string to_utf8(TextView text) {
  Budget::spend(std::ssize(text));
  std::string bytes;
  for (const char32_t element : text) append_utf8(bytes, code_point(element));
  return bytes;
}

void append(Text& text, TextView more) {
  constexpr size_t kMaxLength = 1 << 25;
  require(text.size() + more.size() <= kMaxLength, "a string grows past {} characters", kMaxLength);
  Budget::spend(1 + std::ssize(more));
  text += more;
}

std::strong_ordering compare(TextView a, TextView b) {
  const auto [left, right] = std::ranges::mismatch(a, b, {}, code_point, code_point);
  Budget::spend(1 + (left - a.begin()));
  return left == a.end() || right == b.end() ? a.size() <=> b.size()
                                             : code_point(*left) <=> code_point(*right);
}

bool equal(TextView a, TextView b) { return a.size() == b.size() && std::is_eq(compare(a, b)); }

size_t find(TextView text, TextView part) {
  for (size_t at = 0; at + part.size() <= text.size(); ++at) {
    if (equal(text.substr(at, part.size()), part)) return at;
  }
  return kNowhere;
}

bool is_space(char32_t element) {
  const char32_t character = code_point(element);
  return is_white_space(character) || (character >= 0x1C && character <= 0x1F);
}

}  // namespace tonic::jinja
