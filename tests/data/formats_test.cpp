// JSON that is not a record a line, and tables.

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/random.h"
#include "data/formats/python_literal.h"
#include "reading_fixture.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;
using Formats = Reading;

std::string random_cell(Random random) {
  const Texts pieces = {"a", "b c", ",", ";", "\t", "\"", "\n", "é", "\\", "]", "{", "'"};
  std::string cell = "x";
  for (uint64_t piece = random.below(0, 6); piece > 0; --piece)
    cell += pieces[random.below(piece, pieces.size())];
  return cell;
}

std::string quoted_cell(const std::string& cell, char separator) {
  if (cell.find_first_of(std::string("\"\n") + separator) == std::string::npos) return cell;
  std::string quoted = "\"";
  for (const char byte : cell) quoted += std::string(byte == '"' ? 2 : 1, byte);
  return quoted + '"';
}

TEST_F(Formats, AnyCellsComeBackFromTablesAndArrays) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Random random(seed);
    const char separator = ",;\t"[seed % 3];
    std::string table = fmt::format("question{}answer\n", separator);
    Json records = Json::array();
    Texts answers;
    for (uint64_t row = 0; row <= random.below(0, 5); ++row) {
      const std::string question = random_cell(random.fork(2 * row));
      const std::string answer = random_cell(random.fork(2 * row + 1));
      table += quoted_cell(question, separator) + separator + quoted_cell(answer, separator) + '\n';
      records.push_back({{"question", question}, {"answer", answer}});
      answers.push_back(answer + '$');
    }
    ASSERT_EQ(read(write("a.csv", table)), answers) << table;
    ASSERT_EQ(read(write("a.json", records.dump(seed % 2 == 0 ? 2 : -1))), answers) << records;
  }
}

TEST_F(Formats, TablesAsPeopleSaveThemGiveTheSameRecords) {
  const std::pair<Path, std::string> kFiles[] = {
      {"a.csv", "question,answer\nQ,\"A, a\"\nR,B\n"},
      {"A.CSV", "\xEF\xBB\xBFQuestion;ANSWER\r\nQ;A, a\r\n;\r\n\r\nR;B"},
      {"title.csv.gz", "Harbour quiz, second edition\n\nquestion,answer\nQ,\"A, a\"\nR,B\n"},
      {"padded.csv", "sep=;\nHarbour quiz;;\n;;\n question ;answer;\nQ;A, a;\nR;B;\n"},
      {"indexed.csv", ",question,answer\n0,Q,\"A, a\"\n1,R,B\n"},
      {"spaced.csv", "question, answer\nQ, \"A, a\"\nR, B\n"},
      {"joined.csv", "question,answer\nQ,\"A, a\"\n\xEF\xBB\xBFquestion,answer\nR,B\n"},
      {"a.tsv", "question\tanswer\n\"Q\" he said\tA, a\nR\tB\n"},
      {"objects.json",
       "{\n \"question\": \"Q\",\n \"answer\": \"A, a\"\n}\n{\"question\": \"R\",\n \"answer\": \"B\"}"},
      {"array.jsonl",
       "\xEF\xBB\xBF [{\"question\": \"Q\", \"answer\": \"A, a\"}]\r\n[{\"question\": \"R\", \"answer\": "
       "\"B\"}]"},
  };
  for (const auto& [name, contents] : kFiles)
    EXPECT_THAT(read(write(name, contents)), ElementsAre("A, a$", "B$")) << name;
  EXPECT_THAT(read(write("one.csv", "Stories\ntext\nOne, two\nThree, four\n")),
              ElementsAre("One, two$", "Three, four$"));
  EXPECT_THAT(read(write("texts.json", R"(["a", "b"])")), ElementsAre("a$", "b$"));
}

TEST_F(Formats, FaultsAreNamedWithTheirLines) {
  std::string rows = "question,answer\n";
  for (int row = 0; row < 9; ++row) rows += "\"Q\n\",A\n";
  const std::string ragged = write("ragged.csv", rows + "Q,A, and more\nR,B\n");
  EXPECT_ERROR(read(ragged), "ragged.csv, line 20: the row has 3 cells, but the header has 2");
  EXPECT_EQ(read({.sources = {ragged}, .skip_bad_records = true}).size(), 10);
  EXPECT_ERROR(read(write("cut.csv", rows + "Q,\"A")), "line 20: a quote is never closed");
  EXPECT_ERROR(read(write("twice.csv", "text,Text\na,b\n")), "two columns named");
  EXPECT_ERROR(read(write("latin.csv", rows + "Q,caf\xE9\n")), "line 20: this is not UTF-8");
  EXPECT_ERROR(read(write("wide.csv", std::string("\xFF\xFEt\0,\0u\0\n\0", 10))), "this is not UTF-8");
  EXPECT_ERROR(read(write("cut.json", "[\n{\"text\": \"a\"},\n")), "the array is never closed");
  EXPECT_ERROR(read(write("bad.json", "[\n{\"text\": \"a\"},\n{\"text\": b}]")),
               "bad.json, line 3: the record is not valid JSON");
}

TEST(PythonLiteral, BecomesJson) {
  EXPECT_EQ(Json::parse(python_to_json(R"([{'a': 'it\'s "\xe9\U0001f600\n', "b": array([1 2], dtype=int64)}
 {'c': (None, True, -1.5e3,)}])")),
            Json::parse(R"([{"a": "it's \"é😀\n", "b": [1, 2]}, {"c": [null, true, -1500.0]}])"));
  EXPECT_ERROR(python_to_json("[1 2 ... 9]"), "cut a list short");
}

}  // namespace
}  // namespace tonic
