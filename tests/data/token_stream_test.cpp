#include "data/token_stream.h"

#include <algorithm>
#include <map>
#include <numeric>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/random.h"
#include "data/cursor.h"
#include "data/train_tokenizer.h"
#include "data_fixture.h"

namespace tonic {
namespace {

using ::testing::HasSubstr;
using Ids = std::vector<int32_t>;

constexpr int32_t kVocabulary = 100'000;

class Stream : public DataTest {
 protected:
  // Documents of these lengths, whose ids go on counting up from the last ones written.
  std::string write_numbered(const Path& name, const std::vector<int64_t>& lengths) {
    std::string lines;
    for (const int64_t length : lengths) {
      Ids ids(length);
      std::iota(ids.begin(), ids.end(), next_id_);
      next_id_ += static_cast<int32_t>(length);
      all_targets.insert(all_targets.end(), ids.begin() + 1, ids.end());
      lines += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(ids, ","));
    }
    return write(name, lines);
  }

  // A folder of some plain and some compressed files.
  std::string write_random_files(const Path& name, Random random) {
    for (uint64_t file = 0; file <= random.below(0, 12); ++file) {
      std::vector<int64_t> lengths = {2};
      for (uint64_t i = random.fork(file).below(0, 20); i > 0; --i) {
        lengths.push_back(1 + random.fork(file).below(i, 40));
      }
      write_numbered(name / fmt::format("{}.jsonl{}", file, file % 2 == 0 ? "" : ".gz"), lengths);
    }
    return folder / name;
  }

  std::string write_chats(const std::vector<std::pair<std::string, std::string>>& exchanges) const {
    std::string lines;
    for (const auto& [question, answer] : exchanges) {
      lines += fmt::format(R"({{"messages": [{{"role": "user", "content": "{}"}},)"
                           R"( {{"role": "assistant", "content": "{}"}}]}})"
                           "\n",
                           question, answer);
    }
    return write("chats.jsonl", lines);
  }

  Ids all_targets;

 private:
  int32_t next_id_ = 0;
};

Ids targets_of(std::span<const Row> rows) {
  Ids targets;
  for (const Row& row : rows) {
    for (const Excerpt& excerpt : row)
      targets.insert(targets.end(), excerpt.targets.begin(), excerpt.targets.end());
  }
  return targets;
}

Ids next_targets(TokenStream& stream, int64_t rows) { return targets_of(stream.next(rows).rows); }

TEST_F(Stream, EachEpochTrainsEveryTargetOnceButThoseHeldOut) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Random random(seed);
    all_targets.clear();
    const int64_t seq_len = 1 + random.below(1, 30);
    TokenStream stream({.sources = {write_random_files(std::to_string(seed), random)}}, nullptr,
                       {.vocabulary = kVocabulary,
                        .seq_len = seq_len,
                        .seed = seed,
                        .held_out_share = 0.1,
                        .held_out_targets = 200,
                        .window_bytes = seed % 2 == 0 ? 3000 : 1 << 20});
    for (int epoch = 0; epoch < 2; ++epoch) {
      Ids seen = targets_of({&stream.sources()[0].held_out, 1});
      while (seen.size() < all_targets.size()) {
        const OwnedRows next = stream.next(1);
        for (const Excerpt& excerpt : next.rows[0]) {
          ASSERT_TRUE(
              std::ranges::equal(excerpt.tokens, excerpt.targets, [](int a, int b) { return a + 1 == b; }));
        }
        const Ids targets = targets_of(next.rows);
        ASSERT_LE(std::ssize(targets), seq_len);
        seen.insert(seen.end(), targets.begin(), targets.end());
      }
      std::ranges::sort(seen);
      ASSERT_EQ(seen, all_targets) << "seed " << seed;
    }
  }
}

TEST_F(Stream, GoesOnFromAnyPositionAsIfUnbroken) {
  const DataSpec data{.sources = {write_random_files("a", Random(2)), write_random_files("b", Random(3)),
                                  write_numbered("small.jsonl", {9, 30})},
                      .weights = {3, 2, 1}};
  const StreamOptions options{.vocabulary = kVocabulary,
                              .seq_len = 16,
                              .seed = 7,
                              .held_out_share = 0.1,
                              .held_out_targets = 100,
                              .window_bytes = 2000};
  TokenStream unbroken(data, nullptr, options);
  std::vector<std::string> positions;
  std::vector<Ids> batches;
  while (unbroken.sources()[0].tokens_served < std::ssize(all_targets) * 2) {
    positions.push_back(unbroken.position().dump());
    batches.push_back(next_targets(unbroken, 23));
  }
  for (size_t step = 0; step + 1 < batches.size(); ++step) {
    TokenStream resumed(data, nullptr, options);
    resumed.seek(Json::parse(positions[step]));
    ASSERT_EQ(next_targets(resumed, 23), batches[step]) << step;
    ASSERT_EQ(resumed.position().dump(), positions[step + 1]);
  }
  unbroken.seek(Json::parse(positions[1]));
  EXPECT_EQ(next_targets(unbroken, 23), batches[1]);
}

