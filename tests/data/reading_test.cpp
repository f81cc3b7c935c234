// From files to tokens. tests/e2e/data/test_data.py has the files that other programs write, Parquet among
// them.

#include <algorithm>

#include "data/files/glob.h"
#include "reading_fixture.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;
using namespace std::string_literals;

TEST_F(Reading, ATextFileIsCutAtEndOfText) {
  EXPECT_THAT(read(write("a.txt", "  one\n\ntwo\n<|endoftext|>\né<|endoftext|><|endoftext|>\n")),
              ElementsAre("  one\n\ntwo$", "é$"));
}

TEST_F(Reading, ARecordHoldsTextOrIds) {
  EXPECT_THAT(read(write("a.jsonl", R"({"id": "x", "text": "a <|endoftext|> "}
{"text": ""}
{"input_ids": [98, 99], "text": "ignored"})")),
              ElementsAre("a <|endoftext|> $", "bc"));
}

TEST_F(Reading, TheTextFieldIsFoundOrAskedFor) {
  EXPECT_THAT(read(write("a.jsonl", R"({"n": 1, "story": "once", "meta": {"a": "b"}})")),
              ElementsAre("once$"));
  EXPECT_THAT(read(write("ids.jsonl", R"({"id": "7", "body": "b", "tags": ["t"]})")), ElementsAre("b$"));
  EXPECT_ERROR(read(write("turns.jsonl", R"({"topic": "t", "turns": [{"role": "user"}]})")), "cannot tell");
  EXPECT_ERROR(read(write("first.jsonl", "{\"title\": \"t\"}\n{\"text\": \"a\"}")),
               "line 1: the record has no");
  const std::string two = write("two.jsonl", R"({"q": "x", "a": "y", "n": 1})");
  EXPECT_ERROR(read(two), R"(two.jsonl: cannot tell what the fields "q", "a", "n" are for)");
  EXPECT_THAT(read({.sources = {two, two, folder / "a.jsonl"}, .fields = {"a", "q", "auto"}}),
              ElementsAre("y$", "x$", "once$"));
  EXPECT_ERROR(read({.sources = {two}, .fields = {"b"}}), R"(--text-field is "b", but the fields are "q")");
}

TEST_F(Reading, OrdinaryVariationsGiveTheSameTokens) {
  const std::pair<Path, std::string> kFiles[] = {
      {"a.txt", "a\nb<|endoftext|>c"},
      {"B.TXT", "\xEF\xBB\xBF\r\n \r\na\r\nb\r\n<|endoftext|>\r\nc\r\n\r\n"},
      {"mac.txt.gz",
       "a\rb\r<|endoftext|>\r\xEF\xBB\xBF"
       "c"},
      {"C.JSONL", "\xEF\xBB\xBF\r\n{\"text\": \"a\\nb\"}\r\n\r\n {\"text\":\"c\"}"},
      {"mac.ndjson", "{\"text\": \"a\\nb\"}\r{\"text\": \"c\"}\r"},
      {"joined.json.gz",
       "{\"Text\": \"\\u0061\\nb\", \"id\": \"1\"}\t\n\xEF\xBB\xBF{\"id\": \"2\", \"TEXT\":\"c\"}\n"},
  };
  for (const auto& [name, contents] : kFiles) {
    EXPECT_THAT(read(write(name, contents)), ElementsAre("a\nb$", "c$")) << name;
  }
}

TEST_F(Reading, ALongTextIsCutAtTheSameLinesWhateverTheirEnds) {
  std::string unix_text;
  std::string dos_text = "\r\n";
  for (int line = 0; line < 2200; ++line) {
    const std::string text = std::to_string(line) + std::string(1000, ' ') + ".";
    unix_text += text + "\n";
    dos_text += text + "\r\n";
  }
  const Texts parts = read(write("unix.txt", unix_text));
  ASSERT_EQ(parts.size(), 2);
  EXPECT_TRUE(parts == read(write("dos.txt.gz", dos_text)));
  std::string joined = parts[0] + parts[1];
  std::ranges::replace(joined, '$', '\n');
  EXPECT_TRUE(joined == unix_text);
}

TEST_F(Reading, FoldersAndGlobsAreReadInOrderAndOnce) {
  write("data/b.txt", "b");
  write("data/a/deep.jsonl", R"({"text": "a"})");
  write("data/c.txt", "c");
  write("data/README.md", "r");
  write("data/empty.txt", "");
  write("data/.hidden", "\xFF");
  std::filesystem::create_symlink("c.txt", folder / "data/link.txt");
  std::filesystem::create_directory_symlink("..", folder / "data/a/loop");
  EXPECT_THAT(read(folder / "data"), ElementsAre("a$", "b$", "c$"));
  EXPECT_THAT(read(folder / "data/*.{txt,md}"), ElementsAre("r$", "b$", "c$"));
  EXPECT_THAT(read(folder / "**/*.jsonl"), ElementsAre("a$"));
}

TEST(Glob, FollowsTheShell) {
  const Glob glob("data/**/{de,f[a-r]}_meta/*.zst");
  EXPECT_EQ(glob.root(), "data");
  for (const char* path : {"de_meta/a.zst", "x/y/fr_meta/a.zst"}) EXPECT_TRUE(glob.matches(path)) << path;
  for (const char* path : {"en_meta/a.zst", "de_meta/x/a.zst", "de_meta/.a.zst", ".git/de_meta/a.zst"}) {
    EXPECT_FALSE(glob.matches(path)) << path;
  }
  EXPECT_FALSE(Glob("*.txt").may_match_below("folder"));
}

TEST_F(Reading, BadSourcesAreNamed) {
  EXPECT_ERROR(read(folder / "none.txt"), "none.txt: no such file");
  EXPECT_ERROR(read(folder.path()), "holds no files");
  EXPECT_ERROR(read(write("a.txt", " \n")), "a.txt is empty");
  EXPECT_ERROR(read(write("a.tar.gz", "x")), "a.tar.gz: only gzip and zstd");
  EXPECT_ERROR(read(write("a.xlsx", "x")), "a.xlsx: spreadsheets are not read");
  EXPECT_ERROR(read(write("a.txt.zst", "not packed")), "a.txt.zst, line 1: the file cannot be decompressed");
  EXPECT_ERROR(read(Path("hf://models/a/b")), "hf://datasets/OWNER/NAME");
  EXPECT_ERROR(read({.sources = {"a", "b"}, .weights = {1}}), "--weights needs a number for each --data");
  EXPECT_ERROR(read({.sources = {"a"}, .weights = {0}}), "--weights must be positive");
}

TEST_F(Reading, BadLinesAreNamedOrSkipped) {
  EXPECT_ERROR(read(write("a.txt", "ok<|endoftext|>\n\nok\ncaf\xE9\n")), "a.txt, line 4: this is not UTF-8");
  EXPECT_ERROR(read(write("a.txt", "o\0k\0"s)), "a.txt, line 1: this is not UTF-8");
  const std::pair<std::string, std::string> kLines[] = {
      {R"({"text": "b)", "the record is not valid JSON"},
      {R"(["text"])", "expected one JSON object"},
      {"{\"text\": \"\xE9\"}", "this is not UTF-8"},
      {R"({"title": "b"})", R"(the record has no "text")"},
      {R"({"text": 5})", R"("text" should be a string)"},
      {R"({"messages": "hi"})", R"("messages" should be an array)"},
      {R"({"messages": [{"speaker": "gpt"}]})", R"(message 1 has no "role")"},
      {R"({"messages": [{"role": "narrator", "content": "A"}]})",
       R"(message 1 has the role "narrator", which is none of)"},
      {R"({"messages": [{"role": "user"}]})", R"(message 1 has no text)"},
      {R"({"input_ids": [1, -1]})", R"(item 2 of "input_ids")"},
      {R"({"input_ids": [1, 300]})", "token id 300 is outside the model's vocabulary of 300"},
  };
  for (const auto& [line, cause] : kLines) {
    const std::string path = write("a.jsonl.gz", "{\"text\": \"a\"}\r\n\n" + line + "\n{\"text\": \"c\"}");
    EXPECT_ERROR(read(path), "a.jsonl.gz, line 3: " + cause);
    EXPECT_THAT(read({.sources = {path}, .skip_bad_records = true}), ElementsAre("a$", "c$"));
  }
}

TEST_F(Reading, ATruncatedDownloadIsNeverTakenForWhole) {
  const std::string path = write("a.txt.gz", "one<|endoftext|>two, and more<|endoftext|>three");
  for (size_t size = std::filesystem::file_size(path) - 1; size > 0; --size) {
    std::filesystem::resize_file(path, size);
    EXPECT_ERROR(read(path), "the compressed file is cut short");
  }
}

TEST_F(Reading, AChatTrainsItsAnswersAndTheirEnds) {
  EXPECT_THAT(read(write_two_turns()), ElementsAre("Hi$é?$"));
  EXPECT_THAT(read(write("weights.jsonl",
                         R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]},)"
                         R"( {"role": "assistant", "content": "bad", "weight": 0},)"
                         R"( {"role": "user", "content": "Q"}, {"role": "assistant", "content": ""}]})")),
              ElementsAre("$"));
}

