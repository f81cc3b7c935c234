#include "server/http/log.h"

#include <cstdio>
#include <ctime>

#include <fmt/chrono.h>
#include <poll.h>
#include <unistd.h>

namespace tonic {
namespace {

// A pipe that nobody reads would stop every connection, so a line that it has no room for is dropped.
void log_line(std::string_view text) {
  pollfd log{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&log, 1, 0) != 1) return;
  std::fputs(fmt::format("{:%FT%TZ} {}\n", fmt::gmtime(std::time(nullptr)), text).c_str(), stderr);
}

}  // namespace

void log_request(std::string_view route, int status, Seconds duration) {
  log_line(fmt::format("{} {} in {:.3f} s", route, status, duration.count()));
}

void log_activity(const EngineCounters& before, const EngineCounters& now, Seconds interval) {
  if (now.steps == before.steps) return;
  log_line(fmt::format(
      "{:.1f} prompt and {:.1f} generated tokens/s, {} running, {} waiting, KV cache {:.0f}% full",
      (now.prompt_tokens - before.prompt_tokens) / interval.count(),
      (now.generated_tokens - before.generated_tokens) / interval.count(), now.running, now.waiting,
      100.0 * now.used_pages / now.total_pages));
}

}  // namespace tonic
