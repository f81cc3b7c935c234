#include "chat/jinja/printing.h"

#include <algorithm>

#include <utf8proc.h>

#include "chat/jinja/limits.h"
#include "chat/jinja/operators.h"

namespace tonic::jinja {
namespace {

Text number_text(const Value& number) {
  Budget::spend(Budget::kStep);
  if (number.is(Value::integer)) return from_utf8(fmt::format("{}", number.as_integer()));
  const std::string shortest = fmt::format("{}", number.as_real());
  return from_utf8(shortest.find_first_of(".en") == std::string::npos ? shortest + ".0" : shortest);
}

// Appends `text` in quotes. escape(character) gives what stands for a character, or nothing if itself.
template <class Escape>
void append_quoted(Text& out, TextView text, char32_t quote, const Escape& escape) {
  append(out, {&quote, 1});
  for (const char32_t& element : text) {
    const char32_t character = code_point(element);
    std::string escaped;
    if (character == quote || character == '\\') {
      escaped = {'\\', static_cast<char>(character)};
    } else if (const size_t at = TextView(U"\n\r\t").find(character); at != TextView::npos) {
      escaped = {'\\', "nrt"[at]};
    } else {
      escaped = escape(static_cast<uint32_t>(character));
    }
    append(out, escaped.empty() ? TextView(&element, 1) : from_utf8(escaped, flags_of(element)));
  }
  append(out, {&quote, 1});
}

std::string python_escape(uint32_t character) {
  const auto category = utf8proc_category(static_cast<int32_t>(character));
  if (character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS)) return {};
  if (character < 0x100) return fmt::format("\\x{:02x}", character);
  return character < 0x10000 ? fmt::format("\\u{:04x}", character) : fmt::format("\\U{:08x}", character);
}

std::string json_escape(uint32_t character, bool ensure_ascii) {
  if (character == '\b') return "\\b";
  if (character == '\f') return "\\f";
  if (character >= ' ' && (character < 0x7F || !ensure_ascii)) return {};
  if (character < 0x10000) return fmt::format("\\u{:04x}", character);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((character - 0x10000) >> 10),
                     0xDC00 + (character & 0x3FF));
}

// Python's repr().
void append_repr(Text& out, const Value& value) {
  Budget::spend(Budget::kStep);
  TextView separator;
  if (value.is(Value::string)) {
    const Text& text = value.as_text();
    const bool doubled = find(text, U"'") != TextView::npos && find(text, U"\"") == TextView::npos;
    append_quoted(out, text, doubled ? '"' : '\'', python_escape);
  } else if (value.is(Value::list)) {
    const bool is_tuple = value.flavor() == Value::Flavor::tuple;
    append(out, is_tuple ? U"(" : U"[");
    for (const Value& item : value.as_list()) {
      append(out, std::exchange(separator, U", "));
      append_repr(out, item);
    }
    append(out, !is_tuple ? U"]" : value.as_list().size() == 1 ? U",)" : U")");
  } else if (value.is(Value::dict)) {
    append(out, U"{");
    for (const auto& [key, member] : value.as_dict()) {
      append(out, std::exchange(separator, U", "));
      append_repr(out, key);
      append(out, U": ");
      append_repr(out, member);
    }
    append(out, U"}");
  } else if (value.is(Value::boolean)) {
    append(out, value.truthy() ? U"True" : U"False");
  } else if (value.is_number()) {
    append(out, number_text(value));
  } else {
    require(value.is(Value::none) || value.is(Value::undefined), "cannot print {}", value.description());
    append(out, value.is(Value::none) ? U"None" : U"Undefined");
  }
}

class JsonWriter {
 public:
  JsonWriter(Text& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value) {
    Budget::spend(Budget::kStep);
    if (value.is(Value::string)) {
      append_quoted(out_, value.as_text(), '"',
                    [&](uint32_t c) { return json_escape(c, style_.ensure_ascii); });
    } else if (value.is(Value::list)) {
      write_all(U"[]", value.as_list(), [&](const Value& item) { write(item); });
    } else if (value.is(Value::dict)) {
      Dict members = value.as_dict();
      if (style_.sort_keys) std::ranges::stable_sort(members, less, &Dict::value_type::first);
      write_all(U"{}", members, [&](const auto& member) { write_member(member.first, member.second); });
    } else if (value.is(Value::boolean)) {
      append(out_, value.truthy() ? U"true" : U"false");
    } else if (value.is_number()) {
      append(out_, number_text(value));
    } else {
      require(value.is(Value::none), "cannot write {} as JSON", value.description());
      append(out_, U"null");
    }
  }

 private:
  void write_member(const Value& key, const Value& value) {
    write(key.is(Value::string) ? key : Value(to_json(key, style_)));
    append(out_, style_.key_separator);
    write(value);
  }

  template <class Items, class Write>
  void write_all(TextView brackets, const Items& items, const Write& write_one) {
    append(out_, brackets.substr(0, 1));
    ++depth_;
    for (const auto& item : items) {
      if (&item != items.data()) append(out_, style_.item_separator);
      start_line();
      write_one(item);
    }
    --depth_;
    if (!items.empty()) start_line();
    append(out_, brackets.substr(1));
  }

  void start_line() {
    if (!style_.indent) return;
    append(out_, U"\n");
    for (int level = 0; level < depth_; ++level) append(out_, *style_.indent);
  }

  Text& out_;
  const JsonStyle& style_;
  int depth_ = 0;
};

}  // namespace

Value to_string(const Value& value) {
  if (value.is(Value::string)) return value;
  Text text;
  if (!value.is(Value::undefined)) append_repr(text, value);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonWriter(text, style).write(value);
  return text;
}

}  // namespace tonic::jinja
