#include "backend/gpu/nccl.h"

#include <bit>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <unordered_map>

#include <dlfcn.h>
#ifdef TONIC_WITH_HIP
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#include "backend/gpu/gpu_backend.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

using Queue = GPU_API(Stream_t);

// The library is opened rather than linked, so that the program starts without it. RCCL has NCCL's interface.
struct Nccl {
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

#define TONIC_IMPORT(name) decltype(&nccl##name) name = reinterpret_cast<decltype(name)>(find("nccl" #name))
  TONIC_IMPORT(GetErrorString);
  TONIC_IMPORT(GetUniqueId);
  TONIC_IMPORT(CommInitRank);
  TONIC_IMPORT(CommGetAsyncError);
  TONIC_IMPORT(CommDestroy);
  TONIC_IMPORT(GroupStart);
  TONIC_IMPORT(GroupEnd);
  TONIC_IMPORT(AllReduce);
  TONIC_IMPORT(ReduceScatter);
  TONIC_IMPORT(Reduce);
  TONIC_IMPORT(AllGather);
  TONIC_IMPORT(Broadcast);
  TONIC_IMPORT(Send);
  TONIC_IMPORT(Recv);
#undef TONIC_IMPORT

  // In DType's order. FP8 is only moved, as bytes.
  static ncclDataType_t type_of(DType dtype) {
    constexpr ncclDataType_t kTypes[] = {ncclFloat64, ncclFloat32, ncclBfloat16, ncclUint8,
                                         ncclInt32,   ncclUint8,   ncclFloat16};
    return kTypes[static_cast<int>(dtype)];
  }

  std::string describe(ncclResult_t result) const {
    return fmt::format("{} failed: {} (NCCL_DEBUG=WARN tells more)", kName, GetErrorString(result));
  }
};

// Its kernels take the first multiprocessors that come free, so that they do not trail behind the products.
Stream new_urgent_stream() {
  Queue stream = nullptr;
  require_success(GPU_API(StreamCreateWithPriority)(&stream, GPU_API(StreamNonBlocking), -1),
                  "create a stream");
  return {stream, GPU_API(StreamDestroy)};
}

// An exchange that overlaps other ops goes to a second stream, which events tie to the first.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Queue main, NcclHosts hosts)
      : Communicator(hosts.rank, hosts.size), hosts_(std::move(hosts)), main_(main) {
    ncclUniqueId id{};
    if (rank() == 0) call(nccl_.GetUniqueId, &id);
    id = std::bit_cast<ncclUniqueId>(hosts_.leaders_id(std::bit_cast<NcclId>(id)));
    call(nccl_.CommInitRank, &handle_, size(), id, rank());
    watcher_ = std::jthread([this](const std::stop_token& stop) { watch_for_errors(stop); });
  }

  // After an error the other ranks may never come, and the process is about to end.
  ~NcclCommunicator() override {
    watcher_ = {};
    if (std::uncaught_exceptions() == 0) nccl_.CommDestroy(handle_);
  }

  bool can_be_captured() const override { return true; }
  bool agree_to_recapture(bool wishes_to) override { return hosts_.on_any_rank(wishes_to); }

  Kernel prepare(const Collective& op) override {
    return {Nccl::kName, [this, op](std::byte* /*workspace*/) { launch(op); }};
  }

 private:
  using Kind = Collective::Kind;

  void launch(const Collective& op) {
    if (op.phase == Collective::Phase::both) return enqueue(op, main_);
    Event& marker = markers_[op.whole.data()];
    if (!marker) marker = new_event();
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
    const ncclDataType_t type = Nccl::type_of(op.whole.dtype);
    std::byte* const whole = op.whole.data();
    if (op.kind == Kind::all_reduce) {
      call(nccl_.AllReduce, whole, whole, op.whole.count(), type, ncclSum, handle_, stream);
    } else if (op.kind == Kind::all_to_all || !has_equal_parts(op)) {
      call(nccl_.GroupStart);
      for (int peer = 0; peer < size(); ++peer) enqueue_for(peer, op, stream);
      call(nccl_.GroupEnd);
    } else if (op.kind == Kind::reduce_scatter) {
      call(nccl_.ReduceScatter, whole, op.part.data(), op.part.count(), type, ncclSum, handle_, stream);
    } else {
      call(nccl_.AllGather, op.part.data(), whole, op.part.count(), type, handle_, stream);
    }
  }

  // One peer's share of an exchange for which the library has no single call.
  void enqueue_for(int peer, const Collective& op, Queue stream) const {
    const ncclDataType_t type = Nccl::type_of(op.whole.dtype);
    if (op.kind == Kind::all_to_all) {
      call(nccl_.Send, op.whole.slice(peer, 1).data(), op.whole.cols, type, peer, handle_, stream);
      call(nccl_.Recv, op.part.slice(peer, 1).data(), op.whole.cols, type, peer, handle_, stream);
      return;
    }
    const Tensor rows = op.whole.slice(op.bounds[peer], op.bounds[peer + 1] - op.bounds[peer]);
    if (rows.count() == 0) return;
    std::byte* const part = peer == rank() ? op.part.data() : rows.data();  // Only the root's is used.
    if (op.kind == Kind::reduce_scatter) {
      call(nccl_.Reduce, rows.data(), part, rows.count(), type, ncclSum, peer, handle_, stream);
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

  // When a link or a peer fails, no call does. The library's kernels wait for ever, and the host for them.
  void watch_for_errors(const std::stop_token& stop) const {
    std::mutex unshared;
    std::unique_lock lock(unshared);
    std::condition_variable_any never_notified;
    while (!never_notified.wait_for(lock, stop, std::chrono::seconds(1),
                                    [&] { return stop.stop_requested(); })) {
      ncclResult_t error = ncclSuccess;
      nccl_.CommGetAsyncError(handle_, &error);
      if (error != ncclSuccess && error != ncclInProgress) hosts_.end_job(nccl_.describe(error));
    }
  }

  void call(auto function, auto... arguments) const {
    const ncclResult_t result = function(arguments...);
    if (result != ncclSuccess) throw Error(nccl_.describe(result));
  }

  NcclHosts hosts_;
  Nccl nccl_;
  ncclComm_t handle_ = nullptr;
  Queue main_;
  Stream side_ = new_urgent_stream();
  std::unordered_map<const std::byte*, Event> markers_;  // By the address of an exchange's whole.
  std::jthread watcher_;
};

}  // namespace

std::unique_ptr<Communicator> open_nccl(Backend& backend, NcclHosts hosts) {
  const auto stream = static_cast<Queue>(dynamic_cast<GpuBackend&>(backend).device().stream);
  return std::make_unique<NcclCommunicator>(stream, std::move(hosts));
}

}  // namespace tonic::gpu
