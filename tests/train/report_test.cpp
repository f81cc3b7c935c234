#include "train/report/report.h"

#include <cmath>

#include <gmock/gmock.h>

#include "core/random.h"
#include "support/scratch_folder.h"
#include "train/report/run_log.h"

namespace tonic {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

RunOutline outline() { return {.name = "<run>", .steps = 1'000'000, .sources = {{"a & b", 1}}}; }

StepRecord record_at(int64_t step) { return {.step = step, .loss = 1.0 / step, .tokens = step}; }

TEST(Curve, KeepsTheMeanInBoundedSpace) {
  constexpr int64_t kSteps = 100'001;
  Curve curve;
  for (int64_t step = 1; step <= kSteps; ++step) curve.add(step, 2.0 * step);
  EXPECT_LE(curve.points().size(), 500);
  double sum = 0;
  for (const auto& [step, value, count] : curve.points()) {
    EXPECT_NEAR(value, 2 * step, 1e-6);
    sum += value * count;
  }
  EXPECT_NEAR(sum / kSteps, kSteps + 1, 1e-6);
}

TEST(Chart, DrawsValuesOfAnySize) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    const Random random(seed);
    const double values[] = {0,   1,        1 + 1e-15, -1e-9,
                             NAN, INFINITY, 1e300,     std::pow(10, 80 * random.uniform(0) - 42)};
    Curve curve;
    for (uint64_t i = 1; i <= 1 + seed % 3; ++i) curve.add(i, values[random.below(i, std::size(values))]);
    const std::string html = chart_html("t", {{{"s", &curve}}}, 3 + seed, seed % 2 == 0);
    ASSERT_THAT(html, Not(::testing::ContainsRegex("nan|inf"))) << seed;
    ASSERT_LT(html.size(), 4000) << seed;
  }
}

TEST(Report, StaysSmallAndEscapesNames) {
  Report report(outline());
  for (int64_t step = 1; step <= 200'000; ++step) report.add(record_at(step));
  const std::string html = report.html(RunStatus::training);
  EXPECT_LT(html.size(), 50'000);
  EXPECT_THAT(html, HasSubstr("<h1>&#60;run&#62;</h1>"));
  EXPECT_THAT(html, HasSubstr("a &#38; b"));
}

TEST(RunLog, GoesOnFromAStepWhateverACrashLeft) {
  const ScratchFolder folder;
  const Path file = folder.path() / "metrics.jsonl";
  const std::string damaged = record_at(1).line() + std::string(9, '\0') + "\n" + record_at(4).line();
  Progress progress(5);
  for (const std::string& tail : {record_at(5).line(), record_at(5).line().substr(0, 20)}) {
    write_file(file, damaged + tail);
    RunLog(folder.path(), outline(), 4, progress).append(record_at(5));
    EXPECT_EQ(read_text(file), record_at(1).line() + record_at(4).line() + record_at(5).line());
  }
}

}  // namespace
}  // namespace tonic
