#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tonic::jinja {

struct Token {
  enum Kind { text, open_output, open_tag, close, name, string, number, symbol, end };

  Kind kind;
  std::string spelling;  // with escapes resolved, for a string
  int line;
};

// Drops comments and trims space around tags as transformers has Jinja do, with trim_blocks and
// lstrip_blocks. The last token is `end`. Errors start with "line N".
std::vector<Token> lex(std::string_view source);

}  // namespace tonic::jinja
