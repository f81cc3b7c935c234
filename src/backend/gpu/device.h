#pragma once

namespace tonic::gpu {

struct Device {
  void* stream;  // The vendor's handle.
  int multiprocessors;
  bool overlaps = true;  // A kernel may start before the one ahead of it has finished.
};

}  // namespace tonic::gpu
