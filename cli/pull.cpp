#include "pull.h"

#include <chrono>

#include <fmt/core.h>
#include <unistd.h>

#include "core/sizes.h"
#include "hub/hub.h"
#include "output.h"

namespace tonic {

Path pull_with_progress(const std::string& repo, Needs needs) {
  using namespace std::chrono_literals;
  const bool is_terminal = isatty(STDERR_FILENO) != 0;
  std::chrono::steady_clock::time_point next_report;
  const auto report = [&](const std::string& file, int64_t done, int64_t total) {
    const auto now = std::chrono::steady_clock::now();
    if (done < total && now < next_report) return;
    next_report = now + (is_terminal ? 100ms : 10s);
    fmt::print(stderr, "{}Downloading {}: {} of {}{}", is_terminal ? "\033[K" : "", file, format_bytes(done),
               format_bytes(total), is_terminal && done < total ? '\r' : '\n');
  };
  return pull_model(repo, {.weights = needs == Needs::everything, .progress = report});
}

void run_pull(const PullCommandOptions& options) {
  print_line(pull_with_progress(options.repo, Needs::everything).string());
}

}  // namespace tonic
