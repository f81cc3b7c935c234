#include "server/reply/reply_parser.h"

#include <ostream>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "core/random.h"

namespace tonic {

void PrintTo(const Message& message, std::ostream* out) {
  *out << "reasoning [" << message.reasoning << "] content [" << message.content << "]";
  for (const auto& [index, name, arguments] : message.calls) *out << " " << index << ":" << name << arguments;
}

namespace {

class ReplyParserTest : public ::testing::Test {
 protected:
  const ReplyForm plain{.markup = {hermes_calls()}};
  const ReplyForm qwen{.markup = {hermes_calls()}, .tools = {{"f"}, {"g"}}};
  const ReplyForm llama{.markup = {llama_calls()}, .tools = {{"f"}, {"g"}}};
  const ReplyForm harmony{.markup = {harmony_calls()}, .tools = {{"f"}, {"g"}}};
  const ReplyForm ours{.tools = {{"f"}, {"g"}}};
  const ReplyForm python{.markup = {{.syntax = CallFormat::Syntax::literal,
                                     .marker = "<calls>",
                                     .first = "<calls>\1",
                                     .next = "\n\1",
                                     .last = "</calls>",
                                     .quote = "<q>"}},
                         .tools = {{"f"}, {"g"}}};
  const ReplyForm xml{.markup = {{.syntax = CallFormat::Syntax::tagged,
                                  .marker = "<tool_call>",
                                  .first = "<tool_call>\n<function=\1>\n",
                                  .last = "</function>\n</tool_call>",
                                  .text_member = {"<p=\3>\n", "\n</p>\n"},
                                  .other_member = {"<p=\3>\n", "\n</p>\n"}}},
                      .tools = {{"f",
                                 {{"text", types(R"({"type": "string"})")},
                                  {"count", types(R"({"$ref": "#/$defs/n", "$defs": {"n": {"enum": [1]}}})")},
                                  {"maybe", types(R"({"type": ["string", "null"]})")}}},
                                {"g"}}};

  static ValueTypes types(std::string_view text) {
    const Json schema = parse_json(text, "the schema");
    return ValueTypes::of(schema, schema);
  }
};

// Pushes pieces of up to `longest` bytes. What is written <|so|> is a special token.
Message parse_in_pieces(const ReplyForm& form, std::string_view text, size_t longest) {
  const auto parser = make_parser(form);
  Message message;
  for (uint64_t piece = 0; !text.empty() && !parser->over(); ++piece) {
    const bool special = text.starts_with("<|");
    const size_t size =
        special ? text.find("|>") + 2
                : std::min({1 + Random(longest).below(piece, longest), text.find("<|"), text.size()});
    if (special) {
      parser->push_special(text.substr(0, size), message);
    } else {
      parser->push(text.substr(0, size), message);
    }
    text.remove_prefix(size);
  }
  parser->finish(message);
  return message;
}

// However the text is cut, the message must be the same.
Message parse(const ReplyForm& form, std::string_view text) {
  const Message whole = parse_in_pieces(form, text, 1 << 30);
  for (const size_t longest : {1, 2, 5, 13}) EXPECT_EQ(parse_in_pieces(form, text, longest), whole) << text;
  return whole;
}

TEST_F(ReplyParserTest, PlainTextIsLeftAlone) {
  for (const char* text :
       {"", "\n", " a <think>b</think> \n", "<thin", R"(<tool_call>{"name": "f"}</tool_call>)"}) {
    EXPECT_EQ(parse(plain, text), (Message{.content = text}));
  }
}

TEST_F(ReplyParserTest, ReasoningIsKeptApart) {
  EXPECT_EQ(parse(plain, "<think>\na < b\n\nc\n</think>\n\nd\n"), (Message{"a < b\n\nc", "d\n"}));
  EXPECT_EQ(parse(plain, "<think>\n\n</think>\n\nd"), (Message{"", "d"}));
  EXPECT_EQ(parse(plain, "<think>cut</thi"), (Message{"cut</thi"}));
  EXPECT_EQ(parse({.markup = {hermes_calls()}, .reasoning = Reasoning::begun}, "a</think>b"),
            (Message{"a", "b"}));
  EXPECT_EQ(parse(qwen, R"(<think><tool_call>{"name": "f"}</think>)"),
            (Message{R"(<tool_call>{"name": "f"})"}));
}

TEST_F(ReplyParserTest, AContinuedMessageGoesOnWhereItWas) {
  EXPECT_EQ(
      parse({.markup = {hermes_calls()}, .reasoning = Reasoning::begun, .continues = true}, " a</think>b"),
      (Message{" a", "b"}));
  EXPECT_EQ(parse({.markup = {hermes_calls()}, .continues = true}, "<think> a"), (Message{"", "<think> a"}));
  EXPECT_EQ(parse({.markup = {harmony_calls()}, .continues = true}, " a<|return|>"), (Message{"", " a"}));
}

TEST_F(ReplyParserTest, QwenCalls) {
  EXPECT_EQ(parse(qwen, R"(On it.
<tool_call>
{"name": "f", "arguments": {"a": "}\"</tool_call>", "b": [{}]}}
</tool_call>
<tool_call>
{"arguments": {"c": 1}, "name": "g"}
</tool_call><tool_call>{"name": "f"}</tool_call><tool_call>{"name": "g", "arguments": "{\"d\": 2}"}</tool_call>)"),
            (Message{.content = "On it.",
                     .calls = {{0, "f", R"({"a": "}\"</tool_call>", "b": [{}]})"},
                               {1, "g", R"({"c":1})"},
                               {2, "f", "{}"},
                               {3, "g", R"({"d": 2})"}}}));
}

TEST_F(ReplyParserTest, ACallThatLacksItsEndStillCounts) {
  EXPECT_EQ(parse(qwen, R"(<tool_call>{"name": "f", "arguments": {}</tool_call>Done.)"),
            (Message{.content = "Done.", .calls = {{0, "f", "{}"}}}));
  EXPECT_EQ(parse(qwen, R"(<tool_call>{"name": "f", "arguments": {"a": "cu)"),
            (Message{.calls = {{0, "f", R"({"a": "cu)"}}}));
}

TEST_F(ReplyParserTest, WhatIsNoCallIsNotLost) {
  for (const char* text :
       {"Write\n<tool_call> tags.", R"(<tool_call>{"name": "h", "arguments": {}}</tool_call>)",
        "<tool_call>{oops}</tool_call>", R"(<tool_call>{"name": "f", "argu)"}) {
    EXPECT_EQ(parse(qwen, text), (Message{.content = text}));
  }
  for (const char* text :
       {R"({"name": "Ada", "parameters": {"a": 1}} is she)", R"(Try {"name": "f"})", "{", "{]"}) {
    EXPECT_EQ(parse(llama, text), (Message{.content = text}));
  }
}

TEST_F(ReplyParserTest, LlamaCalls) {
  EXPECT_EQ(
      parse(
          llama,
          R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}})"),
      (Message{.calls = {{0, "f", R"({"a": 1})"}, {1, "g", "{}"}}}));
}

TEST_F(ReplyParserTest, OurCallsMayFollowText) {
  EXPECT_EQ(parse(ours, R"(See {"name": "Ada"}.{"name": "f", "parameters": {}}{"name": "g"})"),
            (Message{.content = R"(See {"name": "Ada"}.)", .calls = {{0, "f", "{}"}, {1, "g", "{}"}}}));
}

TEST_F(ReplyParserTest, LiteralsBecomeJson) {
  EXPECT_EQ(parse(python, R"py(<calls>f(a='it\'s "x)"', b = (True, None,), c={1: -2e3},)
g{d:<q>\n"<</q><q>}</calls>Done)py"),
            (Message{.content = "Done",
                     .calls = {{0, "f", R"js({"a":"it's \"x)\"", "b" : [true, null], "c":{"1": -2e3}})js"},
                               {1, "g", R"({"d":"\\n\"<</q>"})"}}}));
  for (const char* text : {"<calls>h()</calls>", "<calls>f is one", "<calls>f"})
    EXPECT_EQ(parse(python, text), (Message{.content = text}));
}

TEST_F(ReplyParserTest, TaggedArgumentsAreTypedByTheirSchema) {
  const auto arguments = [&](const std::string& members) {
    return parse(xml, "<tool_call>\n<function=f>\n" + members + "</function>\n</tool_call>")
        .calls.at(0)
        .arguments;
  };
  EXPECT_EQ(arguments(""), "{}");
  EXPECT_EQ(arguments("<p=text>\n12\n</p>\n<p=count>\n12\n</p>\n"), R"({"text": "12", "count": 12})");
  EXPECT_EQ(arguments("<p=text>\n\n  a < \"b\"\n\n</p><p=count>many</p>"),
            R"({"text": "\n  a < \"b\"\n", "count": "many"})");
  EXPECT_EQ(arguments("<p=maybe>None</p><p=maybe>7</p><p=text>\n\n</p>"),
            R"({"maybe": null, "maybe": "7", "text": ""})");
  EXPECT_EQ(arguments("<p=new key>{'a': [False]}</p><p=x>1 + 1</p>"),
            R"({"new key": {"a": [false]}, "x": "1 + 1"})");
  EXPECT_EQ(arguments(R"({"text": "12"})"), R"({"text": "12"})");
}

TEST_F(ReplyParserTest, TaggedTextIsPassedOnAsItComes) {
  Message message;
  make_parser(xml)->push("<tool_call><function=f><p=text>\nlong\n</", message);
  EXPECT_EQ(message, (Message{.calls = {{0, "f", R"({"text": "long)"}}}));
}

TEST_F(ReplyParserTest, ArgumentsArePassedOnAsTheyCome) {
  const auto parser = make_parser(qwen);
  Message message;
  parser->push(R"(<tool_call>{"name": "f", "arguments": {"a)", message);
  EXPECT_EQ(std::exchange(message, {}), (Message{.calls = {{0, "f", R"({"a)"}}}));
  parser->push(R"(": 1}})", message);
  EXPECT_EQ(message, (Message{.calls = {{0, "", R"(": 1})"}}}));
}

TEST_F(ReplyParserTest, OneCallEndsAReplyThatMayHaveNoMore) {
  const ReplyForm form{.markup = {llama_calls()}, .tools = {{"f"}}, .parallel_calls = false};
  EXPECT_EQ(parse(form, R"({"name": "f"}{"name": "f"})"), (Message{.calls = {{0, "f", "{}"}}}));
}

TEST_F(ReplyParserTest, HarmonyChannels) {
  const std::string thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
  EXPECT_EQ(parse(harmony, thought + "<|channel|>final<|message|>to=functions.f<|return|>"),
            (Message{"Hm.", "to=functions.f"}));
  EXPECT_EQ(parse(harmony, thought + thought + "<|channel|>fin"), (Message{"Hm.\nHm."}));
  EXPECT_EQ(parse(harmony, "no markup"), (Message{.content = "no markup"}));
  for (const char* header :
       {"<|channel|>commentary to=functions.g <|constrain|>json", " to=functions.g<|channel|>commentary json",
        "<|channel|>analysis to=functions.g<|constrain|>json"}) {
    EXPECT_EQ(parse(harmony, thought + "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" +
                                 header + R"(<|message|>{"a": 1}<|call|>)"),
              (Message{"Hm.", "Wait.", {{0, "g", R"({"a": 1})"}}}));
  }
}

TEST_F(ReplyParserTest, AnyJumbleOfMarkupReadsAlikeHoweverItIsCut) {
  constexpr std::string_view kParts[] = {"<think>",
                                         "</think>",
                                         "<tool_call>",
                                         "</tool_call>",
                                         "\n",
                                         " ",
                                         "<",
                                         "{",
                                         "}",
                                         "\"",
                                         "\\",
                                         "x",
                                         R"({"name": "f", "arguments": {)",
                                         R"({"name": "g"})",
                                         "<|channel|>",
                                         "<|message|>",
                                         "<|end|>",
                                         "analysis",
                                         "<calls>f(",
                                         "</calls>",
                                         "<q>",
                                         "'",
                                         ")",
                                         "a=",
                                         "<tool_call><function=f>",
                                         "<p=text>",
                                         "<p=x>",
                                         "</p>",
                                         "</function>"};
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    std::string text;
    for (int i = 0; i < 12; ++i) text += kParts[Random(seed).below(i, std::size(kParts))];
    for (const ReplyForm* form : {&qwen, &llama, &harmony, &ours, &python, &xml}) parse(*form, text);
  }
}

}  // namespace
}  // namespace tonic
