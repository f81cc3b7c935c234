#include "text/pattern.h"

#include <algorithm>
#include <cctype>
#include <cstdint>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "core/error.h"
#include "text/utf8.h"

namespace tonic {
namespace {

std::string error_message(int code) {
  PCRE2_UCHAR message[256];
  pcre2_get_error_message(code, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

// Null, with `error` set, if it does not compile.
std::shared_ptr<pcre2_code> compile(const std::string& source, int& error) {
  size_t offset = 0;
  return {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                        PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset,
                        nullptr),
          pcre2_code_free};
}

// Takes the next byte, or the next escape with any braces that belong to it.
std::string_view pop_item(std::string_view& regex) {
  size_t length = regex[0] == '\\' ? 2 : 1;
  if (regex.starts_with("\\p{") || regex.starts_with("\\P{") || regex.starts_with("\\x{"))
    length = std::min(regex.find('}'), regex.size()) + 1;
  const std::string_view item = regex.substr(0, length);
  regex.remove_prefix(item.size());
  return item;
}

// Syntax that PCRE2 takes too, but in another sense: it reads {1,3}+ as possessive, for one.
void refuse_other_meanings(std::string_view rest, bool in_class) {
  const auto refuse = [&](std::initializer_list<std::string_view> spellings) {
    for (const std::string_view spelling : spellings) {
      require(!rest.starts_with(spelling), "has \"{}\"{}, and that is not supported", spelling,
              in_class ? " in a class" : "");
    }
  };
  refuse({"\\h", "\\H", "\\v"});
  in_class ? refuse({"[", "&&"}) : refuse({"}+", "{,", "(?m"});
}

// PCRE2's \s also matches U+180E, which Unicode no longer counts as a space, and its \p{Han} and the like
// also match the punctuation that is used with the script.
std::string translate_item(std::string_view item) {
  if (item == "\\s") return "\\p{White_Space}";
  if (item == "\\S") return "\\P{White_Space}";
  if (!item.starts_with("\\p{") && !item.starts_with("\\P{")) return std::string(item);
  int error = 0;
  const std::string script = std::string(item).insert(item.substr(3).starts_with('^') ? 4 : 3, "sc:");
  return compile(script, error) != nullptr ? script : std::string(item);
}

std::string translate(std::string_view regex) {
  std::string translated;
  for (bool in_class = false; !regex.empty();) {
    refuse_other_meanings(regex, in_class);
    const std::string_view item = pop_item(regex);
    in_class = in_class ? item != "]" : item == "[";
    translated += translate_item(item);
  }
  return translated;
}

// What a thread needs to run any pattern.
struct Matcher {
  pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
  pcre2_match_context* context = pcre2_match_context_create(nullptr);

  ~Matcher() {
    pcre2_match_data_free(data);
    pcre2_match_context_free(context);
  }
};

}  // namespace

Pattern::Pattern(std::string_view regex) {
  int error = 0;
  code_ = compile(translate(regex), error);
  if (code_ == nullptr) fail("does not compile: {}", error_message(error));
  // Where executable memory is forbidden this fails, and matching is interpreted.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Pattern Pattern::literal(std::string_view text) {
  std::string regex;
  for (const char byte : text) {
    if (std::ispunct(static_cast<uint8_t>(byte)) != 0) regex += '\\';
    regex += byte;
  }
  return Pattern(regex);
}

Pattern Pattern::from_json(const Field& field) {
  const bool is_regex = !field["Regex"].is_null();
  const std::string& source = field[is_regex ? "Regex" : "String"].string();
  try {
    return is_regex ? Pattern(source) : literal(source);
  } catch (const Error& error) {
    field.refuse(error.what());
  }
}

std::optional<std::string_view> Pattern::find(std::string_view text, size_t from, bool follows_match) const {
  if (text.empty()) return std::nullopt;
  static thread_local Matcher matcher;
  // A sound pattern backtracks over a long run a few times at most.
  pcre2_set_match_limit(matcher.context, std::min<size_t>(UINT32_MAX, 100'000 + 16 * text.size()));
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                 PCRE2_NO_UTF_CHECK, matcher.data, matcher.context);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail("the tokenizer's regular expression failed: {}", error_message(result));

  const size_t* bounds = pcre2_get_ovector_pointer(matcher.data);
  if (!follows_match || bounds[1] > from) return text.substr(bounds[0], bounds[1] - bounds[0]);

  // An empty match straight after another does not count.
  std::string_view rest = text.substr(from);
  if (rest.empty()) return std::nullopt;
  pop_front_char(rest);
  return find(text, text.size() - rest.size(), false);
}

}  // namespace tonic
