#include "backend/gpu/nccl.h"

#include <exception>
#include <unordered_map>

#include <dlfcn.h>

#include "backend/gpu/gpu_backend.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

using Queue = GPU_API(Stream_t);

// The library is opened rather than linked, so that the program builds and starts without it. RCCL has NCCL's
// binary interface.
struct Nccl {
  using Handle = void*;
  static constexpr int kSum = 0;

#ifdef TONIC_WITH_HIP
  static constexpr const char* kName = "rccl";
  void* module = dlopen("librccl.so.1", RTLD_NOW);
#else
  static constexpr const char* kName = "nccl";
  void* module = dlopen("libnccl.so.2", RTLD_NOW);
#endif

  void* find(const char* symbol) const {
    void* address = module != nullptr ? dlsym(module, symbol) : nullptr;
    if (address == nullptr) fail("several GPUs need lib{}, or else --collectives mpi: {}", kName, dlerror());
    return address;
  }

#define TONIC_IMPORT(name, ...) \
  int (*name)(__VA_ARGS__) = reinterpret_cast<decltype(name)>(find("nccl" #name))
  TONIC_IMPORT(GetUniqueId, NcclId*);
  TONIC_IMPORT(CommInitRank, Handle*, int, NcclId, int);
  TONIC_IMPORT(CommDestroy, Handle);
  TONIC_IMPORT(GroupStart, void);
  TONIC_IMPORT(GroupEnd, void);
  TONIC_IMPORT(AllReduce, const void*, void*, size_t, int, int, Handle, Queue);
  TONIC_IMPORT(ReduceScatter, const void*, void*, size_t, int, int, Handle, Queue);
  TONIC_IMPORT(Reduce, const void*, void*, size_t, int, int, int, Handle, Queue);
  TONIC_IMPORT(AllGather, const void*, void*, size_t, int, Handle, Queue);
  TONIC_IMPORT(Broadcast, const void*, void*, size_t, int, int, Handle, Queue);
  TONIC_IMPORT(Send, const void*, size_t, int, int, Handle, Queue);
  TONIC_IMPORT(Recv, void*, size_t, int, int, Handle, Queue);
#undef TONIC_IMPORT
  const char* (*describe)(int) = reinterpret_cast<decltype(describe)>(find("ncclGetErrorString"));

  static int type_of(DType dtype) {
    constexpr int kTypes[] = {8, 7, 9, 1, 2, 1, 6};  // In DType's order. FP8 is only moved, as bytes.
    return kTypes[static_cast<int>(dtype)];
  }
};

using Marker = std::shared_ptr<std::remove_pointer_t<GPU_API(Event_t)>>;

Marker new_marker() {
  GPU_API(Event_t) event = nullptr;
  require_success(GPU_API(EventCreateWithFlags)(&event, GPU_API(EventDisableTiming)), "create an event");
  return {event, GPU_API(EventDestroy)};
}

// Its kernels take the first multiprocessors that come free, so that they do not trail behind the products.
std::shared_ptr<std::remove_pointer_t<Queue>> new_urgent_stream() {
  Queue stream = nullptr;
  require_success(GPU_API(StreamCreateWithPriority)(&stream, GPU_API(StreamNonBlocking), -1),
                  "create a stream");
  return {stream, GPU_API(StreamDestroy)};
}

// An exchange that overlaps other ops goes to a second stream, which events tie to the first.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Queue main, int rank, int size, const std::function<NcclId(const NcclId&)>& share)
      : Communicator(rank, size), main_(main) {
    NcclId id{};
    if (rank == 0) call(nccl_.GetUniqueId, &id);
    call(nccl_.CommInitRank, &handle_, size, share(id), rank);
  }

  // After an error the other ranks may never come, and the process is about to end.
  ~NcclCommunicator() override {
    if (std::uncaught_exceptions() == 0) nccl_.CommDestroy(handle_);
  }

  bool can_be_captured() const override { return true; }

  Kernel prepare(const Collective& op) override {
    return {Nccl::kName, [this, op](std::byte* /*workspace*/) { launch(op); }};
  }

 private:
  using Kind = Collective::Kind;

  void launch(const Collective& op) {
    if (op.phase == Collective::Phase::both) return enqueue(op, main_);
    Marker& marker = markers_[op.whole.data()];
    if (!marker) marker = new_marker();
    const auto mark = [&](Queue stream) {
      require_success(GPU_API(EventRecord)(marker.get(), stream), "record an event");
    };
    const auto await = [&](Queue stream) {
      require_success(GPU_API(StreamWaitEvent)(stream, marker.get(), 0), "wait for an event");
    };
    if (op.phase == Collective::Phase::finish) return await(main_);
    mark(main_);
    await(side_.get());
    enqueue(op, side_.get());
    mark(side_.get());
  }

  void enqueue(const Collective& op, Queue stream) const {
    const int type = Nccl::type_of(op.whole.dtype);
    std::byte* const whole = op.whole.data();
    if (op.kind == Kind::all_reduce) {
      call(nccl_.AllReduce, whole, whole, op.whole.count(), type, Nccl::kSum, handle_, stream);
    } else if (op.kind == Kind::all_to_all || !has_equal_parts(op)) {
      call(nccl_.GroupStart);
      for (int peer = 0; peer < size(); ++peer) enqueue_for(peer, op, stream);
      call(nccl_.GroupEnd);
    } else if (op.kind == Kind::reduce_scatter) {
      call(nccl_.ReduceScatter, whole, op.part.data(), op.part.count(), type, Nccl::kSum, handle_, stream);
    } else {
      call(nccl_.AllGather, op.part.data(), whole, op.part.count(), type, handle_, stream);
    }
  }

  // One peer's share of an exchange for which the library has no single call.
  void enqueue_for(int peer, const Collective& op, Queue stream) const {
    const int type = Nccl::type_of(op.whole.dtype);
    if (op.kind == Kind::all_to_all) {
      call(nccl_.Send, op.whole.slice(peer, 1).data(), op.whole.cols, type, peer, handle_, stream);
      call(nccl_.Recv, op.part.slice(peer, 1).data(), op.whole.cols, type, peer, handle_, stream);
      return;
    }
    const Tensor rows = op.whole.slice(op.bounds[peer], op.bounds[peer + 1] - op.bounds[peer]);
    if (rows.count() == 0) return;
    std::byte* const part = peer == rank() ? op.part.data() : rows.data();  // Only the root's is used.
    if (op.kind == Kind::reduce_scatter) {
      call(nccl_.Reduce, rows.data(), part, rows.count(), type, Nccl::kSum, peer, handle_, stream);
    } else {
      call(nccl_.Broadcast, part, rows.data(), rows.count(), type, peer, handle_, stream);
    }
  }

  bool has_equal_parts(const Collective& op) const {
    for (int peer = 0; peer < size(); ++peer) {
      if (op.bounds[peer] * size() != peer * op.whole.rows) return false;
    }
    return true;
  }

  void call(auto function, auto... arguments) const {
    const int result = function(arguments...);
    if (result != 0) fail("{} failed: {} (NCCL_DEBUG=WARN tells more)", Nccl::kName, nccl_.describe(result));
  }

  Nccl nccl_;
  Nccl::Handle handle_ = nullptr;
  Queue main_;
  std::shared_ptr<std::remove_pointer_t<Queue>> side_ = new_urgent_stream();
  std::unordered_map<const std::byte*, Marker> markers_;  // By the address of an exchange's whole.
};

}  // namespace

std::unique_ptr<Communicator> open_nccl(Backend& backend, int rank, int size,
                                        const std::function<NcclId(const NcclId&)>& share) {
  const auto stream = static_cast<Queue>(dynamic_cast<GpuBackend&>(backend).device().stream);
  return std::make_unique<NcclCommunicator>(stream, rank, size, share);
}

}  // namespace tonic::gpu
