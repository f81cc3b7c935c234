#include "runtime/device.h"

#include "runtime/device_check.h"

namespace tonic {

std::unique_ptr<Backend> open_device(const DeviceOptions& options) {
  return open_device(options, Ranks()).backend;
}

RankDevice open_device(const DeviceOptions& options, const Ranks& ranks) {
  RankDevice opened =
      open_rank_device(ranks, options.device, options.threads, options.collectives, options.enforce_eager);
  apply_verdict(*opened.backend, /*announces=*/ranks.leads());
  const DeviceInfo& info = opened.backend->info();
  std::string line = fmt::format("Device: {} ({})", info.kind, info.description);
  if (opened.communicator) {
    line += fmt::format(" for {}, joined by {}",
                        ranks.size() == 1 ? "1 rank" : fmt::format("each of {} ranks", ranks.size()),
                        opened.collectives);
    if (!info.is_host && opened.sharers > 1) line += fmt::format(" because {} share a GPU", opened.sharers);
  }
  if (ranks.leads() && options.announces) {
    fmt::print(stderr, "{}\n", line);
    opened.backend->warn_of_slow_attention();
  }
  return opened;
}

}  // namespace tonic
