#include "chat/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>

#include "chat/jinja/text.h"
#include "core/error.h"
#include "text/utf8.h"

namespace tonic::jinja {
namespace {

constexpr std::string_view kSpaces = " \t\n\v\f";
constexpr std::string_view kDigits = "0123456789";

// Every line ends in "\n", except the last.
std::string normalize_line_ends(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    for (lex_text(); !rest_.empty(); lex_text()) {
      const char kind = take(2)[1];
      if (!accept("-")) accept("+");
      if (kind == '#') {
        skip_comment();
      } else {
        add(kind == '{' ? Token::open_output : Token::open_tag, {});
        lex_until(kind == '{' ? "}}" : "%}");
      }
    }
    add(Token::end, {});
    return std::move(tokens_);
  }

 private:
  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool accept(std::string_view prefix) { return rest_.starts_with(prefix) && !take(prefix.size()).empty(); }
  std::string_view take_any(std::string_view bytes) { return take(rest_.find_first_not_of(bytes)); }
  bool is_at(size_t at, std::string_view bytes) const {
    return at < rest_.size() && bytes.find(rest_[at]) != kNowhere;
  }
  void add(Token::Kind kind, std::string_view spelling) {
    tokens_.push_back({kind, std::string(spelling), line_});
  }

  void lex_text() {
    size_t tag = rest_.find('{');
    while (tag != kNowhere && !is_at(tag + 1, "{%#")) tag = rest_.find('{', tag + 1);
    std::string_view text = take(tag);
    if (is_at(2, "-")) {
      text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
    } else if (is_at(1, "%#") && !is_at(2, "+")) {
      const size_t kept = text.find_last_not_of(" \t\v\f") + 1;
      const size_t margin = text.data() - source_.data() + kept;
      if (margin == 0 || source_[margin - 1] == '\n') text = text.substr(0, kept);
    }
    if (!text.empty()) add(Token::text, text);
  }

  // Passes `closer`, any sign before it, and the space that they trim.
  bool accept_closer(std::string_view closer) {
    const bool is_block = closer != "}}";
    const size_t sign = is_at(0, is_block ? "-+" : "-") ? 1 : 0;
    if (!rest_.substr(sign).starts_with(closer)) return false;
    const char first = take(sign + closer.size())[0];
    if (first == '-') take_any(kSpaces);
    if (sign == 0 && is_block) accept("\n");
    return true;
  }

  void skip_comment() {
    while (!accept_closer("#}")) require(!take(1).empty(), "line {}: a comment is not closed", line_);
  }

  void lex_until(std::string_view closer) {
    int open_braces = 0;
    for (take_any(kSpaces); open_braces > 0 || !accept_closer(closer); take_any(kSpaces)) {
      require(!rest_.empty(), "line {}: expected '{}'", line_, closer);
      open_braces += is_at(0, "{") ? 1 : is_at(0, "}") ? -1 : 0;
      if (is_at(0, kDigits)) {
        lex_number();
      } else if (is_at(0, "'\"")) {
        lex_string();
      } else if (is_at(0, "+-*/%~<>=!()[]{}.,:|")) {
        const std::string_view two = rest_.substr(0, 2);
        add(Token::symbol, take(two == "**" || two == "//" || (is_at(0, "<>=!") && is_at(1, "=")) ? 2 : 1));
      } else {
        const auto in_name = [](unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_'; };
        const size_t length = std::ranges::find_if_not(rest_, in_name) - rest_.begin();
        if (length == 0)
          fail("line {}: unexpected character U+{:04X}", line_, uint32_t{pop_front_char(rest_)});
        add(Token::name, take(length));
      }
    }
    add(Token::close, closer);
  }

  void lex_number() {
    std::string number(take_any(kDigits));
    const bool is_index = tokens_.back().kind == Token::symbol && tokens_.back().spelling == ".";
    if (!is_index && is_at(0, ".") && is_at(1, kDigits)) {
      number += take(1);
      number += take_any(kDigits);
    }
    if (const size_t digits = is_at(1, "+-") ? 2 : 1; is_at(0, "eE") && is_at(digits, kDigits)) {
      number += take(digits);
      number += take_any(kDigits);
    }
    add(Token::number, number);
  }

  void lex_string() {
    const std::string_view quote = take(1);
    std::string value;
    while (!accept(quote)) {
      require(!rest_.empty(), "line {}: a string is not closed", line_);
      if (accept("\\")) {
        lex_escape(value);
      } else {
        value += take(1);
      }
    }
    add(Token::string, value);
  }

  void lex_escape(std::string& value) {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    if (is_at(0, kLetters)) {
      value += kMeanings[kLetters.find(take(1))];
    } else if (is_at(0, "xuU")) {
      const size_t length = is_at(0, "x") ? 2 : is_at(0, "u") ? 4 : 8;
      const std::string_view digits = take(1 + length).substr(1);
      uint32_t character = 0;
      const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), character, 16).ptr;
      require(end - digits.data() == static_cast<ptrdiff_t>(length) && character <= 0x10FFFF &&
                  (character < 0xD800 || character > 0xDFFF),
              "line {}: an escape names no character", line_);
      append_utf8(value, character);
    } else if (is_at(0, "01234567")) {
      char32_t character = 0;
      for (int digit = 0; digit < 3 && is_at(0, "01234567"); ++digit)
        character = 8 * character + (take(1)[0] - '0');
      append_utf8(value, character);
    } else if (!accept("\n")) {
      value += '\\';
    }
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> lex(std::string_view source) {
  if (const size_t at = find_invalid_utf8(source); at != kNowhere) {
    fail("line {}: this is not UTF-8 text", 1 + std::ranges::count(source.substr(0, at), '\n'));
  }
  return Lexer(normalize_line_ends(source)).run();
}

}  // namespace tonic::jinja
