// Which files of a folder are read.

#include "data/token_stream.h"
#include "reading_fixture.h"

namespace tonic {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Folders = Reading;
using namespace std::string_literals;

std::string record_of(const std::string& text) { return R"({"text": ")" + text + "\"}\n"; }

TEST_F(Folders, AProjectIsAllText) {
  for (const char* name : {"README.md", "train.py", "test.py"}) write(Path("project") / name, name);
  write("project/package.json", R"({"name": "x"})");
  EXPECT_THAT(read(folder / "project"),
              ElementsAre("README.md$", R"({"name": "x"}$)", "test.py$", "train.py$"));
  write("project/util.py", "util.py");
  write("project/sizes.csv", "a,b\n1,2\n3,4");
  EXPECT_EQ(read(folder / "project").size(), 6);
}

TEST_F(Folders, ADataSetLeavesOutItsDescriptionAndSaysSo) {
  write("set/README.md", "r");
  write("set/load.py", "l");
  write("set/meta.json", R"({"name": "x"})");
  write("set/data.json", R"([{"story": "a"}, {"story": "b"}])");
  EXPECT_THAT(read(folder / "set"), ElementsAre("a$", "b$"));
  EXPECT_THAT(
      summaries[0],
      HasSubstr(R"(3 files left out as a data set's description: "README.md", "load.py", "meta.json")"));
}

TEST_F(Folders, WhatIsNotTextOrIsExcludedIsCounted) {
  write("docs/guide.rst", "guide");
  write("docs/old/guide.rst", "old");
  write("docs/api/draft.md", "draft");
  for (const char* name : {"a.tar.gz", "b.pdf", "c.png", "d.font"}) write(Path("docs") / name, "%\0\xFF"s);
  EXPECT_THAT(read({.sources = {folder / "docs"}, .excluded = {"old/", "*.md"}}), ElementsAre("guide$"));
  EXPECT_THAT(summaries[0],
              AllOf(HasSubstr("2 files left out by --exclude"), HasSubstr("4 files left out as not text")));

  write("packed/README.md", "r");
  write("packed/data.zip", "z");
  EXPECT_ERROR(read(folder / "packed"), "data.zip: only gzip and zstd");
}

TEST_F(Folders, SplitsAreRespected) {
  const std::array<const char*, 3> kLayouts[] = {
      {"a/train.jsonl", "a/dev.jsonl", "a/test.jsonl"},
      {"b/data/train-00000-of-00001.json", "b/data/validation-00000.json", "b/data/test_sft-0.json"},
      {"c/train/0.jsonl", "c/val/0.jsonl", "c/test/0.jsonl"},
      {"d/wiki.train.txt", "d/wiki.valid.txt", "d/wiki.test.txt"}};
  for (const auto& names : kLayouts) {
    const Texts texts = {"learn", "check", "never"};
    for (size_t split = 0; split < 3; ++split)
      write(names[split], Path(names[split]).extension() == ".txt" ? texts[split] : record_of(texts[split]));
    const std::string source = folder / *Path(names[0]).begin();
    EXPECT_THAT(read(source), ElementsAre("learn$"));
    EXPECT_THAT(read({.sources = {source}, .use = DataUse::evaluation}), ElementsAre("check$"));
    EXPECT_THAT(read(folder / names[2]), ElementsAre("never$"));

    const TokenStream stream(
        {.sources = {source}}, &bytes,
        {.vocabulary = 300, .seq_len = 8, .held_out_share = 0.02, .held_out_targets = 100});
    const SourceInfo& info = stream.sources()[0];
    EXPECT_EQ(bytes.decode(info.held_out.at(0).tokens), "check");
    EXPECT_THAT(info.summary, AllOf(HasSubstr("from the validation split"),
                                    HasSubstr("1 file left out as the test split")));
  }
}

TEST_F(Folders, WhatTheShellHasMadeOfAGlobIsOneSource) {
  const Texts names = {write("g/test.jsonl", record_of("t")), write("g/b-train.jsonl", record_of("b")),
                       write("g/a-train.jsonl", record_of("a"))};
  EXPECT_THAT(read({.sources = names, .flag_sizes = {3}}), ElementsAre("a$", "b$"));
  EXPECT_EQ(summaries.size(), 1);
  EXPECT_EQ(list_sources({.sources = names, .flag_sizes = {3}, .weights = {1, 2, 3}}).size(), 3);
  EXPECT_EQ(list_sources({.sources = names, .flag_sizes = {1, 1, 1}}).size(), 3);
}

TEST_F(Folders, APositionOfTheFirstVersionCountsEverySplit) {
  write("set/train.jsonl", record_of("a"));
  write("set/test.jsonl", record_of("b"));
  EXPECT_THAT(read({.sources = {folder / "set"}, .version = 1}), ElementsAre("b$", "a$"));
}

}  // namespace
}  // namespace tonic
