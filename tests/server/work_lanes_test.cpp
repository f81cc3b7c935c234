#include "server/http/work_lanes.h"

#include <atomic>
#include <future>

#include <gtest/gtest.h>

#include "core/interruption.h"

namespace tonic {
namespace {

// Counts its attempts, none of which ends unless it is interrupted.
WorkLanes::Task endless_task(int64_t bytes, const std::stop_source& client, std::atomic<int>& attempts) {
  return {bytes, client.get_token(), [&attempts] {
            ++attempts;
            attempts.notify_all();
            while (true) interruption_point();
          }};
}

void run_to_its_end(WorkLanes& lanes, int64_t bytes) {
  const auto done = std::make_shared<std::promise<void>>();
  std::future<void> news = done->get_future();
  ASSERT_TRUE(lanes.offer({bytes, {}, [done] { done->set_value(); }}));
  news.wait();
}

TEST(WorkLanes, LightWorkGetsPastEndlessWork) {
  std::atomic<int> attempts = 0;
  const std::stop_source client;
  WorkLanes lanes(1 << 30);
  for (const int64_t bytes : {1, 1, 1, 1, 1 << 20, 1 << 24})
    ASSERT_TRUE(lanes.offer(endless_task(bytes, client, attempts)));
  run_to_its_end(lanes, 1);
  EXPECT_GE(attempts, 4);
}

TEST(WorkLanes, AbandonedWorkIsDroppedWhetherRunningOrWaiting) {
  constexpr int64_t kLarge = 1 << 24;
  std::atomic<int> attempts = 0;
  std::stop_source client;
  WorkLanes lanes(3 * kLarge);
  for (int task = 0; task < 2; ++task) ASSERT_TRUE(lanes.offer(endless_task(kLarge, client, attempts)));
  attempts.wait(0);
  EXPECT_FALSE(lanes.offer(endless_task(2 * kLarge, client, attempts)));
  run_to_its_end(lanes, 1);

  client.request_stop();
  run_to_its_end(lanes, kLarge);
  EXPECT_EQ(attempts, 1);
  run_to_its_end(lanes, 2 * kLarge);
}

}  // namespace
}  // namespace tonic
