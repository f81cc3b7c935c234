#include "train/stop_signals.h"

#include <atomic>
#include <cerrno>
#include <string_view>

#include <unistd.h>

namespace tonic {
namespace {

std::atomic<int> received_signal = 0;

// A step may take a minute, and without an answer the user would try again and lose it.
void note_signal(int signal) {
  constexpr std::string_view kAnswer = "\nSaving after this step. A second signal ends the run unsaved.\n";
  const int interrupted_errno = errno;
  received_signal = signal;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kAnswer.data(), kAnswer.size());
  errno = interrupted_errno;
}

}  // namespace

StopSignals::StopSignals() {
  received_signal = 0;
  struct sigaction action {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  sigaction(SIGINT, &action, &earlier_interrupt_);
  sigaction(SIGTERM, &action, &earlier_terminate_);
  action.sa_flags = SA_RESTART;
  sigaction(SIGHUP, nullptr, &earlier_hangup_);
  if (earlier_hangup_.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  struct sigaction ignore {};
  ignore.sa_handler = SIG_IGN;
  sigaction(SIGPIPE, &ignore, &earlier_pipe_);
}

StopSignals::~StopSignals() {
  sigaction(SIGINT, &earlier_interrupt_, nullptr);
  sigaction(SIGTERM, &earlier_terminate_, nullptr);
  sigaction(SIGHUP, &earlier_hangup_, nullptr);
  sigaction(SIGPIPE, &earlier_pipe_, nullptr);
}

int StopSignals::received() const { return received_signal; }

}  // namespace tonic
