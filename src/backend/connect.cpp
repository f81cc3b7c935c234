#include "backend/connect.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include <sched.h>
#include <unistd.h>

#include "backend/gpu/nccl.h"
#include "backend/gpu/open_gpu.h"
#include "backend/open.h"
#include "core/error.h"
#include "core/host.h"
#include "parallel/mpi_communicator.h"

namespace tonic {
namespace {

#if defined(TONIC_WITH_CUDA) || defined(TONIC_WITH_HIP)
constexpr bool kHasGpus = true;
#else
constexpr bool kHasGpus = false;
#endif

// Some hardware: a machine, and within it a set of cores or a GPU.
struct Place {
  std::array<char, 256> machine{};
  std::array<char, sizeof(cpu_set_t)> within{};

  bool operator==(const Place&) const = default;
};

Place this_machine() {
  Place place;
  gethostname(place.machine.data(), place.machine.size());
  return place;
}

Place cores_in_use() {
  Place place = this_machine();
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  place.within = std::bit_cast<decltype(place.within)>(cores);
  return place;
}

Place memory_of([[maybe_unused]] const Backend& backend) {
  Place place = this_machine();
  if constexpr (kHasGpus) {
    if (!backend.info().is_host) std::ranges::copy(gpu_bus_address(), place.within.begin());
  }
  return place;
}

// How many ranks are at this one's place: in all, or of those below a rank.
int count_at(const Ranks& ranks, const Place& place, int below = Ranks::kMost) {
  const std::vector<Place> places = ranks.gather(place);
  return static_cast<int>(std::count(places.begin(), places.begin() + std::min(below, ranks.size()), place));
}

bool on_any_rank(const Ranks& ranks, bool own) { return std::ranges::max(ranks.gather(int{own})) != 0; }

// NCCL wants a collective captured on every rank or on none.
void settle_graphs([[maybe_unused]] const Ranks& ranks, [[maybe_unused]] Backend& backend,
                   [[maybe_unused]] bool eager) {
  if constexpr (kHasGpus) {
    if (!backend.info().is_host && on_any_rank(ranks, eager || !uses_graphs(backend))) forgo_graphs(backend);
  }
}

}  // namespace

void set_collectives_environment() {
  // Sums within an NVSwitch need not repeat (NVIDIA/nccl issue 1497), so a resumed run would lose its bits.
  setenv("NCCL_ALGO", "^NVLS,NVLSTree", /*replace=*/0);
  // RCCL needs this on gfx942 with older firmware or runtimes. ROCm reads it as it starts.
  setenv("HSA_NO_SCRATCH_RECLAIM", "1", /*replace=*/0);
}

RankDevice open_rank_device(const Ranks& ranks, std::string_view device, int threads,
                            std::string_view collectives, bool eager) {
  if (ranks.size() == 1 && collectives == "auto") {
    RankDevice alone{open_backend(device, threads)};
    settle_graphs(ranks, *alone.backend, eager);
    return alone;
  }

  [[maybe_unused]] const int local_rank = count_at(ranks, this_machine(), ranks.rank());
  const int own_cores = std::max(usable_cores() / count_at(ranks, cores_in_use()), 1);
  if constexpr (kHasGpus) {
    if (device != "cpu" && device != "reference") select_gpu(local_rank);
  }
  RankDevice opened{open_backend(device, threads > 0 ? threads : own_cores)};
  Backend& backend = *opened.backend;
  opened.sharers = count_at(ranks, memory_of(backend));

  const bool is_host = backend.info().is_host;
  require(on_any_rank(ranks, is_host) != on_any_rank(ranks, !is_host),
          "some ranks have a GPU and others none: choose with --device");
  settle_graphs(ranks, backend, eager);
  const bool suits_nccl = !is_host && std::ranges::max(ranks.gather(opened.sharers)) == 1;
  require(suits_nccl || collectives != "nccl", "--collectives nccl needs a GPU for each rank");
  if (collectives == "mpi" || !suits_nccl) {
    opened.communicator = open_mpi_communicator(backend, ranks);
    opened.collectives = "MPI";
  } else if constexpr (kHasGpus) {
    opened.communicator = gpu::open_nccl(
        backend, {.rank = ranks.rank(),
                  .size = ranks.size(),
                  .leaders_id = [&](const gpu::NcclId& id) { return ranks.gather(id).front(); },
                  .on_any_rank = [&](bool own) { return on_any_rank(ranks, own); },
                  .end_job = [&](const std::string& cause) { ranks.abort(cause); }});
    opened.collectives = backend.info().kind == "hip" ? "RCCL" : "NCCL";
  }
  return opened;
}

}  // namespace tonic
