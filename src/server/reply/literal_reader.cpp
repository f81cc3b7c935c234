#include "server/reply/literal_reader.h"

#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "chat/markup.h"
#include "core/json.h"

namespace tonic {
namespace {

bool is_among(std::string_view characters, char c) { return characters.find(c) != std::string_view::npos; }

}  // namespace

// Byte by byte, since the text may end within a character.
void append_escaped(std::string& json, std::string_view text) {
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') {
      json += {'\\', c == '\n' ? 'n' : c};
    } else if (static_cast<unsigned char>(c) < ' ') {
      json += fmt::format("\\u{:04x}", int{c});
    } else {
      json += c;
    }
  }
}

std::string quoted_text(std::string_view text) {
  std::string json = "\"";
  append_escaped(json, text);
  return json + '"';
}

size_t LiteralReader::step(std::string_view text, std::string& json) {
  if (!quote_.empty()) return step_in_string(text, json);
  const char next = text.front();
  if (next == '"' || next == '\'') return open_string(text.substr(0, 1), json);
  if (next == '<') {
    if (!tag_quote_.empty() && text.starts_with(tag_quote_)) return open_string(tag_quote_, json);
    has_broken_off_ = !tag_quote_.starts_with(text);
    return 0;
  }
  if (is_among("{}[](),:=", next) || is_among(kLayout, next)) {
    end_word(json);
    punctuate(next, json);
  } else {
    word_ += next;
  }
  return 1;
}

void LiteralReader::finish(std::string& json) {
  end_word(json);
  json += std::exchange(comma_, {});
}

size_t LiteralReader::open_string(std::string_view quote, std::string& json) {
  finish(json);
  json += '"';
  quote_ = quote;
  return quote.size();
}

size_t LiteralReader::step_in_string(std::string_view text, std::string& json) {
  if (text.starts_with(quote_)) {
    json += '"';
    return std::exchange(quote_, {}).size();
  }
  if (quote_.starts_with(text)) return 0;
  if (text.front() == '\\' && quote_ != tag_quote_) {
    if (text.size() < 2) return 0;
    if (is_among(R"("\/bfnrtu)", text[1]) || text[1] == '\'' || text[1] == 'x') {
      json += text[1] == '\'' ? "'" : text[1] == 'x' ? "\\u00" : text.substr(0, 2);
      return 2;
    }
  }
  append_escaped(json, text.substr(0, 1));
  return 1;
}

// The outermost parentheses hold keyword arguments, and any others a tuple.
void LiteralReader::punctuate(char next, std::string& json) {
  if (is_among(kLayout, next)) {
    (comma_.empty() ? json : comma_) += next;
  } else if (is_among("}])", next)) {
    comma_.clear();
    json += closers_.empty() ? next : closers_.back();
    if (!closers_.empty()) closers_.pop_back();
    expects_key_ = false;
  } else if (next == ',') {
    json += std::exchange(comma_, ",");
    expects_key_ = closers_.ends_with('}');
  } else {
    json += std::exchange(comma_, {});
    expects_key_ = next == '{' || (next == '(' && closers_.empty());
    if (is_among(":=", next)) return json.push_back(':');
    json += expects_key_ ? '{' : '[';
    closers_ += expects_key_ ? '}' : ']';
  }
}

void LiteralReader::end_word(std::string& json) {
  if (word_.empty()) return;
  const std::string word = std::exchange(word_, {});
  const std::string value = word == "True"    ? "true"
                            : word == "False" ? "false"
                            : word == "None"  ? "null"
                                              : word;
  json += std::exchange(comma_, {});
  json += !expects_key_ && Json::accept(value) ? value : quoted_text(word);
}

}  // namespace tonic
