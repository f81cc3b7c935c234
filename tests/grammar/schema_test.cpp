#include "grammar/schema.h"

#include <regex>

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "grammar/grammar.h"
#include "grammar/regex.h"
#include "support/expect_error.h"
#include "text/utf8.h"

namespace tonic {
namespace {

using Texts = std::initializer_list<const char*>;

void expect_language(Rules& rules, Rule rule, Texts allowed, Texts refused) {
  for (const char* text : allowed) EXPECT_TRUE(rules.matches(rule, text)) << text;
  for (const char* text : refused) EXPECT_FALSE(rules.matches(rule, text)) << text;
}

void expect_schema(const char* schema, Texts allowed, Texts refused) {
  SCOPED_TRACE(schema);
  Rules rules;
  expect_language(rules, schema_rule(rules, parse_json(schema, "schema")), allowed, refused);
}

void expect_loose(const std::string& schema, Texts allowed, Texts refused) {
  SCOPED_TRACE(schema.substr(0, 200));
  GrammarBuilder builder(std::make_shared<Vocabulary>(std::vector<std::string>{"a"}));
  const Rule reply = builder.json(parse_json(schema, "schema"), Strictness::loose);
  const auto grammar = std::move(builder).build(reply);
  Rules rules = Rules::on_top_of(grammar->rules);
  expect_language(rules, reply, allowed, refused);
}

void expect_regex(const char* pattern, Texts allowed, Texts refused) {
  SCOPED_TRACE(pattern);
  Rules rules;
  expect_language(rules, regex_rule(rules, pattern), allowed, refused);
}

void compile(const std::string& schema) {
  grammar_of_schema(std::make_shared<Vocabulary>(std::vector<std::string>{"a"}),
                    parse_json(schema, "schema"));
}

// `count` items joined by commas. In the item, @ stands for its number and ~ for the next.
std::string numbered(std::string_view item, int count) {
  std::string text;
  for (int index = 0; index < count; ++index) {
    if (index > 0) text += ',';
    for (const char c : item)
      text += c == '@' || c == '~' ? std::to_string(index + (c == '~')) : std::string(1, c);
  }
  return text;
}

// Definitions 0 to `count`, of which each but the last is as given.
std::string chain(const char* definition, int count) {
  return fmt::format(R"("$defs": {{{}, "{}": {{}}}})", numbered(definition, count), count);
}

TEST(Regex, MatchesAsECMAScriptDoes) {
  expect_regex("a(b|cd)*e?", {"a", "abcdb", "ae"}, {"", "ac", "aee"});
  expect_regex(R"(\d{2,3}-\w{2}\s?x{2,}?)", {"12-a_xx", "123-9Z xxx"}, {"1-abxx", "1234-abxx", "12-abx"});
  expect_regex(R"([^a-c\d][-+]?[\]x-])", {"é]", "d+-", "\nx"}, {"b]", "5x"});
  expect_regex(R"((?<y>\u00e9|\ud83d\ude00|\u{4e2d})(?:\x41\.)a{b)", {"éA.a{b", "😀A.a{b", "中A.a{b"},
               {"éAxa{b"});
  expect_regex(".", {"😀", "\x7f"},
               {"\n", "\xff", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe4\xb8"});
  expect_regex("(a*)*|(b?){3}", {"", "aaa", "bb"}, {"bbbb", "ab"});
}

// Two letters make up few enough texts to try them all against the standard library.
TEST(Regex, LookaheadsAndAnchorsAgreeWithTheStandardLibrary) {
  auto random = [draws = 0]() mutable { return Random(4).bits(draws++); };
  const std::function<std::string(int)> pattern = [&](int depth) {
    static constexpr const char* kTerms[] = {"a", "b", ".", "a*", "(ab)+", "b?", ".{2}", "$"};
    static constexpr const char* kGroups[] = {"(?={})", "(?!{})", "({})?", "({}|b)"};
    std::string text;
    for (uint64_t terms = 1 + random() % 3; terms > 0; --terms) {
      text += depth == 0 || random() % 2 == 0
                  ? kTerms[random() % 8]
                  : fmt::format(fmt::runtime(kGroups[random() % 4]), pattern(depth - 1));
    }
    return text;
  };
  for (int round = 0; round < 200; ++round) {
    const std::string source = (round % 2 == 0 ? "^" : "") + pattern(2);
    const std::regex reference(source);
    Rules rules;
    const Rule rule = regex_rule(rules, source, in_utf8, RegexMatch::anywhere);
    for (unsigned code = 1; code < 64; ++code) {
      std::string text;
      for (unsigned bits = code; bits > 1; bits /= 2) text += "ab"[bits % 2];
      ASSERT_EQ(rules.matches(rule, text), std::regex_search(text, reference)) << source << " on " << text;
    }
  }
}

TEST(Regex, ARangeOfCharactersHoldsItsEndsAndNothingBeyond) {
  auto random = [draws = 0]() mutable { return Random(1).bits(draws++); };
  for (int round = 0; round < 300; ++round) {
    const auto character = [&] {
      return static_cast<char32_t>(1 + random() % (kLastCharacter >> random() % 14));
    };
    const auto [first, last] = std::minmax({character(), character()});
    Rules rules;
    const Rule rule = in_json_string(rules, {{first, last}});
    for (const char32_t probe :
         {char32_t(first - 1), first, last, char32_t(last + 1), character(), character()}) {
      if (probe > kLastCharacter || (probe >= 0xD800 && probe <= 0xDFFF)) continue;
      std::string text;
      append_utf8(text, probe);
      text = Json(text).dump();
      EXPECT_EQ(rules.matches(rule, text.substr(1, text.size() - 2)), first <= probe && probe <= last)
          << text;
    }
  }
}

TEST(Regex, NamesWhatItLacks) {
  Rules rules;
  EXPECT_ERROR(regex_rule(rules, "(?<=a)"), "lookbehind");
  EXPECT_ERROR(regex_rule(rules, "((?!a).)*"), "repeating");
  EXPECT_ERROR(regex_rule(rules, R"((a)\1)"), R"('\1')");
  EXPECT_ERROR(regex_rule(rules, R"(\p{L})"), R"('\p')");
  EXPECT_ERROR(regex_rule(rules, "(?i)a"), "flag");
  EXPECT_ERROR(regex_rule(rules, "a^b"), "'^'");
  EXPECT_ERROR(regex_rule(rules, "(a"), "unmatched");
  EXPECT_ERROR(regex_rule(rules, "a)"), "unmatched");
  EXPECT_ERROR(regex_rule(rules, "[a"), "ends inside");
  EXPECT_ERROR(regex_rule(rules, "[z-a]"), "bad range");
  EXPECT_ERROR(regex_rule(rules, "a**"), "nothing to repeat");
  EXPECT_ERROR(regex_rule(rules, "a{99999999999}"), "too large");
  EXPECT_ERROR(regex_rule(rules, std::string(65, '(')), "64 groups");
}

TEST(Schema, AnyValue) {
  expect_schema("{}", {"null", "-1.5e-3", R"("\u00e9\/\ud83d\ude00")", "[[], {}]", "{\n  \"a\": [1,true]\n}"},
                {"", "01", "1.", R"("\ud83d")", "\"\t\"", "[1,]", "{1: 2}", "[1,  2]", "nul"});
}

TEST(Schema, PropertiesComeInOrderAndOthersOnlyWhenAskedFor) {
  expect_schema(
      R"({"properties": {"a": {"type": "null"}, "b": true, "c": {}, "d": false}, "required": ["b"]})",
      {R"({"b":1})", R"({"a":null, "b":1, "c":2})", R"({"b":1,"c":2})"},
      {"{}", R"({"a":null})", R"({"b":1,"a":null})", R"({"b":1,"d":1})", R"({"b":1,"x":1})", "1"});
  expect_schema(R"({"properties": {"a\"": {"type": "null"}}, "additionalProperties": {"type": "integer"}})",
                {"{}", R"({"a\"":null,"a":1})", R"({"a\"b":1})"}, {R"({"a\"":1})", R"({"a\u0022":1})"});
  expect_schema(R"({"type": "object", "propertyNames": {"enum": ["x", "y"]}, "required": ["x"]})",
                {R"({"x":1,"y":[]})"}, {"{}", R"({"x":1,"z":1})"});
}

TEST(Schema, Arrays) {
  expect_schema(R"({"items": {"type": "integer"}, "minItems": 2, "maxItems": 3})", {"[1,2]", "[1, 2, 3]"},
                {"[]", "[1]", "[1,2,3,4]", "[1,2.5]"});
  expect_schema(R"({"prefixItems": [{"const": 1}, {"const": 2}], "items": false})", {"[]", "[1]", "[1,2]"},
                {"[2]", "[1,2,3]"});
  expect_schema(R"({"prefixItems": [{"const": 1}, {"const": 2}], "maxItems": 1})", {"[1]"}, {"[1,2]"});
  expect_schema(R"({"maxItems": 0})", {"[]"}, {"[1]"});
}

TEST(Schema, NoValueComesTwiceInASet) {
  expect_schema(R"({"uniqueItems": true})", {"[]", R"([1, 12, 1.5, "1", "a,", "a", "", null, true])"},
                {"[1,2,1]", "[1,1.0]", "[1,1e0]", "[0,-0]", "[0.5,0.50]", R"(["a","b","a"])",
                 R"(["a","\u0061"])", "[0.1,0.10000000000000001]", "[1,]", "[[],[]]"});
  expect_schema(R"({"items": {"enum": ["a", "ab", 1]}, "uniqueItems": true, "minItems": 2, "maxItems": 2})",
                {R"(["ab", "a"])", R"([1,"a"])"}, {"[]", "[1]", R"(["a","a"])", R"(["a","ab",1])"});
  expect_schema(R"({"items": {"enum": [1.0, 1.5]}, "uniqueItems": true})", {"[1.5,1]"}, {"[1,1.0]"});
  expect_schema(R"({"enum": [[1, 1], [1, 2]], "uniqueItems": true})", {"[1,2]"}, {"[1,1]"});
  EXPECT_ERROR(compile(R"({"items": {"type": "boolean"}, "uniqueItems": true, "minItems": 3})"), "no value");
}

TEST(Schema, PropertiesByPatternAndByCount) {
  expect_schema(R"({"properties": {"ax": {"minimum": 5}}, "additionalProperties": {"type": "null"},
                    "patternProperties": {"^a": {"type": "integer"}, "z$": {"type": "string"}}})",
                {R"({"ax":5,"ab":1,"bz":"","b":null})"},
                {R"({"ax":5.5})", R"({"ax":1})", R"({"ab":null})", R"({"az":1})", R"({"b":1})"});
  expect_schema(R"({"minProperties": 1, "maxProperties": 2})", {R"({"a":1})", R"({"a":1,"b":1})"},
                {"{}", R"({"a":1,"b":1,"c":1})"});
  expect_schema(R"({"maxProperties": 0})", {"{}"}, {R"({"a":1})"});
}

