#include "stop_signals.h"

#include <atomic>
#include <cerrno>
#include <csignal>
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

void StopSignals::start_listening() {
  struct sigaction action {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  action.sa_flags = SA_RESTART;
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
}

int StopSignals::received() const { return received_signal; }

}  // namespace tonic
