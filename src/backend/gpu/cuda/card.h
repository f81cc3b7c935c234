#pragma once

// What the current NVIDIA card offers, and which of this build's code runs on it.

#include <string>

namespace tonic::gpu {

struct Card {
  std::string name;
  int capability;  // Ten times the compute capability: 86 for 8.6.
  int code;        // Likewise, what the code that it runs was written for. That may be an earlier card.
  int multiprocessors;
  int driver;
};

// Refuses a card that this build cannot run on. TONIC_CUDA_SMS makes it stand in for a card with another
// number of SMs.
Card current_card();

// Lets a kernel have this much dynamic shared memory. Only a Hopper's own kernels may pass the 99 KiB that
// every card has.
void reserve_shared(const void* kernel, int bytes);

// Any kernel that is compiled for every card.
const void* portable_kernel();

}  // namespace tonic::gpu