TEST(Schema, EarlierDrafts) {
  expect_schema(R"({"items": [{"const": 1}], "additionalItems": {"const": 2}})", {"[1,2,2]"},
                {"[2]", "[1,1]"});
  expect_schema(R"({"items": {"const": 1}, "additionalItems": false})", {"[1,1]"}, {"[2]"});
  expect_schema(R"({"minimum": 1, "exclusiveMinimum": true, "maximum": 2, "exclusiveMaximum": false})",
                {"1.5", "2"}, {"1"});
  expect_schema(R"({"anyOf": [{"not": {}}, {"type": "null"}]})", {"null"}, {"1"});
}

TEST(Schema, StringsAreMeasuredAndMatchedOnceDecoded) {
  expect_schema(R"({"minLength": 2, "maxLength": 2})", {R"("é😀")", R"("\n\ud83d\ude00")"},
                {R"("é")", R"("abc")"});
  expect_schema(R"({"pattern": "b\"", "maxLength": 4})", {R"("b\"")", R"("ab\"c")"},
                {R"("b")", R"("aaab\"")"});
  expect_schema(R"({"pattern": "^a|z$"})", {R"("ax")", R"("xz")"}, {R"("xa")", R"("zx")"});
  expect_schema(R"({"format": "date"})", {R"("2024-02-29")", R"("2000-02-29")", R"("1999-12-31")"},
                {R"("2023-02-29")", R"("1900-02-29")", R"("2024-04-31")", R"("0000-01-01")"});
  expect_schema(R"({"format": "ipv6"})", {R"("::")", R"("fe80::1")", R"("1:2:3:4:5:6:7:8")"},
                {R"("1::2::3")", R"("1:2:3:4::5:6:7:8")"});
}

