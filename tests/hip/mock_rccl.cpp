// RCCL for emulated devices, over MPI. It holds its caller to what the real one documents: the settings are
// made before it starts, and every rank makes the same calls, from the same capture or from none.
//
// Once the file that MOCK_RCCL_FAULT names exists, the last rank's exchanges never end. If the file's name is
// "error", the library also reports that.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <string_view>
#include <thread>

#include <mpi.h>
#include <rccl/rccl.h>

#include "backend/gpu/hip/emulation/stream.h"
#include "core/floats.h"

struct ncclComm {
  int rank;
  int size;
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace {

using Bytes = std::vector<std::byte>;

// A group's sends and receives all start before any is waited for.
std::vector<MPI_Request> started;
hipStream_t group_stream = nullptr;

void insist(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "mock RCCL: %s\n", rule);
  std::abort();
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int bytes_of(size_t count, ncclDataType_t type) {
  constexpr size_t kSizes[] = {1, 4, 2, 2, 4, 8};
  return static_cast<int>(count * kSizes[type]);
}

// Every rank's bytes, end to end.
Bytes gather(ncclComm_t comm, const void* own, int bytes) {
  Bytes all(static_cast<size_t>(comm->size) * bytes);
  MPI_Allgather(own, bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE, MPI_COMM_WORLD);
  return all;
}

template <class T, class Wide = T>
void add_up(Bytes& all, size_t count) {
  T* const values = reinterpret_cast<T*>(all.data());
  for (size_t i = count; i < all.size() / sizeof(T); ++i)
    values[i % count] = T(static_cast<Wide>(values[i % count]) + static_cast<Wide>(values[i]));
}

// It begins with the sum of all ranks' elements.
Bytes sum(ncclComm_t comm, const void* own, size_t count, ncclDataType_t type) {
  Bytes all = gather(comm, own, bytes_of(count, type));
  insist(type != ncclUint8 && type != ncclFloat16, "nothing sums this type");
  if (type == ncclInt32) add_up<int32_t>(all, count);
  if (type == ncclBfloat16) add_up<tonic::Bf16, float>(all, count);
  if (type == ncclFloat32) add_up<float>(all, count);
  if (type == ncclFloat64) add_up<double>(all, count);
  return all;
}

void meet_any_fault(ncclComm_t comm) {
  const std::filesystem::path fault = variable("MOCK_RCCL_FAULT");
  if (comm->rank + 1 < comm->size || !exists(fault)) return;
  if (fault.filename() == "error") comm->error = ncclRemoteError;
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

ncclResult_t enqueue(ncclComm_t comm, hipStream_t stream, int bytes, const std::function<void()>& exchange) {
  const std::array call = {stream->graph() != nullptr ? stream->graph()->number : 0, bytes};
  stream->enqueue([=] {
    meet_any_fault(comm);
    const Bytes calls = gather(comm, call.data(), sizeof call);
    insist(std::equal(calls.begin() + sizeof call, calls.end(), calls.begin()),
           "the ranks differ in a call's size, or in the capture that it is from");
    exchange();
  });
  return ncclSuccess;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t /*result*/) {
  return "remote process exited or there was a network error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {"the leader's"};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  insist(std::string_view(id.internal) == "the leader's", "every rank needs the leader's id");
  insist(variable("HSA_NO_SCRATCH_RECLAIM") == "1", "older firmware needs HSA_NO_SCRATCH_RECLAIM=1");
  std::fprintf(stderr, "mock RCCL: NCCL_ALGO=%s\n", variable("NCCL_ALGO").c_str());
  *comm = new ncclComm{rank, size};
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (group_stream == nullptr) return ncclSuccess;
  std::exchange(group_stream, nullptr)->enqueue([] {
    MPI_Waitall(static_cast<int>(started.size()), started.data(), MPI_STATUSES_IGNORE);
    started.clear();
  });
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t /*op*/, ncclComm_t comm, hipStream_t stream) {
  const int bytes = bytes_of(count, type);
  return enqueue(comm, stream, bytes,
                 [=] { std::memcpy(target, sum(comm, source, count, type).data(), bytes); });
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t /*op*/, ncclComm_t comm, hipStream_t stream) {
  const int bytes = bytes_of(count, type);
  return enqueue(comm, stream, bytes, [=] {
    std::memcpy(target, &sum(comm, source, count * comm->size, type)[bytes_of(count * comm->rank, type)],
                bytes);
  });
}

ncclResult_t ncclReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                        ncclRedOp_t /*op*/, int root, ncclComm_t comm, hipStream_t stream) {
  const int bytes = bytes_of(count, type);
  return enqueue(comm, stream, bytes, [=] {
    const Bytes total = sum(comm, source, count, type);
    if (comm->rank == root) std::memcpy(target, total.data(), bytes);
  });
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream) {
  const int bytes = bytes_of(count, type);
  return enqueue(comm, stream, bytes,
                 [=] { std::ranges::copy(gather(comm, source, bytes), static_cast<std::byte*>(target)); });
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, hipStream_t stream) {
  const int bytes = bytes_of(count, type);
  return enqueue(comm, stream, bytes, [=] {
    if (comm->rank == root) std::memmove(target, source, bytes);
    MPI_Bcast(target, bytes, MPI_BYTE, root, MPI_COMM_WORLD);
  });
}

constexpr int kTag = 1;  // Tonic's heartbeats have 0.

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      hipStream_t stream) {
  const int bytes = bytes_of(count, type);
  return enqueue(comm, group_stream = stream, bytes, [=] {
    MPI_Isend(source, bytes, MPI_BYTE, peer, kTag, MPI_COMM_WORLD, &started.emplace_back());
  });
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      hipStream_t stream) {
  const int bytes = bytes_of(count, type);
  return enqueue(comm, group_stream = stream, bytes, [=] {
    MPI_Irecv(target, bytes, MPI_BYTE, peer, kTag, MPI_COMM_WORLD, &started.emplace_back());
  });
}
