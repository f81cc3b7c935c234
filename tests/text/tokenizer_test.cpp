// What needs no outside oracle. tests/e2e/data/test_tokenizer.py compares ids with the `tokenizers` library.

#include "text/tokenizer.h"

#include <thread>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/random.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "text/bpe.h"
#include "text/bpe_trainer.h"
#include "text/utf8.h"

namespace tonic {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;

std::string random_text(Random random, int parts) {
  const std::vector<std::string> kParts = {"the", "river", " ",  "  ", "\n", "a", "b",
                                           "é",   "日本",  "😀", "42", "'s", "."};
  std::string text;
  for (int i = 0; i < parts; ++i) text += kParts[random.below(i, kParts.size())];
  return text;
}

Tokenizer trained() { return train_bpe(std::vector{random_text(Random(1), 5000)}, 400); }

// A tokenizer of a, b and ab. `fields` and `model_fields` replace what is there, as later JSON keys do.
Tokenizer small(std::string_view fields, std::string_view model_fields = R"("type": "BPE")") {
  return Tokenizer(
      {{"tokenizer.json",
        fmt::format(R"({{"model": {{"vocab": {{"a": 0, "b": 1, "ab": 2}}, "merges": ["a b"], {}}}, {}}})",
                    model_fields, fields)}},
      "folder");
}

constexpr std::string_view kNoFields = R"("version": "1.0")";

Tokenizer sentence_piece() {
  return small(
      R"(
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "added_tokens": [{"id": 5, "content": "<s>", "special": true, "normalized": true}],
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})",
      R"("vocab": {"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3, "<0xA9>": 4}, "merges": ["▁ a"], "byte_fallback": true)");
}

TEST(Tokenizer, ALimitRefusesExactlyTheTextsThatArePastIt) {
  for (const Tokenizer& tokenizer : {trained(), sentence_piece(), small(kNoFields)}) {
    for (uint64_t seed = 0; seed < 200; ++seed) {
      const std::string text =
          "ab" + random_text(Random(seed), 30) + std::string(seed, 'a') + "<|im_end|><s>";
      const std::vector<int32_t> ids = tokenizer.encode(text);
      EXPECT_EQ(tokenizer.encode(text, {.max_tokens = std::ssize(ids)}), ids);
      EXPECT_THROW(tokenizer.encode(text, {.max_tokens = std::ssize(ids) - 1}), TooManyTokens);
    }
  }
}

TEST(Tokenizer, ALongWordIsMeasuredWithoutMergingIt) {
  const Json model =
      parse_json(R"({"vocab": {"a": 0, "aa": 1, "b": 2, "bbbbbbbb": 3}, "merges": ["a a"]})", "it");
  const Bpe bpe(Field(model, "it"));
  EXPECT_EQ(bpe.fewest_tokens(std::string(1000, 'a') + "ccc", 10'000), 500);
  EXPECT_EQ(bpe.fewest_tokens(std::string(1000, 'a'), 10), 11);
}

TEST(Tokenizer, KeepsTheTokensOfEveryFileWhenSaved) {
  Tokenizer::Files files = small(kNoFields).files();
  files["added_tokens.json"] = R"({"<turn>": 3})";
  files["special_tokens_map.json"] = R"({"eos_token": "<end>"})";
  const ScratchFolder folder;
  Tokenizer(files).save(folder.path());
  const Tokenizer loaded = Tokenizer::load(folder.path());
  EXPECT_THAT(loaded.encode("<turn>ab<end>"), ElementsAre(3, 2, 4));
  EXPECT_EQ(loaded.eos_id(), 4);
  EXPECT_TRUE(loaded.is_special(4));
}

TEST(Tokenizer, DecodesWhatItEncodes) {
  const Tokenizer tokenizer = trained();
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const std::string text = random_text(Random(seed), 30) + "\x01ü<|im_end|>";
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)), text);
    EXPECT_EQ(tokenizer.decode(tokenizer.encode_plain(text), {.skip_special = true}), text);
  }
}