TEST(Schema, NumbersAreExactlyThoseWithinTheirBounds) {
  auto random = [draws = 0]() mutable { return Random(2).bits(draws++); };
  const auto number = [&] {
    return (static_cast<int>(random() % 2400) - 1200) / (random() % 2 == 0 ? 1.0 : 8.0);
  };
  for (int round = 0; round < 200; ++round) {
    const auto [low, high] = std::minmax({number(), number()});
    const bool whole = round % 2 == 0;
    const bool open = round % 3 == 0;
    const int divisor = whole ? 1 + round % 7 : 0;
    if (high - low < 10) continue;
    Json schema{{"type", whole ? "integer" : "number"},
                {open ? "exclusiveMinimum" : "minimum", low},
                {open ? "exclusiveMaximum" : "maximum", high}};
    if (whole) schema["multipleOf"] = divisor;
    Rules rules;
    const Rule rule = schema_rule(rules, schema);
    for (const double near : {low, high, 0.0, number(), number()}) {
      for (int eighths = -16; eighths <= 16; ++eighths) {
        const double value = near + eighths / 8.0;
        const bool within = open ? low < value && value < high : low <= value && value <= high;
        EXPECT_EQ(rules.matches(rule, fmt::format("{}", value)),
                  within && (!whole || std::fmod(value, divisor) == 0))
            << value << " under " << schema.dump();
      }
    }
  }
  expect_schema(R"({"exclusiveMinimum": 0, "exclusiveMaximum": 1})", {"0.000001", "0.999999"},
                {"0", "0.0", "-0.1", "1.0", "0.99999999999999999999", "5e0"});
  expect_schema(R"({"type": "integer", "maximum": 9223372036854775807})", {"9223372036854775807"},
                {"9223372036854775808"});
}

