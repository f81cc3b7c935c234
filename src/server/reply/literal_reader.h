#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tonic {

// Appends text to a JSON string that is open.
void append_escaped(std::string& json, std::string_view text);

// A whole JSON string.
std::string quoted_text(std::string_view text);

// Turns a literal into JSON as it comes. JSON stays as it is, and so does its white space. It also takes what
// Python and Gemma write: (a='x', b=True) and {a:<|"|>x<|"|>}.
class LiteralReader {
 public:
  // `quote` is a tag around strings in which nothing is escaped, or empty.
  explicit LiteralReader(std::string_view quote = {}) : tag_quote_(quote) {}

  // Reads a character, or a quote or an escape of several, and returns its size. Zero means that it needs
  // more text, or has broken off.
  size_t step(std::string_view text, std::string& json);

  // Gives up what it holds back.
  void finish(std::string& json);

  int64_t depth() const { return std::ssize(closers_); }

  // A literal has no '<' outside strings, so there it is the closing tag of a call that lacks a brace.
  bool has_broken_off() const { return has_broken_off_; }

 private:
  size_t step_in_string(std::string_view text, std::string& json);
  size_t open_string(std::string_view quote, std::string& json);
  void punctuate(char next, std::string& json);
  void end_word(std::string& json);

  std::string_view tag_quote_;
  std::string quote_;    // Of the string that is open.
  std::string closers_;  // Of the objects and lists that are open, in JSON.
  std::string word_;     // One without quotes, which is known only at its end.
  std::string comma_;    // With the white space after it. It goes if nothing follows.
  bool expects_key_ = false;
  bool has_broken_off_ = false;
};

}  // namespace tonic
