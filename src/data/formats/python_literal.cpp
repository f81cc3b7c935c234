#include "data/formats/python_literal.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "core/error.h"
#include "text/utf8.h"

namespace tonic {
namespace {

// NumPy writes no commas, so all are dropped, and put back between any two values.
class LiteralConverter {
 public:
  explicit LiteralConverter(std::string_view literal) : rest_(literal) {}

  std::string convert() && {
    while (skip(" \t\r\n,")) {
      const char next = rest_.front();
      if (next == ':' || next == ']' || next == '}' || next == ')') {
        punctuate(take(1).front());
        continue;
      }
      if (rest_.starts_with("dtype=")) {
        take(rest_.find(')'));
        continue;
      }
      if (std::exchange(is_after_value_, false)) json_ += ',';
      read_value(next);
    }
    return std::move(json_);
  }

 private:
  static constexpr std::string_view kArray = "array(";

  bool skip(std::string_view characters) {
    take(rest_.find_first_not_of(characters));
    return !rest_.empty();
  }

  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void punctuate(char mark) {
    is_after_value_ = mark != ':';
    const bool ends_array = mark == ')' && open_.ends_with('a');
    if (is_after_value_ && !open_.empty()) open_.pop_back();
    if (!ends_array) json_ += mark == ')' ? ']' : mark;
  }

  void read_value(char first) {
    if (rest_.starts_with(kArray)) {
      open_ += take(kArray.size()).front();
    } else if (first == '[' || first == '{' || first == '(') {
      open_ += take(1);
      json_ += first == '{' ? '{' : '[';
    } else {
      first == '"' || first == '\'' ? read_string() : read_word();
      is_after_value_ = true;
    }
  }

  void read_word() {
    const std::string_view word = take(rest_.find_first_of(" \t\r\n,:]})"));
    require(word != "...", R"(NumPy has cut a list short with "..."; save the data as JSONL or Parquet)");
    json_ += word == "None" ? "null" : word == "True" ? "true" : word == "False" ? "false" : word;
  }

  void read_string() {
    const char quote = take(1).front();
    json_ += '"';
    while (!rest_.empty()) {
      const char byte = take(1).front();
      if (byte == quote) {
        json_ += '"';
        return;
      }
      byte == '\\' ? read_escape() : add_byte(byte);
    }
  }

  void read_escape() {
    const std::string_view kind = take(1);
    if (kind == "'") return add_byte('\'');
    if (kind == "x") {
      json_ += "\\u00";
    } else if (kind == "U") {
      const std::string_view digits = take(8);
      uint32_t character = 0;
      std::from_chars(digits.begin(), digits.end(), character, 16);
      append_utf8(json_, std::clamp<char32_t>(character, 0x80, 0x10FFFF));
    } else {
      json_.append("\\").append(kind);
    }
  }

  void add_byte(char byte) {
    if (static_cast<unsigned char>(byte) < ' ' || byte == '"') {
      json_ += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      json_ += byte;
    }
  }

  std::string_view rest_;
  std::string json_;
  std::string open_;  // The first character of each bracket or "array(" that is open.
  bool is_after_value_ = false;
};

}  // namespace

std::string python_to_json(std::string_view literal) { return LiteralConverter(literal).convert(); }

}  // namespace tonic
