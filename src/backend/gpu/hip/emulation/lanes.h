#pragma once

// Runs a kernel on the CPU, one block at a time, with a fiber for each thread.
//
// A lane runs on its own until it reaches a barrier or an instruction that involves its whole wave. A wave
// runs on its own until it reaches a barrier. That is as far out of step as a GPU could ever let them get,
// and the order of lanes, waves and blocks keeps changing, so a missing barrier gives wrong results.

#include <cstddef>
#include <cstdint>
#include <functional>

#include <hip/hip_runtime_api.h>

namespace tonic::emulation {

constexpr int kLanes = 64;
constexpr int kMostThreads = 1024;
constexpr size_t kLdsBytes = 64 << 10;

// Of the fiber that is running.
struct Place {
  dim3 thread;
  dim3 block;
  dim3 threads;
  dim3 blocks;
};
inline Place place;

inline int lane() { return place.thread.x % kLanes; }

// Throws an Error if a wave's lanes part ways, or if a block writes past its LDS, which starts as NaN.
void run_grid(dim3 blocks, int threads, size_t shared_bytes, const std::function<void()>& kernel);

// Bit l of `lanes` is set unless lane l has left the kernel.
using WaveInstruction = void (*)(uint64_t lanes);

// Returns when every lane of the wave has got here, and the instruction has run once for them all.
void issue(WaveInstruction instruction);

void wait_for_block();

}  // namespace tonic::emulation
