#include "parallel/ranks.h"

#include <chrono>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <thread>

#include <unistd.h>

#include "core/sizes.h"
#include "parallel/launcher.h"
#include "parallel/mpi.h"
#include "parallel/watchdog.h"

namespace tonic {
namespace {

using namespace std::chrono_literals;

int parcel_size(size_t bytes) {
  require(bytes <= INT_MAX, "a message of {} between ranks is past MPI's limit", format_bytes(bytes));
  return static_cast<int>(bytes);
}

std::vector<int> offsets_of(const std::vector<int>& sizes) {
  std::vector<int> offsets(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), 0);
  return offsets;
}

// MPI's own wait would keep a core busy for as long as a server is idle. This one adds at most a sixteenth to
// the time, and at most a millisecond.
void wait_for(const Mpi& mpi, MPI_Request request) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  for (int done = 0; mpi.Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > 2ms) std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 1ms));
  }
}

// The leader decides when to stop, and needs the others until it has. mpirun kills its ranks a second after a
// SIGINT or a SIGTERM, so SIGUSR1 stands for them.
void route_signals(bool leads) {
  if (leads) {
    std::signal(SIGUSR1, [](int) { kill(getpid(), SIGTERM); });
    introduce_leader();
    return;
  }
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1}) std::signal(signal, SIG_IGN);
}

}  // namespace

int Ranks::launched() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    if (const char* size = std::getenv(name)) return static_cast<int>(std::strtol(size, nullptr, 10));
  }
  return 0;
}

Ranks::Ranks(const Mpi& mpi) : mpi_(&mpi) {
  int granted = 0;
  mpi.Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted);
  mpi.Comm_rank(mpi.world, &rank_);
  mpi.Comm_size(mpi.world, &size_);
  require(granted == MPI_THREAD_MULTIPLE, "this build of Open MPI does not support threads");
  require(size_ == launched(),
          "{} processes were started, but Open MPI finds {}: start them with its own mpirun, or with "
          "srun --mpi=pmix",
          launched(), size_);
  route_signals(leads());
}

int Ranks::join(std::chrono::seconds timeout, const std::function<int(const Ranks&)>& body) {
  Ranks ranks(Mpi::library());
  try {
    int status = 0;
    {
      Watchdog watchdog(*ranks.mpi_, ranks.rank_, ranks.size_, timeout,
                        [&](const std::string& cause) { ranks.abort(cause); });
      ranks.watchdog_ = &watchdog;
      status = body(ranks);
      // The heartbeats go on until the leader has finished, and then until the others have.
      ranks.broadcast();
      ranks.gather(status);
    }
    ranks.mpi_->Finalize();
    return status;
  } catch (const std::bad_alloc&) {
    ranks.abort("out of memory");
  } catch (const std::exception& error) {
    ranks.abort(error.what());
  }
}

// Most errors strike every rank alike. The followers hold theirs back, so that the user reads just one.
void Ranks::abort(std::string_view cause) const {
  if (!leads()) std::this_thread::sleep_for(2s + std::min(rank_, 16) * 200ms);
  fmt::print(stderr, "tonic: {}{}\n", leads() ? "" : fmt::format("rank {}: ", rank_), cause);
  if (mpi_ == nullptr) std::_Exit(EXIT_FAILURE);
  mpi_->Abort(mpi_->world, kExplainedStatus);
  std::_Exit(kExplainedStatus);
}

void Ranks::note_progress() const {
  if (watchdog_ != nullptr) watchdog_->note_progress();
}

void Ranks::gather_bytes(const void* own, int bytes, void* all) const {
  MPI_Request request = nullptr;
  mpi_->Iallgather(own, bytes, mpi_->u8, all, bytes, mpi_->u8, mpi_->world, &request);
  wait_for(*mpi_, request);
  note_progress();
}

Parcel Ranks::broadcast(Parcel parcel) const {
  if (size_ == 1) return parcel;
  int bytes = parcel_size(parcel.bytes().size());
  MPI_Request request = nullptr;
  mpi_->Ibcast(&bytes, 1, mpi_->i32, 0, mpi_->world, &request);
  watchdog_->set_idle(true);
  wait_for(*mpi_, request);
  watchdog_->set_idle(false);
  note_progress();
  parcel.bytes().resize(bytes);
  mpi_->Bcast(parcel.bytes().data(), bytes, mpi_->u8, 0, mpi_->world);
  return parcel;
}

Parcel Ranks::scatter(std::vector<Parcel> parcels) const {
  if (size_ == 1) return std::move(parcels.front());
  std::vector<std::byte> all;
  std::vector<int> sizes;
  for (Parcel& parcel : parcels) {
    all.insert(all.end(), parcel.bytes().begin(), parcel.bytes().end());
    parcel_size(all.size());
    sizes.push_back(static_cast<int>(parcel.bytes().size()));
  }
  broadcast(Parcel::of(sizes)).read(sizes);

  Parcel own;
  own.bytes().resize(sizes[rank_]);
  mpi_->Scatterv(all.data(), sizes.data(), offsets_of(sizes).data(), mpi_->u8, own.bytes().data(),
                 sizes[rank_], mpi_->u8, 0, mpi_->world);
  return own;
}

void Ranks::concatenate(std::span<const std::byte> own, void* all) const {
  if (size_ == 1) {
    std::ranges::copy(own, static_cast<std::byte*>(all));
    return;
  }
  const std::vector<int> sizes = gather(parcel_size(own.size()));
  mpi_->Gatherv(own.data(), sizes[rank_], mpi_->u8, all, sizes.data(), offsets_of(sizes).data(), mpi_->u8, 0,
                mpi_->world);
}

}  // namespace tonic
