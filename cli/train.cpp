#include <cinttypes>
#include <cstdio>

#include <fmt/core.h>

#include "commands.h"
#include "core/console.h"
#include "ranks.h"
#include "stop_signals.h"

namespace tonic {
namespace {

void print_outcome(const TrainingOutcome& outcome) {
  const RunState& state = outcome.state;
  print_line(fmt::format("Trained {} steps: {}", state.step, (outcome.folder / "latest").string()));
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
