#pragma once

#include <csignal>

namespace tonic {

// While it lives, the first SIGINT or SIGTERM is noted instead of ending the process. A second of the same
// kind ends it as usual. SIGHUP is noted however often it comes, since the kernel and the shell each send
// one, unless it is being ignored, as under nohup. SIGPIPE is ignored, since Ctrl-C also ends whatever
// standard error is piped into.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  ~StopSignals();

  // The signal's number, or zero.
  int received() const;

 private:
  struct sigaction earlier_interrupt_ {};
  struct sigaction earlier_terminate_ {};
  struct sigaction earlier_hangup_ {};
  struct sigaction earlier_pipe_ {};
};

}  // namespace tonic
