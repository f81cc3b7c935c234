#pragma once

// How a model marks up its reasoning and its calls. The server's parser and its masks both follow this.

#include <cstdint>
#include <string>
#include <string_view>

namespace tonic {

// Markup is text with slots. Its white space is layout, which a model may vary.
constexpr char kNameSlot = '\1';  // A tool's name.
constexpr char kWordSlot = '\2';  // An id or a counter, which means nothing to us.
constexpr char kKeySlot = '\3';   // An argument's name.

// The calls of a message are written
//
//   first BODY next BODY ... last
//
// where a body is the arguments, or in the `object` syntax the name as well.
struct CallFormat {
  enum class Syntax : uint8_t {
    object,   // {"name": "f", "arguments": {"a": "x"}}
    json,     // {"a": "x"}
    literal,  // (a="x"), as in Python, or {a:<|"|>x<|"|>}
    tagged,   // <parameter=a>x</parameter>, where only the schema tells a string from a number
    harmony,  // gpt-oss's messages on channels, of which the other members say nothing
  };

  // What is written around one argument.
  struct Member {
    std::string before;  // With the key's slot.
    std::string after;
  };

  Syntax syntax = Syntax::object;
  std::string marker;  // The text by which calls are found. With none, they can only open the answer.
  std::string first;
  std::string next;  // If it is empty, masks allow only one call.
  std::string last;

  // Of the `object` syntax.
  std::string name_key = "name";
  std::string arguments_key = "parameters";

  // Of the `literal` and `tagged` syntaxes.
  Member text_member;
  Member other_member;
  std::string separator;
  std::string brackets;  // Around a literal's members.
  std::string quote;     // Around a literal's strings, if it is a tag. Nothing is escaped within those.

  bool has_json_arguments() const { return syntax != Syntax::literal && syntax != Syntax::tagged; }

  // For a format that has JSON arguments.
  std::string spell(std::string_view name, std::string_view arguments) const;

  // Whether the token is part of the markup.
  bool uses(std::string_view token) const;
};

CallFormat hermes_calls();
CallFormat granite_calls();
CallFormat llama_calls();
CallFormat harmony_calls();

// Ours, for a model that has none of its own: Llama's object, anywhere in the answer.
CallFormat plain_calls();

// What the prompt's last words say about reasoning.
enum class Reasoning : uint8_t { possible, begun, over };

// All but harmony's models may reason between two tags before they answer.
struct ReasoningTags {
  std::string begin = "<think>";
  std::string end = "</think>";

  // A template may open the reasoning for the model, or close it to turn it off.
  Reasoning after(std::string_view prompt) const;

  // Of an answer that is to be continued.
  Reasoning within(std::string_view answer) const;
};

struct Markup {
  CallFormat calls = plain_calls();
  ReasoningTags reasoning;

  bool is_harmony() const { return calls.syntax == CallFormat::Syntax::harmony; }
};

constexpr std::string_view kLayout = " \t\r\n";

bool is_in_name(unsigned char character);                // A tool's.
std::string_view without_layout(std::string_view text);  // At either end.
std::string with_slot_filled(std::string markup, char slot, std::string_view text);

}  // namespace tonic