TEST(Schema, DecimalSteps) {
  expect_schema(R"({"multipleOf": 0.25, "maximum": 2})", {"1", "-0.75", "1.50", "2.0"},
                {"0.2", "2.25", "1e-1"});
  expect_schema(R"({"multipleOf": 0.01})", {"19.99", "0.07", "3.1"}, {"0.001", "1e-3"});
  expect_schema(R"({"allOf": [{"multipleOf": 0.25}, {"multipleOf": 0.1}]})", {"0.5"}, {"0.25", "0.1"});
}

TEST(Schema, SubschemasCombine) {
  expect_schema(R"({"enum": [12, 1, 123, 14, 1, "1"]})", {"1", "12", "123", "14", R"("1")"},
                {"", "13", "124"});
  expect_schema(R"({"type": ["string", "null"], "enum": ["ab", "abc", 1, null], "maxLength": 2})",
                {R"("ab")", "null"}, {R"("abc")", "1"});
  expect_schema(R"({"$defs": {"a b/c": {"properties": {"n": {"minimum": 3}}}},
                    "allOf": [{"$ref": "#/$defs/a%20b~1c"}, {"properties": {"n": {"maximum": 4}}, "required": ["n"]}]})",
                {R"({"n":3.5})"}, {"{}", R"({"n":2})", R"({"n":5})"});
  expect_schema(R"({"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 8}]})", {"1", "8"},
                {"4", "0.5"});
  expect_schema(
      R"({"oneOf": [{"properties": {"kind": {"const": "a"}}, "required": ["kind"], "type": "object"},
                              {"properties": {"kind": {"const": "b"}}, "required": ["kind"], "type": "object"},
                              {"type": "null"}]})",
      {R"({"kind":"b"})", "null"}, {"{}"});
  expect_schema(
      R"({"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]})",
      {R"({"next":{"next":{"next":null}}})"}, {R"({"next":{}})"});
}

