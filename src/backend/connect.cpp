#include "backend/connect.h"

#include <algorithm>
#include <array>
#include <bit>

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

}  // namespace

RankDevice open_rank_device(const Ranks& ranks, std::string_view device, int threads,
                            std::string_view collectives) {
  if (ranks.size() == 1 && collectives == "auto") return {open_backend(device, threads)};

  [[maybe_unused]] const int local_rank = count_at(ranks, this_machine(), ranks.rank());
  const int own_cores = std::max(usable_cores() / count_at(ranks, cores_in_use()), 1);
  if constexpr (kHasGpus) {
    if (device != "cpu" && device != "reference") select_gpu(local_rank);
  }
  RankDevice opened{open_backend(device, threads > 0 ? threads : own_cores)};
  Backend& backend = *opened.backend;
  opened.sharers = count_at(ranks, memory_of(backend));

  const bool is_host = backend.info().is_host;
  require(std::ranges::count(ranks.gather(int{is_host}), int{is_host}) == ranks.size(),
          "some ranks have a GPU and others none: choose with --device");
  const bool suits_nccl = !is_host && std::ranges::max(ranks.gather(opened.sharers)) == 1;
  require(suits_nccl || collectives != "nccl", "--collectives nccl needs a GPU for each rank");
  if (collectives == "mpi" || !suits_nccl) {
    opened.communicator = open_mpi_communicator(backend, ranks);
    opened.collectives = "MPI";
  } else if constexpr (kHasGpus) {
    opened.communicator = gpu::open_nccl(backend, ranks.rank(), ranks.size(),
                                         [&](const gpu::NcclId& id) { return ranks.gather(id).front(); });
    opened.collectives = backend.info().kind == "hip" ? "RCCL" : "NCCL";
  }
  return opened;
}

}  // namespace tonic
