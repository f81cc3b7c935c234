#include <algorithm>
#include <cstdlib>

#include "commands.h"
#include "core/error.h"
#include "parallel/launcher.h"

namespace tonic {

int run_on_ranks(const DeviceOptions& flags, const std::function<int(const Ranks&)>& body) {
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

}  // namespace tonic
