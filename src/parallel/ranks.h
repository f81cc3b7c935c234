#pragma once

// The processes of a job, and what their hosts say to one another. Rank 0 leads: it alone reads data, takes
// requests, heeds signals and writes files. The others follow its orders.

#include <chrono>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "parallel/parcel.h"

namespace tonic {

struct Mpi;
class Watchdog;

// Every rank makes the same calls in the same order, from one thread at a time. A rank that has long to wait
// sleeps.
class Ranks {
 public:
  static constexpr int kMost = 4096;

  // A process on its own, which needs no MPI.
  Ranks() = default;

  // How many processes mpirun or srun started along with this one. Zero if neither did.
  static int launched();

  // Runs `body` as one of those, and returns its exit status. If it throws, the whole job ends. So
  // it does if a rank hangs for `timeout`.
  static int join(std::chrono::seconds timeout, const std::function<int(const Ranks&)>& body);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool leads() const { return rank_ == 0; }

  // Returns the leader's parcel.
  Parcel broadcast(Parcel parcel = {}) const;

  // Returns this rank's own of the leader's parcels, of which there is one for each rank.
  Parcel scatter(std::vector<Parcel> parcels = {}) const;

  // Lays all ranks' bytes end to end at the leader's `all`.
  void concatenate(std::span<const std::byte> own, void* all) const;

  // Every rank's value.
  template <PlainData T>
  std::vector<T> gather(const T& own) const {
    std::vector<T> all(size_, own);
    if (size_ > 1) gather_bytes(&own, sizeof(T), all.data());
    return all;
  }

  // Tells the watchdog of an exchange that went round this class.
  void note_progress() const;

  // Ends the whole job with a message. Any thread may call it.
  [[noreturn]] void abort(std::string_view cause) const;

 private:
  explicit Ranks(const Mpi& mpi);

  void gather_bytes(const void* own, int bytes, void* all) const;

  const Mpi* mpi_ = nullptr;
  Watchdog* watchdog_ = nullptr;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace tonic
