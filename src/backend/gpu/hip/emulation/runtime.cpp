#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include <hip/hip_runtime.h>

#include "backend/gpu/hip/emulation/stream.h"
#include "core/host.h"

struct EmulatedEvent {
  std::shared_ptr<EmulatedGraph*> capture;  // That of the stream which recorded it.
};

namespace {

constexpr std::align_val_t kDeviceAlignment{256};

thread_local hipError_t last_error = hipSuccess;
thread_local bool capturing = false;
thread_local int current_device = 0;

hipError_t enqueue(hipStream_t stream, std::function<void()> work) {
  stream != nullptr ? stream->enqueue(std::move(work)) : work();
  return hipSuccess;
}

int setting(const char* name, int if_unset) {
  const char* chosen = std::getenv(name);
  return chosen != nullptr ? static_cast<int>(std::max(1L, std::strtol(chosen, nullptr, 10))) : if_unset;
}

// So few that small tests fill the device, and reach the kernels that large models do.
int compute_units() { return setting("TONIC_EMULATED_UNITS", 3); }

// The emulation has the known faults of the release that it is told to be.
int runtime_version() { return setting("TONIC_EMULATED_HIP_VERSION", 60443484); }
bool is_rocm(int major, int minor) { return runtime_version() / 100'000 == 100 * major + minor; }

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

hipError_t hipRuntimeGetVersion(int* version) {
  *version = runtime_version();
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int* count) {
  *count = setting("TONIC_EMULATED_GPUS", 1);
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  current_device = device;
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "0000:%02x:00.0", device);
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
  if (capturing && is_rocm(7, 0)) bytes /= 2;  // Stale bytes are left.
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
  return stream->graph() != nullptr ? hipErrorStreamCaptureUnsupported : hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned /*flags*/) {
  *event = new EmulatedEvent;
  return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  delete event;
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  event->capture = stream->capture;
  return hipSuccess;
}

// A stream joins a capture by waiting for one of its events.
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned /*flags*/) {
  if (event->capture && *event->capture != nullptr) stream->capture = event->capture;
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/) {
  stream->capture = std::make_shared<EmulatedGraph*>(new EmulatedGraph{.number = ++stream->captures});
  capturing = true;
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  *graph = std::exchange(*stream->capture, nullptr);
  capturing = false;
  return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* instance, hipGraph_t graph,
                                        unsigned long long /*flags*/) {
  *instance = new EmulatedGraph(*graph);
  if (is_rocm(7, 2)) (*instance)->nodes.resize(graph->nodes.size() / 2);  // Replays go wrong.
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
