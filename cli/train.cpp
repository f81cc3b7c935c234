#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <csignal>
#include <cstdio>

#include <fmt/core.h>
#include <unistd.h>

#include "commands.h"
#include "core/console.h"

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

// Once it listens, the first SIGINT or SIGTERM is noted instead of ending the process. A second of the same
// kind ends it as usual. SIGHUP is noted however often it comes, since the kernel and the shell each send
// one, unless it is being ignored, as under nohup. SIGPIPE is ignored, since Ctrl-C also ends whatever
// standard error is piped into.
class StopSignals final : public StopRequests {
 public:
  void start_listening() override {
    struct sigaction action {};
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART | SA_RESETHAND;
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
    action.sa_flags = SA_RESTART;
    if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
    std::signal(SIGPIPE, SIG_IGN);
  }

  int received() const override { return received_signal; }
};

void print_outcome(const TrainingOutcome& outcome) {
  const RunState& state = outcome.state;
  print_line(fmt::format("Trained {} steps: {}", state.step, (outcome.folder / "latest").string()));
  if (state.held_out_reward && state.initial_reward) {
    print_line(fmt::format("Held-out reward {:.3f}, from {:.3f} before the first step",
                           *state.held_out_reward, *state.initial_reward));
  }
  if (state.held_out_loss && state.initial_loss) {
    print_line(fmt::format("Held-out loss {:.3f} nats, from {:.3f} before the first step",
                           *state.held_out_loss, *state.initial_loss));
  } else if (state.held_out_loss) {
    print_line(fmt::format("Held-out loss {:.3f} nats, against a unigram entropy of {:.3f}",
                           *state.held_out_loss, outcome.unigram_entropy));
  }
  if (state.best_step > 0 && state.best_step < state.step) {
    print_line(fmt::format("It was lowest, at {:.3f}, after step {}: {}", state.best_loss, state.best_step,
                           (outcome.folder / "best").string()));
  }
}

}  // namespace

int run_train(const TrainOptions& options) {
  return run_on_ranks(options.device, [&](const Ranks& ranks) {
    StopSignals signals;
    const std::optional<TrainingOutcome> outcome = train(options, ranks, signals);
    if (!outcome) return 0;
    if (outcome->stop_signal == 0) {
      print_outcome(*outcome);
      return 0;
    }
    // Unlike fmt::print, this does not throw if the terminal has gone.
    std::fprintf(stderr, "Stopped and saved after step %" PRId64 ". The same command resumes the run.\n",
                 outcome->state.step);
    return 128 + outcome->stop_signal;
  });
}

}  // namespace tonic