TEST(Tokenizer, ThreadsAndOtherTokenizersDoNotDisturbTheWordCache) {
  const Tokenizer first = trained();
  const Tokenizer second = train_bpe({}, 400);
  const std::string text = random_text(Random(2), 20000);
  const std::vector<int32_t> expected = first.encode(text);
  const auto check = [&] {
    EXPECT_EQ(second.encode(text).size(), text.size());
    EXPECT_EQ(first.encode(text), expected);
  };
  const std::jthread other(check);
  check();
}

TEST(Tokenizer, ASpecialTokenThatTouchesAPlainRangeStaysText) {
  const Tokenizer tokenizer = trained();
  const int32_t eos = *tokenizer.eos_id();
  const std::string text = "<|endoftext|><|endoftext|>";
  EXPECT_THAT(tokenizer.encode(text), ElementsAre(eos, eos));

  const TextRange one_byte{12, 13};
  std::vector<int32_t> expected = tokenizer.encode_plain("<|endoftext|>");
  EXPECT_THAT(expected, Not(Contains(eos)));
  expected.push_back(eos);
  EXPECT_EQ(tokenizer.encode(text, {.plain = {&one_byte, 1}}), expected);
}

TEST(Tokenizer, PlainRangesSurviveNormalization) {
  const TextRange last{12, 15};
  EXPECT_THAT(sentence_piece().encode("a a a a <s> <s>"), ElementsAre(2, 2, 2, 2, 5, 5));
  EXPECT_THAT(sentence_piece().encode("a a a a <s> <s>", {.plain = {&last, 1}}),
              ElementsAre(2, 2, 2, 2, 5, 0));
}

TEST(Tokenizer, SavesItsFilesUnchanged) {
  const ScratchFolder folder;
  const Tokenizer tokenizer = trained();
  tokenizer.save(folder.path());
  EXPECT_EQ(Tokenizer::load(folder.path()).files(), tokenizer.files());
  EXPECT_TRUE(std::filesystem::exists(folder / "chat_template.jinja"));
}

TEST(Tokenizer, ReadsMergesAsStringsOrPairs) {
  EXPECT_THAT(small(kNoFields).encode("aab"), ElementsAre(0, 2));
  EXPECT_THAT(small(kNoFields, R"("merges": [["a", "b"]])").encode("aab"), ElementsAre(0, 2));
}

TEST(Tokenizer, RefusesWhatItCannotRunByName) {
  EXPECT_ERROR(small(kNoFields, R"("merges": ["ab"])"), R"(folder/tokenizer.json: model.merges[] is "ab")");
  EXPECT_ERROR(small(kNoFields, R"("merges": [["b", "a"]])"), "not in the vocabulary");
  EXPECT_ERROR(small(kNoFields, R"("type": "Unigram")"),
               R"(model.type is "Unigram", which is not supported)");
  EXPECT_ERROR(small(kNoFields, R"("dropout": 0.1)"), "model.dropout");
  EXPECT_ERROR(small(kNoFields, R"("vocab": {"a": -1})"), "model.vocab.a is -1");
  for (const char* stage : {"normalizer", "pre_tokenizer", "post_processor", "decoder"}) {
    EXPECT_ERROR(small(fmt::format(R"("{}": {{"type": "Novel"}})", stage)),
                 fmt::format(R"({}.type is "Novel")", stage));
  }
  EXPECT_ERROR(small(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}})"), "does not compile");
  EXPECT_ERROR(Tokenizer::load("nowhere"), "nowhere/tokenizer.json");
  EXPECT_ERROR(trained().encode("ab\xFF"), "not valid UTF-8 at byte 2");
}

TEST(Tokenizer, RefusesPatternsThatItWouldMisread) {
  const auto split = [](std::string_view regex) {
    return small(fmt::format(R"("pre_tokenizer": {{"type": "Split", "pattern": {{"Regex": "{}"}}}})", regex));
  };
  EXPECT_ERROR(split(R"(\\p{N}{1,3}+)"), R"(has "}+")");
  EXPECT_ERROR(split(R"([\\p{L}&&[^\\p{Han}]])"), R"(has "&&" in a class)");
  EXPECT_ERROR(split("[a[bc]]"), R"(has "[" in a class)");
  EXPECT_ERROR(split(R"(\\h+)"), R"(has "\h")");
  EXPECT_THAT(split(R"([\\[}+]|&&|\\x{61}+|\\p{L}+)").encode("ab"), ElementsAre(0, 1));
}

