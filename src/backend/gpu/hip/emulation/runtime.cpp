#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include <hip/hip_runtime.h>

#include "core/host.h"

struct EmulatedGraph {
  std::vector<std::function<void()>> nodes;
};

struct EmulatedStream {
  std::unique_ptr<EmulatedGraph> capture;
};

namespace {

constexpr std::align_val_t kDeviceAlignment{256};

thread_local hipError_t last_error = hipSuccess;
thread_local bool capturing = false;

hipError_t enqueue(hipStream_t stream, std::function<void()> work) {
  stream != nullptr && stream->capture ? stream->capture->nodes.push_back(std::move(work)) : work();
  return hipSuccess;
}

// So few that small tests fill the device, and reach the kernels that large models do.
int compute_units() {
  const char* chosen = std::getenv("TONIC_EMULATED_UNITS");
  return chosen != nullptr ? std::max(1L, std::strtol(chosen, nullptr, 10)) : 3;
}

}  // namespace

void tonic::emulation::launch(hipStream_t stream, dim3 blocks, dim3 threads, size_t shared_bytes,
                              const std::function<void()>& kernel) {
  const uint64_t width = uint64_t{blocks.x} * threads.x;
  if (width * blocks.y * blocks.z == 0 || width > UINT32_MAX || threads.x > kMostThreads ||
      shared_bytes > kLdsBytes) {
    last_error = hipErrorInvalidConfiguration;
    return;
  }
  enqueue(stream, [=] { run_grid(blocks, threads.x, shared_bytes, kernel); });
}

const char* hipGetErrorString(hipError_t error) {
  constexpr const char* kTexts[] = {"no error", "out of memory", "invalid configuration argument",
                                    "operation not permitted when stream is capturing"};
  return kTexts[error];
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
  *count = 1;
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = 0;
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* text, int length, int /*device*/) {
  std::snprintf(text, length, "0000:00:00.0");
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int /*device*/) {
  *properties = {"gfx942, emulated on the CPU", "gfx942:sramecc+:xnack-", compute_units()};
  return hipSuccess;
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  *free = *total = tonic::available_host_bytes();
  return hipSuccess;
}

hipError_t hipMalloc(void** address, size_t bytes) {
  if (capturing) return hipErrorStreamCaptureUnsupported;
  *address = operator new(bytes, kDeviceAlignment, std::nothrow);
  return *address != nullptr ? hipSuccess : hipErrorOutOfMemory;
}

hipError_t hipFree(void* address) {
  operator delete(address, kDeviceAlignment);
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* target, int value, size_t bytes, hipStream_t stream) {
  return enqueue(stream, [=] { std::memset(target, value, bytes); });
}

hipError_t hipMemcpyAsync(void* target, const void* source, size_t bytes, hipMemcpyKind /*kind*/,
                          hipStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(target, source, bytes); });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned /*flags*/) {
  *stream = new EmulatedStream;
  return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int /*priority*/) {
  return hipStreamCreateWithFlags(stream, flags);
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  delete stream;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return stream->capture ? hipErrorStreamCaptureUnsupported : hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/) {
  stream->capture = std::make_unique<EmulatedGraph>();
  capturing = true;
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  *graph = stream->capture.release();
  capturing = false;
  return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* instance, hipGraph_t graph,
                                        unsigned long long /*flags*/) {
  *instance = new EmulatedGraph(*graph);
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
  for (const auto& node : instance->nodes) enqueue(stream, node);
  return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  delete graph;
  return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t instance) { return hipGraphDestroy(instance); }
