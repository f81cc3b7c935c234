#pragma once

#include "train/run/training_run.h"

namespace tonic {

// Once it listens, the first SIGINT or SIGTERM is noted instead of ending the process. A second of the same
// kind ends it as usual. SIGHUP is noted however often it comes, since the kernel and the shell each send
// one, unless it is being ignored, as under nohup. SIGPIPE is ignored, since Ctrl-C also ends whatever
// standard error is piped into.
class StopSignals final : public StopRequests {
 public:
  void start_listening() override;
  int received() const override;
};

}  // namespace tonic
