#include "data/corpus.h"

#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "text/bpe_trainer.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;
using Texts = std::vector<std::string>;
using namespace std::string_literals;

class CorpusTest : public ::testing::Test {
 protected:
  static constexpr int64_t kVocab = 300;

  std::string write(const Path& name, const std::string& contents) const {
    std::filesystem::create_directories((folder / name).parent_path());
    write_file(folder / name, contents);
    return folder / name;
  }

  Corpus load(const std::string& source) const { return Corpus::load({&source, 1}, &bytes, kVocab); }

  // The documents as text, with "$" for EOS.
  Texts read(const std::string& source) const {
    const Corpus corpus = load(source);
    Texts texts;
    for (const Document document : corpus.documents()) {
      std::string& text = texts.emplace_back();
      for (const int32_t id : document) text += id == bytes.eos_id() ? "$" : bytes.token_bytes(id);
    }
    return texts;
  }

  ScratchFolder folder;
  Tokenizer bytes = train_bpe({}, kVocab);
};

TEST_F(CorpusTest, ATextFileIsCutAtEndOfText) {
  const std::string path = write("a.txt", "  one\n\ntwo\n<|endoftext|>\né<|endoftext|>\n");
  EXPECT_THAT(read(path), ElementsAre("  one\n\ntwo$", "é$"));
  EXPECT_EQ(load(path).tokens(), 14);
  EXPECT_EQ(load(path).text_bytes(), 12);
}

TEST_F(CorpusTest, ARecordHoldsTextOrIds) {
  EXPECT_THAT(read(write("a.jsonl", R"({"id": "x", "text": "a <|endoftext|> "}
{"text": ""}
{"input_ids": [98, 99], "text": "ignored"})")),
              ElementsAre("a <|endoftext|> $", "bc"));
  EXPECT_THAT(read(write("b.jsonl", R"({"n": 1, "story": "once"})")), ElementsAre("once$"));
}

TEST_F(CorpusTest, IdsNeedNoTokenizer) {
  const Texts ids = {write("ids.jsonl", R"({"input_ids": [5, 299]})")};
  const Corpus corpus = Corpus::load(ids, nullptr, kVocab);
  EXPECT_THAT(corpus.documents(), ElementsAre(ElementsAre(5, 299)));
  EXPECT_ERROR(Corpus::load(Texts{write("a.txt", "text")}, nullptr, kVocab), "no tokenizer.json");
  EXPECT_EQ(train_tokenizer(ids, kVocab).vocab_size(), kMinTrainedVocab);
}

TEST_F(CorpusTest, OrdinaryVariationsGiveTheSameTokens) {
  const std::string expected = load(write("a.txt", "a\nb<|endoftext|>c")).fingerprint();
  EXPECT_EQ(load(write("B.TXT", "\xEF\xBB\xBF\r\n \r\na\r\nb\r\n<|endoftext|>\r\nc\r\n\r\n")).fingerprint(),
            expected);
  EXPECT_EQ(
      load(write("C.JSONL", "\xEF\xBB\xBF\r\n{\"text\": \"a\\nb\"}\r\n\r\n {\"text\":\"c\"}")).fingerprint(),
      expected);
}

TEST_F(CorpusTest, TheFingerprintNoticesTextBoundariesAndTheTokenizer) {
  const Texts source = {write("a.jsonl", R"({"input_ids": [1, 2, 3, 4]})")};
  const std::string before = load(source[0]).fingerprint();
  const Tokenizer other = train_bpe(Texts{"xy xy"}, kVocab);
  EXPECT_NE(Corpus::load(source, &other, kVocab).fingerprint(), before);
  EXPECT_NE(load(write("a.jsonl", R"({"input_ids": [1, 2, 3, 5]})")).fingerprint(), before);
  EXPECT_NE(load(write("a.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [3, 4]}")).fingerprint(), before);
}

TEST_F(CorpusTest, ALongFileIsCutAtTheSameLinesWhateverTheirEnds) {
  std::string unix_text;
  std::string dos_text;
  for (int line = 0; line < 200'000; ++line) {
    unix_text += std::to_string(line) + "\n";
    dos_text += std::to_string(line) + "\r\n";
  }
  const Texts parts = read(write("unix.txt", unix_text));
  ASSERT_EQ(parts.size(), 2);
  EXPECT_TRUE(parts == read(write("dos.txt", dos_text)));
  std::string joined = parts[0] + parts[1];
  std::replace(joined.begin(), joined.end(), '$', '\n');
  EXPECT_TRUE(joined == unix_text);
}

TEST_F(CorpusTest, FoldersAndGlobsAreReadInOrderAndOnce) {
  write("data/b.txt", "b");
  write("data/a/deep.jsonl", R"({"text": "a"})");
  write("data/c.txt", "c");
  write("data/empty.txt", "");
  write("data/.hidden", "\xFF");
  std::filesystem::create_symlink("c.txt", folder / "data/link.txt");
  std::filesystem::create_directory_symlink("..", folder / "data/a/loop");
  EXPECT_THAT(read(folder / "data"), ElementsAre("a$", "b$", "c$"));
  EXPECT_THAT(read(folder / "data/*.txt"), ElementsAre("b$", "c$"));
}

TEST_F(CorpusTest, BadSourcesAreNamed) {
  EXPECT_ERROR(load(folder / "none.txt"), "none.txt: no such file");
  EXPECT_ERROR(load(folder.path()), "holds no files");
  EXPECT_ERROR(load(write("a.txt", " \n")), "a.txt is empty");
  EXPECT_ERROR(load(write("a.jsonl", R"({"input_ids": [1]})")), "no document of two tokens");
  EXPECT_ERROR(load(write("a.jsonl.GZ", "x")), "a.jsonl.GZ: compressed");
  EXPECT_ERROR(load(write("a.parquet", "x")), "Parquet");
  EXPECT_ERROR(load("hf://datasets/a/b"), "data sets on the Hub");
}

TEST_F(CorpusTest, BadLinesAreNamed) {
  EXPECT_ERROR(load(write("a.txt", "ok\ncaf\xE9\n")), "a.txt, line 2: this is not UTF-8");
  EXPECT_ERROR(load(write("a.txt", "o\0k\0"s)), "a.txt, line 1: this is not UTF-8");
  EXPECT_ERROR(load(write("a.jsonl", R"({"q": "x", "a": "y", "n": 1})")), R"(fields ["q", "a", "n"])");
  const std::pair<std::string, std::string> kLines[] = {
      {R"({"text": "b)", "the record is not valid JSON: parse error at column"},
      {R"(["text"])", "expected one JSON object"},
      {R"({"title": "b"})", R"(the record has neither a string "text")"},
      {R"({"text": null})", R"(the record has neither a string "text")"},
      {R"({"messages": []})", R"(chat "messages" are not supported)"},
      {R"({"input_ids": [1, -1]})", R"(item 2 of "input_ids")"},
      {R"({"input_ids": [1, 300]})", "token id 300 is outside the model's vocabulary of 300"},
  };
  for (const auto& entry : kLines) {
    EXPECT_ERROR(load(write("a.jsonl", "{\"text\": \"a\"}\n\n" + entry.first)),
                 "a.jsonl, line 3: " + entry.second);
  }
}

TEST_F(CorpusTest, RefusesWhatCannotFitInMemoryBeforeReadingIt) {
  const std::string path = write("huge.txt", "a sparse file");
  std::filesystem::resize_file(path, int64_t{8} << 40);
  EXPECT_ERROR(load(path), "of memory");
}

}  // namespace
}  // namespace tonic
