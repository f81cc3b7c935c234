#include "backend/gpu/gpu_backend.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <utility>

#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/open_gpu.h"
#include "core/environment.h"
#include "core/error.h"
#include "core/host.h"
#include "core/sizes.h"
#include "core/thread_pool.h"
#include "ops/avoided_kernel.h"

namespace tonic::gpu {
namespace {

GPU_API(Stream_t) new_stream() {
  GPU_API(Stream_t) stream = nullptr;
  require_success(GPU_API(StreamCreateWithFlags)(&stream, GPU_API(StreamNonBlocking)), "create a stream");
  return stream;
}

int visible_gpus() {
  int count = 0;
  return GPU_API(GetDeviceCount)(&count) == GPU_API(Success) ? count : 0;
}

// Refuses the dtypes that no GPU has kernels for.
void check_dtypes(const Op& op) {
  const bool takes_f16 = std::visit(
      []<class Typed>(const Typed&) {
        return LibraryOp<Typed> ||
               kIsOneOf<Typed, Gather, FusedLinear>;  // Those two only for a weight's scales.
      },
      op);
  const auto check = [&](bool has_kernels, DType dtype) {
    require(has_kernels, "{}: the " GPU_RUNTIME " back end has no {} kernels", name_of(op), name_of(dtype));
  };
  for_each_operand(op, [&](const Tensor& tensor) {
    check(tensor.dtype != DType::f64 && (tensor.dtype != DType::f16 || takes_f16), tensor.dtype);
  });
  if (const Cast* cast = std::get_if<Cast>(&op)) check(cast->x.dtype == DType::bf16, cast->x.dtype);
}

}  // namespace

// Large copies from pageable memory, such as a mapped file of weights. The driver would stage them on one
// thread, page faults included. Here several threads fill one pinned buffer while the GPU empties another.
class StagedUpload {
 public:
  static constexpr int64_t kWorthwhileBytes = 4 << 20;

  explicit StagedUpload(Backend& backend)
      : backend_(backend), threads_(std::min(usable_cores(), kMostThreads)) {
    for (Buffer& buffer : buffers_) buffer.memory = backend.allocate_pinned(kBufferBytes);
  }

  // Of whole 32-bit words. Returns once the source has been read.
  void copy(std::byte* target, const std::byte* source, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kBufferBytes) {
      const int64_t count = std::min(bytes - done, kBufferBytes);
      Buffer& buffer = buffers_.front();
      buffer.wait_until_empty();
      threads_.for_each(ceil_div(count, kTaskBytes), [&](int64_t task, int) {
        const int64_t first = task * kTaskBytes;
        std::memcpy(buffer.memory.get() + first, source + done + first, std::min(count - first, kTaskBytes));
      });
      backend_.enqueue_copy(target + done, buffer.memory.get(), count);
      buffer.wait_until_empty = backend_.mark();
      std::swap(buffers_.front(), buffers_.back());
    }
  }

 private:
  static constexpr int64_t kBufferBytes = 32 << 20;
  static constexpr int64_t kTaskBytes = 2 << 20;
  static constexpr int kMostThreads = kBufferBytes / kTaskBytes;

  struct Buffer {
    DeviceMemory memory;
    std::function<void()> wait_until_empty = [] {};
  };

  Backend& backend_;
  ThreadPool threads_;
  std::array<Buffer, 2> buffers_;
};

int current_gpu() {
  int gpu = 0;
  require_success(GPU_API(GetDevice)(&gpu), "name the current GPU");
  return gpu;
}

Event new_event() {
  GPU_API(Event_t) event = nullptr;
  require_success(GPU_API(EventCreateWithFlags)(&event, GPU_API(EventDisableTiming)), "create an event");
  return {event, GPU_API(EventDestroy)};
}

GpuBackend::GpuBackend(DeviceInfo info, int multiprocessors)
    : info_(std::move(info)),
      stream_(new_stream(), GPU_API(StreamDestroy)),
      device_{stream_.get(), multiprocessors} {}

GpuBackend::~GpuBackend() = default;

int64_t GpuBackend::free_bytes() const {
  size_t free = 0;
  size_t total = 0;
  require_success(GPU_API(MemGetInfo)(&free, &total), "measure free memory");
  return static_cast<int64_t>(free);
}

DeviceMemory GpuBackend::allocate(int64_t bytes) {
  void* address = nullptr;
  require_success(GPU_API(Malloc)(&address, bytes), ("allocate " + format_bytes(bytes)).c_str());
  DeviceMemory memory(static_cast<std::byte*>(address), GPU_API(Free));
  require_success(GPU_API(MemsetAsync)(address, 0, bytes, stream_.get()), "clear memory");
  return memory;
}

// From pageable memory, the copy returns once the source has been read.
void GpuBackend::upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) {
  std::byte* start = target.data() + first_row * target.row_bytes();
  const int64_t bytes = rows * target.row_bytes();
  if (bytes >= StagedUpload::kWorthwhileBytes && target.row_bytes() % sizeof(int32_t) == 0) {
    if (!staged_upload_) staged_upload_ = std::make_unique<StagedUpload>(*this);
    return staged_upload_->copy(start, static_cast<const std::byte*>(source), bytes);
  }
  require_success(GPU_API(MemcpyAsync)(start, source, bytes, GPU_API(MemcpyHostToDevice), stream_.get()),
                  "copy to the GPU");
}

void GpuBackend::download(const Tensor& source, void* target) {
  require_success(
      GPU_API(MemcpyAsync)(target, source.data(), source.bytes(), GPU_API(MemcpyDeviceToHost), stream_.get()),
      "copy from the GPU");
  synchronize();
}

