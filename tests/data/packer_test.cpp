#include "data/packer.h"

#include <algorithm>
#include <numeric>

#include "core/random.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Ids = std::vector<int32_t>;

// Documents of the given lengths, whose tokens count up from 0.
struct Numbered {
  explicit Numbered(const std::vector<int64_t>& lengths)
      : tokens(std::reduce(lengths.begin(), lengths.end())) {
    std::iota(tokens.begin(), tokens.end(), 0);
    Document rest = tokens;
    for (const int64_t length : lengths) {
      documents.push_back(rest.first(length));
      rest = rest.subspan(length);
    }
  }

  Ids tokens;
  std::vector<Document> documents;
};

Ids sorted(Ids ids) {
  std::ranges::sort(ids);
  return ids;
}

Ids targets_of(std::span<const Document> documents) {
  Ids targets;
  for (const Document document : documents)
    targets.insert(targets.end(), document.begin() + 1, document.end());
  return sorted(targets);
}

Ids targets_of(const std::vector<Row>& rows, int64_t seq_len) {
  Ids targets;
  for (const Row& row : rows) {
    const int64_t before = std::ssize(targets);
    for (const Excerpt& excerpt : row) {
      EXPECT_TRUE(
          std::ranges::equal(excerpt.tokens, excerpt.targets, [](int a, int b) { return a + 1 == b; }));
      targets.insert(targets.end(), excerpt.targets.begin(), excerpt.targets.end());
    }
    EXPECT_EQ(std::ssize(targets) - before, seq_len);
  }
  return targets;
}

TEST(Packer, EachEpochTrainsEveryTargetOnceAndNoneAcrossDocuments) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Random random(seed);
    std::vector<int64_t> lengths = {2};
    for (uint64_t i = random.below(0, 6); i > 0; --i) lengths.push_back(1 + random.below(i, 20));
    const Numbered corpus(lengths);
    const int64_t batch_size = 1 + random.below(10, 3);
    const int64_t seq_len = 1 + random.below(11, 12);
    Packer packer(corpus.documents, batch_size, seq_len, seed);

    // As many steps as an epoch has targets make batch_size x seq_len whole epochs.
    Ids seen;
    for (int64_t step = 0; step < packer.targets_per_epoch(); ++step) {
      std::ranges::copy(targets_of(packer.batch(step), seq_len), std::back_inserter(seen));
    }
    Ids expected;
    for (const int32_t target : targets_of(corpus.documents))
      expected.insert(expected.end(), batch_size * seq_len, target);
    ASSERT_EQ(sorted(seen), expected) << "seed " << seed;
  }
}

TEST(Packer, ABatchDependsOnlyOnTheSeedAndTheStep) {
  const Numbered corpus({40, 3, 17, 90, 8});
  const auto fresh = [&](uint64_t seed, int64_t step) {
    return targets_of(Packer(corpus.documents, 3, 7, seed).batch(step), 7);
  };
  Packer unbroken(corpus.documents, 3, 7, 1);
  for (int64_t step = 0; step < 50; ++step) EXPECT_EQ(targets_of(unbroken.batch(step), 7), fresh(1, step));
  EXPECT_NE(fresh(1, 0), fresh(2, 0));
}

TEST(Packer, ABatchOfRowSizedDocumentsIsTheWholeCorpusInANewOrder) {
  const Numbered corpus(std::vector<int64_t>(8, 5));
  Packer packer(corpus.documents, 8, 4, 0);
  for (const Row& row : packer.batch(3)) EXPECT_EQ(row.size(), 1);
  EXPECT_EQ(sorted(targets_of(packer.batch(3), 4)), targets_of(corpus.documents));
  EXPECT_NE(targets_of(packer.batch(3), 4), targets_of(packer.batch(4), 4));
}

TEST(Packer, TheRowsOfOneLongDocumentAreShuffled) {
  const Numbered corpus({1001});
  EXPECT_FALSE(std::ranges::is_sorted(targets_of(Packer(corpus.documents, 10, 10, 0).batch(0), 10)));
}

TEST(Packer, RefusesACorpusWithoutTargets) {
  const Numbered corpus({1, 1});
  EXPECT_ERROR(Packer(corpus.documents, 1, 4, 0).batch(0), "no document of two tokens");
}

TEST(Excerpts, CoverADocumentInOrder) {
  const Numbered corpus({6, 1});
  const std::vector<Excerpt> excerpts = cut_into_excerpts(corpus.documents[0], 3);
  ASSERT_EQ(excerpts.size(), 2);
  EXPECT_THAT(excerpts[0].tokens, ElementsAre(0, 1, 2));
  EXPECT_THAT(excerpts[1].targets, ElementsAre(4, 5));
  EXPECT_THAT(cut_into_excerpts(corpus.documents[1], 3), IsEmpty());
}

TEST(HoldOut, PartitionsTheTargetsOfLongAndShortDocuments) {
  for (const auto& lengths : {std::vector<int64_t>{200'000}, std::vector<int64_t>(2000, 100)}) {
    const Numbered corpus(lengths);
    const Split split = hold_out(corpus.documents, 5000);
    EXPECT_THAT(targets_of(split.held_out).size(),
                ::testing::AllOf(::testing::Gt(4500), ::testing::Le(5000)));
    EXPECT_GE(split.held_out.size(), 10);
    EXPECT_LE(split.train.size(), lengths.size() + split.held_out.size());

    std::vector<Document> both = split.train;
    both.insert(both.end(), split.held_out.begin(), split.held_out.end());
    EXPECT_TRUE(targets_of(both) == targets_of(corpus.documents));
  }
}

TEST(HoldOut, TakesNothingFromATinyCorpus) {
  const Numbered corpus({65, 65, 65});
  const Split split = hold_out(corpus.documents, 4);
  EXPECT_THAT(split.held_out, IsEmpty());
  EXPECT_EQ(split.train.size(), 3);
}

}  // namespace
}  // namespace tonic