TEST_F(Reading, ADevelopersMessageIsTheSystems) {
  use_template("{% for m in messages %}{{ m.content }}{{ messages[0].role }}<|im_end|>{% endfor %}");
  EXPECT_THAT(read(write("a.jsonl", R"({"messages": [{"role": "developer", "content": "Q"},)"
                                    R"( {"role": "assistant", "content": "A "}]})")),
              ElementsAre("A system$"));
}

TEST_F(Reading, NoTokenSpansAPromptAndItsAnswer) {
  bytes = train_bpe(Texts{" Hi Hi Hi"}, 300);
  use_template(
      "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n"
      "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}");
  EXPECT_THAT(read(write_two_turns()), ElementsAre("Hi$", "é?$"));
  EXPECT_THAT(read(write("a.jsonl", R"({"prompt": "Say: ", "completion": "Hi"})")), ElementsAre("Hi$"));
}

TEST_F(Reading, ATemplateWithoutAnEndOfTurnStillTeachesToStop) {
  use_template(
      "{% for m in messages %}# {{ m.role }}\n{{ m.content }}\n{% endfor %}"
      "{{ '# assistant\n' if add_generation_prompt }}");
  EXPECT_THAT(read(write_two_turns()), ElementsAre("Hi\n$", "é?\n$"));
}