// Copies may still be under way when its owner ends.
DeviceMemory GpuBackend::allocate_pinned(int64_t bytes) {
  constexpr int64_t kHostPage = 4096;
  DeviceMemory memory(static_cast<std::byte*>(std::aligned_alloc(kHostPage, round_up(bytes, kHostPage))),
                      std::free);
  require_success(GPU_API(HostRegister)(memory.get(), bytes, 0), ("pin " + format_bytes(bytes)).c_str());
  return {memory.release(), [stream = stream_](std::byte* address) {
            static_cast<void>(GPU_API(StreamSynchronize)(stream.get()));
            static_cast<void>(GPU_API(HostUnregister)(address));
            std::free(address);
          }};
}

void GpuBackend::enqueue_copy(std::byte* target, const std::byte* source, int64_t bytes) {
  require_success(GPU_API(MemcpyAsync)(target, source, bytes, GPU_API(MemcpyDefault), stream_.get()),
                  "copy memory");
}

std::function<void()> GpuBackend::mark() {
  const Event event = new_event();
  require_success(GPU_API(EventRecord)(event.get(), stream_.get()), "record an event");
  return [event] { require_success(GPU_API(EventSynchronize)(event.get()), "finish its work"); };
}

void GpuBackend::forgo_graphs(std::string_view reason) {
  if (std::exchange(uses_graphs_, false)) info_.description += fmt::format(", without graphs{}", reason);
}

std::function<void()> GpuBackend::capture(std::function<void()> launches) {
  if (!uses_graphs_) return launches;
  require_success(GPU_API(StreamBeginCapture)(stream_.get(), GPU_API(StreamCaptureModeThreadLocal)),
                  "begin a graph");
  launches();
  GPU_API(Graph_t) recorded = nullptr;
  require_success(GPU_API(StreamEndCapture)(stream_.get(), &recorded), "end a graph");
  const std::shared_ptr<void> recording(recorded, GPU_API(GraphDestroy));
  GPU_API(GraphExec_t) instance = nullptr;
  require_success(GPU_API(GraphInstantiateWithFlags)(&instance, recorded, 0), "instantiate a graph");
  return [instance, owner = std::shared_ptr<void>(instance, GPU_API(GraphExecDestroy)), stream = stream_] {
    require_success(GPU_API(GraphLaunch)(instance, stream.get()), "launch a graph");
  };
}

void GpuBackend::synchronize() {
  require_success(GPU_API(StreamSynchronize)(stream_.get()), "finish its work");
}

// Our kernels read some operands before the kernel ahead has finished, which only our own programs make safe.
void GpuBackend::borrow_stream(void* stream) {
  require(current_gpu() == gpu_, "the device was opened on GPU {}, but GPU {} is current", gpu_,
          current_gpu());
  require_success(GPU_API(SetDevice)(gpu_), "join the GPU");  // A new thread has no context until then.
  device_.stream = stream;
  device_.overlaps = false;
}

bool GpuBackend::can_fuse(const Op& fused) const {
  if (const auto* routing = std::get_if<RouteAndDispatch>(&fused)) return suits(*routing);
  if (const auto* cast = std::get_if<GluCast>(&fused))  // Its kernel has no registers left for GeGLU.
    return cast->cast.x.dtype == DType::bf16 && cast->glu.shape.cubic == 0 && cast->glu_grad.shape.cubic == 0;
  return std::holds_alternative<ResidualNorm>(fused);
}

Kernel GpuBackend::prepare(const Op& op) {
  check_dtypes(op);
  Kernel kernel = choose_kernel(op);
  if (families_.allows(kernel.name)) return kernel;
  throw AvoidedKernel(
      fmt::format("{}: its kernel, {}, cannot be trusted on this GPU, and no other can do its work; run "
                  "`tonic check` for the "
                  "details, or use --device cpu",
                  name_of(op), kernel.name));
}

Kernel GpuBackend::general_attention(Steps& steps, const AttentionProblem& problem) {
  if (std::exchange(warns_of_slow_attention_, false)) {
    fmt::print(stderr, "Attention will be slow: this GPU has no tensor-core kernel for {} heads of {}{}\n",
               name_of(problem.out.dtype), problem.heads.dim,
               problem.cache.dtype == DType::fp8 ? " with an FP8 cache" : "");
  }
  add_general_attention(steps, device_, problem);
  return steps.kernel();
}

void GpuBackend::avoid(std::string_view family_or_kernel) {
  if (!families_.avoid(family_or_kernel)) return;
  const std::string without = fmt::format(", without {}", family_or_kernel);
  info_.description += without;
  if (!info_.platform.empty()) info_.platform += without;
}

std::unique_ptr<Backend> as_the_user_allows(std::unique_ptr<Backend> backend) {
  std::istringstream names(text_variable("TONIC_AVOID_KERNELS"));
  for (std::string name; std::getline(names, name, ',');) backend->avoid(name);
  return backend;
}

}  // namespace tonic::gpu

namespace tonic {

bool gpu_present() { return gpu::visible_gpus() > 0; }

bool uses_graphs(const Backend& backend) {
  return dynamic_cast<const gpu::GpuBackend&>(backend).uses_graphs();
}

void forgo_graphs(Backend& backend) { dynamic_cast<gpu::GpuBackend&>(backend).forgo_graphs(); }

void select_gpu(int index) {
  if (!gpu_present()) return;  // Opening one will say so.
  gpu::require_success(GPU_API(SetDevice)(index % gpu::visible_gpus()), "select a GPU");
}

std::array<char, 32> gpu_bus_address() {
  std::array<char, 32> address{};
  gpu::require_success(GPU_API(DeviceGetPCIBusId)(address.data(), address.size(), gpu::current_gpu()),
                       "locate the GPU");
  return address;
}

}  // namespace tonic