TEST(Tokenizer, GivesUpOnAnExplosivePattern) {
  const Tokenizer tokenizer =
      small(R"("pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a|aa)+$"}})");
  EXPECT_ERROR(tokenizer.encode(std::string(60, 'a') + "b"), "regular expression failed");
}

TEST(StreamDecoder, HoldsPartOfACharacter) {
  const Tokenizer tokenizer = train_bpe(std::vector<std::string>{"😀", "🙂", "😀"}, kMinTrainedVocab + 1);
  const int32_t first_half = kMinTrainedVocab;
  ASSERT_EQ(tokenizer.token_bytes(first_half), "\xF0\x9F");

  StreamDecoder decoder(tokenizer);
  EXPECT_EQ(decoder.push(first_half), "");
  EXPECT_EQ(decoder.push(0x98), "");
  EXPECT_EQ(decoder.push(0x80), "😀");
  EXPECT_EQ(decoder.push(first_half), "");
  EXPECT_EQ(decoder.push('x'), "\uFFFDx");
  EXPECT_EQ(decoder.push(first_half), "");
  EXPECT_EQ(decoder.finish(), "\uFFFD");
}

TEST(StreamDecoder, ReplacesEachMaximalInvalidSequenceOnce) {
  // An overlong form, a surrogate, a value past U+10FFFF and a truncated character, as Python decodes them.
  const std::vector<int32_t> bytes = {0xC0, 0x80, '|', 0xED, 0xA0, 0x80, '|',
                                      0xF4, 0x90, '|', 0xE2, 0x82, '|'};
  EXPECT_EQ(trained().decode(bytes), "\uFFFD\uFFFD|\uFFFD\uFFFD\uFFFD|\uFFFD\uFFFD|\uFFFD|");
}

TEST(StreamDecoder, EveryPartIsValidForAnyIds) {
  StreamDecoder decoder(trained());
  for (uint64_t i = 0; i < 20000; ++i) {
    ASSERT_EQ(find_invalid_utf8(decoder.push(static_cast<int32_t>(Random(3).below(i, 450)) - 5)),
              std::string::npos);
  }
}

TEST(StreamDecoder, SentencePieceDropsASpaceOnlyAtTheStartOfAText) {
  const Tokenizer tokenizer = sentence_piece();
  const std::vector<int32_t> ids = tokenizer.encode("a é");
  EXPECT_THAT(ids, ElementsAre(2, 0, 3, 4));
  EXPECT_EQ(tokenizer.decode(ids), "a é");
  EXPECT_EQ(tokenizer.decode(ids, {.continuation = true}), " a é");
}

TEST(BpeTrainer, MergesTheCommonestPairFirstAndStopsAtSingleOnes) {
  const Tokenizer tokenizer =
      train_bpe(std::vector<std::string>{"aaaa", "abc", "abc", "ab", "ab", "xy"}, 1000);
  std::vector<std::string_view> learned;
  for (int32_t id = kMinTrainedVocab; id < tokenizer.vocab_size(); ++id)
    learned.push_back(tokenizer.token_bytes(id));
  EXPECT_THAT(learned, ElementsAre("ab", "aa", "abc"));
}

TEST(BpeTrainer, DoesNotDependOnTheOrderOfTheTexts) {
  std::vector<std::string> texts(40);
  for (size_t i = 0; i < texts.size(); ++i) texts[i] = random_text(Random(i), 200);
  const Tokenizer forward = train_bpe(texts, 450);
  std::reverse(texts.begin(), texts.end());
  EXPECT_EQ(forward.vocab_size(), 450);
  EXPECT_EQ(train_bpe(texts, 450).files(), forward.files());
  EXPECT_ERROR(train_bpe(texts, 100), "259 or more");
}

}  // namespace
}  // namespace tonic
