#pragma once

namespace tonic::gpu {

struct Device {
  void* stream;  // The vendor's handle.
  int multiprocessors;
};

}  // namespace tonic::gpu