TEST_F(Stream, ALargeFileIsReadInShuffledPartsThatLoseNothing) {
  constexpr int kDocuments = 5000;
  for (const bool is_jsonl : {true, false}) {
    std::string contents;
    for (int number = 0; number < kDocuments; ++number) {
      const std::string text = std::to_string(number) + std::string(Random(0).below(number, 2000), 'x');
      contents += is_jsonl ? "{\"text\": \"" + text + "\"}\r\n" : text + "\r\n<|endoftext|>\r\n";
    }
    const Source source = list_sources({.sources = {write(is_jsonl ? "a.jsonl" : "a.txt", contents)}})[0];
    std::vector<int> numbers;
    for (CursorPosition at; at.epoch == 0;) {
      const RecordWindow window = Cursor(source, Random(1), 700'000).read(at);
      for (const Record& record : window.records) numbers.push_back(std::stoi(record.text));
      const Record& last = window.records.back();
      EXPECT_THAT(describe(source.files[0], last.place),
                  ::testing::EndsWith(fmt::format("line {}", (is_jsonl ? 1 : 2) * numbers.back() + 1)));
      at = window.end;
    }
    EXPECT_FALSE(std::ranges::is_sorted(numbers));
    std::ranges::sort(numbers);
    std::vector<int> expected(kDocuments);
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_TRUE(numbers == expected);
  }
}

TEST_F(Stream, TheSeedMovesTheOrderButNotWhatIsHeldOut) {
  const DataSpec data{.sources = {write_numbered("a.jsonl", {20'000})}};
  StreamOptions options{
      .vocabulary = kVocabulary, .seq_len = 10, .held_out_share = 0.1, .held_out_targets = 1000};
  TokenStream first(data, nullptr, options);
  options.seed = 1;
  TokenStream second(data, nullptr, options);
  const Ids held_out = targets_of({&first.sources()[0].held_out, 1});
  EXPECT_THAT(held_out.size(), ::testing::AllOf(::testing::Gt(700), ::testing::Le(1000)));
  EXPECT_EQ(held_out, targets_of({&second.sources()[0].held_out, 1}));
  const Ids batch = next_targets(first, 10);
  EXPECT_NE(batch, next_targets(second, 10));
  EXPECT_FALSE(std::ranges::is_sorted(batch)) << "the rows of one long document are shuffled";
}

TEST_F(Stream, ABatchOfRowSizedDocumentsIsAllOfThem) {
  TokenStream stream(
      {.sources = {write_numbered("a.jsonl", std::vector<int64_t>(8, 5))}}, nullptr,
      {.vocabulary = kVocabulary, .seq_len = 4, .held_out_share = 0.02, .held_out_targets = 100});
  EXPECT_EQ(stream.rows_per_epoch(), 8);
  EXPECT_NEAR(stream.unigram_entropy(), std::log(32), 1e-9);
  for (int step = 0; step < 3; ++step) {
    EXPECT_THAT(next_targets(stream, 8), ::testing::UnorderedElementsAreArray(all_targets));
  }
}

TEST_F(Stream, WeightsCountTokensAndDefaultToSizes) {
  DataSpec data{.sources = {write_numbered("long.jsonl", {901}),
                            write_numbered("short.jsonl", std::vector<int64_t>(50, 3))}};
  const auto share_of_first = [&] {
    TokenStream stream(data, nullptr, {.vocabulary = kVocabulary, .seq_len = 64});
    const Ids targets = next_targets(stream, 500);
    return std::ranges::count_if(targets, [](int32_t id) { return id <= 900; }) /
           static_cast<double>(targets.size());
  };
  EXPECT_NEAR(share_of_first(), 0.9, 0.003);
  data.weights = {1, 3};
  EXPECT_NEAR(share_of_first(), 0.25, 0.003);
}

TEST_F(Stream, TheFingerprintFollowsContentsAndTheTokenizerButNotNames) {
  const StreamOptions options{.vocabulary = 300, .seq_len = 8};
  const auto fingerprint = [&](const std::string& source) {
    return TokenStream({.sources = {source}}, &bytes, options).fingerprint();
  };
  write("a/1.txt", "one");
  const std::string edited = write("a/2.txt", "two");
  TokenStream before({.sources = {folder / "a"}}, &bytes, options);
  std::filesystem::copy(folder / "a", folder / "b");
  EXPECT_EQ(fingerprint(folder / "b"), before.fingerprint());

  write_file(edited, "twO");
  TokenStream after({.sources = {folder / "a"}}, &bytes, options);
  EXPECT_ERROR(after.seek(before.position()), "have changed");

  bytes.save(folder.path());
  bytes = Tokenizer::load(folder.path());
  EXPECT_EQ(fingerprint(folder / "b"), before.fingerprint());
  bytes = train_bpe(std::vector<std::string>{"xy xy"}, 300);
  EXPECT_NE(fingerprint(folder / "b"), before.fingerprint());
}

TEST_F(Stream, AFileThatChangesInUseStopsIt) {
  const std::vector<int64_t> lengths(100, 10);
  TokenStream stream({.sources = {write_numbered("a.jsonl", lengths)}}, nullptr,
                     {.vocabulary = kVocabulary, .seq_len = 8, .window_bytes = 1000});
  write_numbered("a.jsonl", lengths);
  EXPECT_ERROR(stream.next(1), "a.jsonl changed while it was in use");
}

TEST_F(Stream, ARunStoppedByABrokenRecordGoesOnWithoutIt) {
  const std::string path = write_numbered("a.jsonl", std::vector<int64_t>(100, 9));
  write_file(path, read_text(path) + "{\"input_ids\": [1, \n");
  const StreamOptions options{.vocabulary = kVocabulary, .seq_len = 8, .window_bytes = 2000};
  TokenStream strict({.sources = {path}}, nullptr, options);
  TokenStream unbroken({.sources = {path}, .skip_bad_records = true}, nullptr, options);
  Json position;
  const auto run = [&] {
    while (true) {
      position = strict.position();
      const Ids targets = next_targets(strict, 1);
      ASSERT_EQ(targets, next_targets(unbroken, 1));
    }
  };
  EXPECT_ERROR(run(), "a.jsonl, line 101: the record is not valid JSON");

  TokenStream resumed({.sources = {path}, .skip_bad_records = true}, nullptr, options);
  resumed.seek(position);
  EXPECT_EQ(next_targets(resumed, 150), next_targets(unbroken, 150));
}

TEST_F(Stream, ChatsStayWholeAndThoseWithoutTargetsAreCounted) {
  const std::string rambling(80, 'q');
  const std::string path =
      write_chats({{"a", "A"}, {"b", "B"}, {"c", "C"}, {rambling, "D"}, {"e", rambling}});
  TokenStream stream({.sources = {path}}, &bytes, {.vocabulary = 300, .seq_len = 70});
  EXPECT_TRUE(stream.has_chats());
  EXPECT_THAT(stream.sources()[0].summary, HasSubstr("1 chat cut short by --seq-len; 1 chat left out"));
  ASSERT_EQ(stream.rows_per_epoch(), 2);

  std::map<std::string, std::string> answers;
  const OwnedRows epoch = stream.next(2);
  for (const Row& row : epoch.rows) {
    for (const Excerpt& chat : row) {
      answers[bytes.decode(chat.tokens.first(7))] = bytes.decode(chat.targets.last(chat.trained()));
    }
  }
  EXPECT_EQ(answers.size(), 4);
  EXPECT_EQ(answers["<|im_start|>user\nb"], "B<|im_end|>");
  EXPECT_EQ(answers["<|im_start|>user\ne"], rambling.substr(0, 71 - 20)) << "the prompt is 20 tokens";

  EXPECT_ERROR(
      TokenStream({.sources = {write_chats({{rambling, "A"}})}}, &bytes, {.vocabulary = 300, .seq_len = 32}),
      "chats.jsonl has nothing to train on");
}

TEST_F(Stream, RefusesDataWithoutTargetsAndTextWithoutATokenizer) {
  const StreamOptions options{.vocabulary = kVocabulary, .seq_len = 4};
  EXPECT_ERROR(TokenStream({.sources = {write_numbered("a.jsonl", {1, 1})}}, nullptr, options),
               "no document of two tokens");
  EXPECT_ERROR(TokenStream({.sources = {write("a.txt", "text")}}, nullptr, options), "no tokenizer.json");
}

TEST_F(Stream, ATokenizerLearnsFromTextsAndChats) {
  const std::string in_parts = write(
      "parts.jsonl", R"({"messages": [{"role": "user", "content": [{"text": "uv"}, {"text": "uv"}]}]})");
  const Tokenizer learnt =
      train_tokenizer({.sources = {write("a.txt", "xy\nxy"), write_chats({{"pq", "pq"}}), in_parts}}, 300);
  EXPECT_EQ(learnt.encode("uv").size(), 1);
  EXPECT_EQ(learnt.encode("xy").size(), 1);
  EXPECT_EQ(learnt.encode("pq").size(), 1);
}

}  // namespace
}  // namespace tonic
