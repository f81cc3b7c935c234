// The emulation must expose the faults that it is there to find.

#include <algorithm>
#include <array>

#include <gtest/gtest.h>

#include "backend/gpu/platform.cuh"
#include "support/expect_error.h"

namespace tonic::gpu {
namespace {

using emulation::run_grid;

// Of 32 blocks, how many saw a thread read the wrong thing from the thread `distance` further on.
int blocks_with_a_wrong_read(int distance, void (*synchronise)()) {
  constexpr int kThreads = 2 * kWave;
  std::array<bool, 32> wrong{};
  run_grid(wrong.size(), kThreads, kThreads * sizeof(int), [&] {
    auto& words = shared_memory<unsigned[kThreads]>();
    words[threadIdx.x] = threadIdx.x;
    synchronise();
    wrong[blockIdx.x] |= words[threadIdx.x ^ distance] != (threadIdx.x ^ distance);
  });
  return std::ranges::count(wrong, true);
}

TEST(Emulation, ExposesAMissingBarrier) {
  EXPECT_EQ(blocks_with_a_wrong_read(kWave, __syncthreads), 0);
  EXPECT_EQ(blocks_with_a_wrong_read(kWave, sync_wave), 32);
  EXPECT_EQ(blocks_with_a_wrong_read(1, sync_wave), 0);
  EXPECT_EQ(blocks_with_a_wrong_read(1, [] {}), 32);
}

TEST(Emulation, RefusesLanesThatPartWaysAndCarriesOn) {
  EXPECT_ERROR(run_grid(1, kWave, 0, [] { lane_index() < 32 ? __syncthreads() : void(shuffle(0, 0)); }),
               "reached different barriers");
  EXPECT_EQ(blocks_with_a_wrong_read(kWave, __syncthreads), 0);
}

TEST(Emulation, RefusesAWritePastTheLds) {
  EXPECT_ERROR(run_grid(1, kWave, 63 * sizeof(int), [] { shared_memory<int[kWave]>()[threadIdx.x] = 0; }),
               "wrote past its 252 bytes");
}

}  // namespace
}  // namespace tonic::gpu