TEST(Schema, RefusesByNameAndPlace) {
  EXPECT_ERROR(compile(R"({"properties": {"a": {"uniqueItems": true, "items": {"type": "object"}}}})"),
               "#/properties/a/uniqueItems: 'uniqueItems' is not supported");
  EXPECT_ERROR(compile(R"({"if": {}})"), "'if' is not supported");
  EXPECT_ERROR(compile(R"({"minProperties": 2})"), "'minProperties'");
  EXPECT_ERROR(compile(R"({"required": ["a"], "maxProperties": 0})"), "'maxProperties'");
  EXPECT_ERROR(compile(R"({"oneOf": [{"const": 1}, {"const": 2}, {"enum": [3, 1.0]}]})"), "'oneOf'");
  EXPECT_ERROR(compile(R"({"oneOf": [{"const": 1}, {"type": "integer"}]})"), "'oneOf'");
  EXPECT_ERROR(compile(R"({"format": "ulid"})"), "'format'");
  EXPECT_ERROR(compile(R"({"not": {"const": 1}})"), "'not'");
  EXPECT_ERROR(compile(R"({"oneOf": [{"type": "integer"}, {"minimum": 0}]})"), "'oneOf'");
  EXPECT_ERROR(compile(R"({"multipleOf": 0.3})"), "'multipleOf'");
  EXPECT_ERROR(compile(R"({"format": "colour"})"), R"('format' "colour")");
  EXPECT_ERROR(compile(R"({"items": {"pattern": "(?<!a)b"}})"), "#/items/pattern: lookbehind");
  EXPECT_ERROR(compile(R"({"$ref": "other.json"})"), "'$ref'");
  EXPECT_ERROR(compile(R"({"$ref": "#/$defs/a"})"), "nothing at");
  EXPECT_ERROR(compile(R"({"$ref": "#"})"), "circle");
  EXPECT_ERROR(compile(R"({"type": "float"})"), R"(no type "float")");
  EXPECT_ERROR(compile(R"({"minLength": -1})"), "'minLength'");
  EXPECT_ERROR(compile(R"({"required": true})"), "'required'");
  EXPECT_ERROR(compile(R"({"properties": {"a": "string"}})"), "#/properties/a: a schema must be");
  EXPECT_ERROR(compile(R"({"pattern": "^a{5}$", "maxLength": 4})"), "no value is valid");
  EXPECT_ERROR(compile(R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})"), "no value is valid");
  EXPECT_ERROR(compile(R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})"), "no finite value");
}

TEST(Schema, TakesLargeOnesAndRefusesThosePastTheLimits) {
  compile(fmt::format(R"({{"properties": {{{}}}, "required": [{}]}})",
                      numbered(R"("p@": {"type": "string"})", 1000), numbered(R"("p@")", 1000)));
  compile(R"({"enum": [)" + numbered(R"("value @")", 20'000) + "]}");
  compile(R"({"pattern": "^[a-z]+@[a-z]+$", "maxLength": 2147483647})");
  compile(R"({"oneOf": [)" + numbered(R"({"const": "v@", "title": "Value @"})", 10'000) + "]}");
  const auto compile_chain = [](const char* definition, int count) {
    compile(R"({"$ref": "#/$defs/0", )" + chain(definition, count) + "}");
  };
  compile_chain(R"("@": {"prefixItems": [{"$ref": "#/$defs/~"}, {"$ref": "#/$defs/~"}]})", 100);

  EXPECT_ERROR(compile(R"({"properties": {)" + numbered(R"("p@": {})", 1001) + "}}"), "the limit is 1000");
  EXPECT_ERROR(compile(R"({"enum": [)" + numbered(R"("value @")", 50'000) + "]}"), "512");
  EXPECT_ERROR(compile_chain(R"("@": {"items": {"$ref": "#/$defs/~"}})", 300), "256 levels");
  EXPECT_ERROR(compile_chain(R"("@": {"anyOf": [{"$ref": "#/$defs/~"}, {"$ref": "#/$defs/~"}]})", 60),
               "too complex");
}

TEST(LooseSchema, LetsGoOfOneKeywordAndKeepsItsNeighbours) {
  for (const char* keyword :
       {R"("format": "colour")", R"("pattern": "\\p{L}")", R"("pattern": "[")", R"("$ref": "#/nowhere")",
        R"("$ref": "other.json")", R"("$ref": "#")", R"("if": {})", R"("not": {"const": 1})",
        R"("minLength": "1")", R"("allOf": [7, {"type": "str"}])", R"("oneOf": [{}, {}])",
        R"("required": true)"}) {
    expect_loose(fmt::format(R"({{"type": "string", "maxLength": 2, {}}})", keyword), {R"("ab")"},
                 {R"("abc")", "1"});
  }
  expect_loose(R"({"multipleOf": 0.3, "maximum": 1})", {"0.9"}, {"1.2"});
  expect_loose(R"({"items": {"required": ["a"]}, "uniqueItems": true})", {R"([{"a":1},{"a":1}])"}, {"[{}]"});
  expect_loose(R"({"items": {"type": "integer"}, "uniqueItems": true})", {"[1,2]"}, {"[1,1]"});
}

TEST(LooseSchema, LetsGoOfTheUnsatisfiableOnlyIfItCannotBeLeftOut) {
  const std::string properties = R"({"properties": {"a": {"minimum": 2, "maximum": 1}, "b": {"const": 1}})";
  expect_loose(properties + "}", {R"({"b":1})"}, {R"({"a":1})"});
  expect_loose(properties + R"(, "required": ["a"]})", {R"({"a":7,"b":1})"},
               {R"({"a":""})", R"({"a":7,"b":2})"});
  expect_loose(R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})", {R"({"a":{}})"}, {"{}"});
  expect_loose("false", {"1"}, {"one"});
}

TEST(LooseSchema, LetsGoOfOnlyThePartThatIsPastALimit) {
  const auto expect_beside = [](const std::string& part, const std::string& definitions, const char* value) {
    expect_loose(fmt::format(R"({{"properties": {{"a": {{"const": 1}}, "b": {}, "c": {{"const": 1}}}}, {}}})",
                             part, definitions),
                 {fmt::format(R"({{"a":1,"b":{},"c":1}})", value).c_str()}, {R"({"a":2})", R"({"c":2})"});
  };
  const std::string first = R"({"$ref": "#/$defs/0"})";
  const std::string none = R"("$defs": {})";
  expect_beside(R"({"properties": {)" + numbered(R"("p@": {})", 1001) + "}}", none, R"({"x":1})");
  expect_beside(R"({"enum": [)" + numbered(R"("@ is number @")", 40'000) + "]}", none, R"("x")");
  expect_beside(first, chain(R"("@": {"items": {"$ref": "#/$defs/~"}})", 300), "[[]]");
  expect_beside(first, chain(R"("@": {"anyOf": [{"$ref": "#/$defs/~"}, {"$ref": "#/$defs/~"}]})", 60), "1");
}

TEST(LooseSchema, LeavesRoomForTheRestOfTheReplyHoweverManyThereAre) {
  const Json hopeless =
      parse_json(R"({"type": "null", "$ref": "#/$defs/0", )" +
                     chain(R"("@": {"anyOf": [{"$ref": "#/$defs/~"}, {"$ref": "#/$defs/~"}]})", 60) + "}",
                 "schema");
  GrammarBuilder builder(std::make_shared<Vocabulary>(std::vector<std::string>{"a"}));
  std::vector<Rule> calls(200);
  for (size_t tool = 0; tool < calls.size(); ++tool) {
    calls[tool] =
        builder.sequence({builder.text(std::to_string(tool)), builder.json(hopeless, Strictness::loose)});
  }
  const Rule reply = builder.one_of(calls);
  const auto grammar = std::move(builder).build(reply);
  Rules rules = Rules::on_top_of(grammar->rules);
  expect_language(rules, reply, {"0null", "199null"}, {"0true", "199true"});
}

// Any keyword with any value, mostly nonsense.
Json random_schema(auto& random, int depth) {
  static const Json keywords =
      Json::parse(R"(["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not",
      "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "properties", "required", "propertyNames",
      "additionalProperties", "patternProperties", "minProperties", "maxProperties", "pattern", "format",
      "minLength", "maxLength", "minimum", "exclusiveMaximum", "multipleOf"])");
  static const Json values =
      Json::parse(R"([0, 1, 3, -1, 0.5, 1e300, true, false, null, "#", "#/items", "string",
      "object", "array", "date", "^a", "(", [], ["a"], {}, {"$ref": "#"}])");
  if (depth == 0 || random() % 5 == 0) return values[random() % values.size()];
  Json schema = Json::object();
  for (uint64_t count = random() % 7; count > 0; --count) {
    const Json inner = random_schema(random, random() % 2 == 0 ? 0 : depth - 1);
    const uint64_t form = random() % 4;
    schema[keywords[random() % keywords.size()].template get<std::string>()] =
        form == 0   ? Json::array({inner, random_schema(random, depth - 1)})
        : form == 1 ? Json{{"a", inner}}
                    : inner;
  }
  return schema;
}

TEST(LooseSchema, NeverFailsAndLeadsToJson) {
  auto random = [draws = 0]() mutable { return Random(5).bits(draws++); };
  for (int round = 0; round < 1000; ++round) {
    const Json schema = random_schema(random, 3);
    SCOPED_TRACE(schema.dump());
    Rules rules;
    Rule rule = schema_rule(rules, schema, Strictness::loose);
    ASSERT_TRUE(rules.recursion_ends());
    std::string text;
    while (!rules.is_complete(rule) && text.size() < 40) {
      std::string next;
      for (int byte = 0; byte < kFirstToken; ++byte) {
        if (rules.derive(rule, byte) != Rule::none) next += static_cast<char>(byte);
      }
      ASSERT_FALSE(next.empty()) << text;
      text += next[random() % next.size()];
      rule = rules.derive(rule, static_cast<uint8_t>(text.back()));
    }
    EXPECT_TRUE(!rules.is_complete(rule) || Json::accept(text)) << text;
  }
}

}  // namespace
}  // namespace tonic