TEST_F(Reading, ToolCallsAreTrainedOrRefusedButNeverDropped) {
  const std::string path = write(
      "calls.jsonl",
      R"({"tools": "[{\"name\": \"add\"}]", "messages": [{"role": "user", "content": "Q"}, {"role": "assistant",)"
      R"( "content": null, "tool_calls": [{"function": {"name": "add", "arguments": "{\"a\":1}"}}]}]})");
  const auto plain_call = ElementsAre(R"({"name": "add", "parameters": {"a": 1}}$)");
  EXPECT_THAT(read(path), plain_call) << "as the server has it";
  EXPECT_THAT(summaries[0], ::testing::HasSubstr(R"(from "messages", "tools")"));
  use_template("{{ tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}");
  EXPECT_THAT(read(path), plain_call);
  use_template(
      "{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls if not m.content %}"
      "{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}");
  EXPECT_THAT(read(path), ElementsAre(R"({"name": "add", "arguments": {"a": 1}}$)"));

  const std::string beside_content = write(
      "both.jsonl", R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A",)"
                    R"( "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}]})");
  EXPECT_ERROR(read(beside_content), R"(line 1: the model's chat template does not write the call of "add")");
}

TEST_F(Reading, AChatNeedsATemplateThatAcceptsIt) {
  use_template("{{ raise_exception('roles must alternate') }}");
  EXPECT_ERROR(read(write_two_turns()), "chat.jsonl, line 1: roles must alternate");
  use_template("");
  EXPECT_ERROR(read({.sources = {write_two_turns()}, .skip_bad_records = true}), "has no chat template");
}

}  // namespace
}  // namespace tonic
