#include "device_flags.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/sizes.h"
#include "parallel/launcher.h"

namespace tonic {

std::unique_ptr<Backend> open_device(const DeviceFlags& flags) { return open_device(flags, Ranks()).backend; }

RankDevice open_device(const DeviceFlags& flags, const Ranks& ranks) {
  RankDevice opened =
      open_rank_device(ranks, flags.device, flags.threads, flags.collectives, flags.enforce_eager);
  const DeviceInfo& info = opened.backend->info();
  std::string line = fmt::format("Device: {} ({})", info.kind, info.description);
  if (opened.communicator) {
    line += fmt::format(" for {}, joined by {}",
                        ranks.size() == 1 ? "1 rank" : fmt::format("each of {} ranks", ranks.size()),
                        opened.collectives);
    if (!info.is_host && opened.sharers > 1) line += fmt::format(" because {} share a GPU", opened.sharers);
  }
  if (ranks.leads()) fmt::print(stderr, "{}\n", line);
  return opened;
}

int run_on_ranks(const DeviceFlags& flags, const std::function<int(const Ranks&)>& body) {
  const int launched = Ranks::launched();
  const int wanted = flags.ranks > 0 ? flags.ranks : std::max(launched, 1);
  if (wanted > 1 || flags.collectives == "nccl") set_collectives_environment();
  if (wanted == 1 && flags.collectives != "mpi") return body(Ranks());
  if (launched < std::min(wanted, 2)) std::exit(launch_ranks(wanted));
  return Ranks::join(std::chrono::seconds(flags.rank_timeout_s), [&](const Ranks& ranks) {
    require(ranks.size() == wanted, "{} ranks were started, but the command asks for {}", ranks.size(),
            wanted);
    return body(ranks);
  });
}

void require_memory(const Backend& backend, int64_t bytes, std::string_view purpose) {
  const int64_t free = backend.free_bytes();
  require(bytes <= free, "{} needs {} of memory, but the {} device has {} free", purpose, format_bytes(bytes),
          backend.info().kind, format_bytes(free));
}

}  // namespace tonic
