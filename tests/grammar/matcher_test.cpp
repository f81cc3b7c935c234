#include "grammar/matcher.h"

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;

constexpr int32_t kEnd = 256;
constexpr int32_t kMarker = 257;

// Every byte, two special tokens, and then pieces of JSON cut anywhere, even inside a character. The
// last ones span the items of a set.
std::shared_ptr<const Vocabulary> vocabulary() {
  static const auto made = [] {
    std::vector<std::string> tokens(kMarker + 1);
    for (int byte = 0; byte < 256; ++byte) tokens[byte] = static_cast<char>(byte);
    const std::string text =
        R"({"name": "Zoë 中文😀 and a rather long run of plain words", "tags": ["a\n", "b@c.de"],)"
        "\n  \"next\": {\"size\": -12.50, \"ok\":true}, \"x\": [null, 305]}";
    auto random = [draws = 0]() mutable { return Random(0).bits(draws++); };
    for (int i = 0; i < 500; ++i)
      tokens.push_back(text.substr(random() % text.size(), 1 + random() % (i % 8 == 0 ? 32 : 6)));
    tokens.insert(tokens.end(),
                  {"1,", "2,1", "1,1,", "1,1]", "2,12,", ",1,", "1,2],[1", R"(a","a")", R"(",")"});
    return std::make_shared<const Vocabulary>(tokens);
  }();
  return made;
}

std::shared_ptr<const Grammar> grammar_of(const char* schema) {
  return grammar_of_schema(vocabulary(), parse_json(schema, "schema"));
}

std::vector<int32_t> allowed_ids(Matcher& matcher) {
  const TokenMask& mask = matcher.allowed();
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < vocabulary()->size(); ++id) {
    if ((mask[id / 32] >> id % 32 & 1) != 0) ids.push_back(id);
  }
  return ids;
}

bool accept_text(Matcher& matcher, std::string_view text) {
  return std::ranges::all_of(text, [&](uint8_t byte) { return matcher.accept(byte); });
}

TEST(Matcher, AllowsWhatTryingEveryTokenWouldAndNeverRunsOut) {
  auto random = [draws = 0]() mutable { return Random(3).bits(draws++); };
  for (
      const char* schema : {
          "{}",
          R"({"uniqueItems": true, "minItems": 4})",
          R"({"items": {"items": {"enum": [1, 12, 2, "a"]}, "uniqueItems": true, "minItems": 2}})",
          R"({"minLength": 3, "maxLength": 30})",
          R"({"pattern": "^[a-zë ]+中?$", "minLength": 4, "maxLength": 9})",
          R"({"items": {"anyOf": [{"format": "email"}, {"maxLength": 2}, {"minimum": -13, "maximum": 305}]}})",
          R"({"properties": {"name": {"enum": ["Zoë", "a"]}, "next": {"$ref": "#"}}, "additionalProperties": true})",
      }) {
    const auto grammar = grammar_of(schema);
    Rules rules = Rules::on_top_of(grammar->rules);
    const auto after = [&](Rule rule, int32_t id) {
      const std::string& bytes = vocabulary()->bytes_of(id);
      return bytes.empty() ? Rule::none : rules.derive(rule, bytes);
    };
    for (int walk = 0; walk < 12; ++walk) {
      Matcher matcher(grammar, {kEnd});
      std::string text;
      for (Rule rule = grammar->reply; text.size() < 120;) {
        std::vector<int32_t> expected;
        for (int32_t id = 0; id < vocabulary()->size(); ++id) {
          if (id == kEnd ? rules.is_complete(rule) : after(rule, id) != Rule::none) expected.push_back(id);
        }
        ASSERT_EQ(allowed_ids(matcher), expected) << schema << " after " << text;
        ASSERT_FALSE(expected.empty()) << schema << " after " << text;

        const int32_t id = expected[random() % expected.size()];
        ASSERT_TRUE(matcher.accept(id));
        if (id == kEnd) {
          EXPECT_NO_THROW(parse_json(text, "reply")) << text;
          break;
        }
        rule = after(rule, id);
        text += vocabulary()->bytes_of(id);
      }
    }
  }
}

TEST(Matcher, FreeTokensThenCallsOfEitherTool) {
  GrammarBuilder builder(vocabulary());
  const auto call = [&](const char* name, const char* type) {
    return builder.sequence({builder.text(name), builder.json({{"type", type}}), builder.token(kMarker)});
  };
  const Rule calls = builder.one_or_more(builder.one_of({call("<f>", "boolean"), call("<g>", "null")}));
  const Rule reply = builder.sequence({builder.anything_but(kMarker), builder.token(kMarker), calls});
  Matcher matcher(std::move(builder).build(reply), {kEnd});

  EXPECT_TRUE(accept_text(matcher, "thinking \xff"));
  EXPECT_EQ(allowed_ids(matcher).size(), vocabulary()->size() - 1);
  EXPECT_FALSE(matcher.accept(kEnd));
  EXPECT_TRUE(matcher.accept(kMarker));
  EXPECT_FALSE(accept_text(matcher, "<g>t"));
  EXPECT_TRUE(accept_text(matcher, "null"));
  EXPECT_THAT(allowed_ids(matcher), ElementsAre(kMarker));
  EXPECT_TRUE(matcher.accept(kMarker));
  EXPECT_THAT(allowed_ids(matcher), ElementsAre('<', kEnd));
}

TEST(Matcher, AStopTokenMayBeWhatCompletesTheReply) {
  GrammarBuilder builder(vocabulary());
  const Rule reply = builder.sequence({builder.text("!"), builder.token(kMarker)});
  Matcher matcher(std::move(builder).build(reply), {kEnd, kMarker, 1'000'000});
  EXPECT_TRUE(matcher.accept('!'));
  EXPECT_THAT(allowed_ids(matcher), ElementsAre(kMarker));
}

// Both go on for long enough that the matcher forgets what it has worked out, several times.
TEST(Matcher, KeepsCountInLongStringsAndDeepNests) {
  constexpr size_t kLength = 3000;
  Matcher string(grammar_of(R"({"maxLength": 3000})"), {kEnd});
  EXPECT_TRUE(accept_text(string, '"' + std::string(kLength, 'a')));
  EXPECT_FALSE(string.accept('a'));
  EXPECT_TRUE(string.accept('"'));

  Matcher nest(grammar_of(R"({"items": {"$ref": "#"}})"), {kEnd});
  EXPECT_TRUE(accept_text(nest, std::string(kLength, '[') + std::string(kLength, ']')));
  EXPECT_THAT(allowed_ids(nest), ElementsAre(kEnd));
}

// A parser that kept a stack for each reading would hold 2^40 of them.
TEST(Matcher, AmbiguityDoesNotMultiply) {
  Matcher matcher(
      grammar_of(R"({"anyOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}, "maxItems": 5}]})"),
      {kEnd});
  EXPECT_TRUE(accept_text(matcher, std::string(40, '[') + std::string(40, ']')));
  EXPECT_TRUE(matcher.is_complete());
}

// Only a search of a million states would show that nothing can follow "x".
TEST(Matcher, PastItsLimitOfWorkItAllowsNothing) {
  Matcher matcher(grammar_of(R"({"pattern": "^$|^x[ab]*a[ab]{20}c{99}$", "maxLength": 100})"), {kEnd});
  EXPECT_FALSE(accept_text(matcher, "\"\""));
  EXPECT_THAT(allowed_ids(matcher), ElementsAre());
}

}  // namespace
}  // namespace tonic
