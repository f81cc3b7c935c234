#include "core/console.h"

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <system_error>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {

void print_line(std::string_view line) {
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fputc('\n', stdout);
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  const int cause = errno;
  fail("cannot write to standard output: {}", std::generic_category().message(cause));
}

void print_json(const Json& value) { print_line(value.dump(-1, ' ', false, Json::error_handler_t::replace)); }

std::function<void(const std::string&, int64_t, int64_t)> transfer_progress(const char* verb) {
  using namespace std::chrono_literals;
  return
      [verb, is_terminal = isatty(STDERR_FILENO) != 0, next_report = std::chrono::steady_clock::time_point()](
          const std::string& file, int64_t done, int64_t total) mutable {
        const auto now = std::chrono::steady_clock::now();
        if (done < total && now < next_report) return;
        next_report = now + (is_terminal ? 100ms : 10s);
        fmt::print(stderr, "{}{} {}: {} of {}{}", is_terminal ? "\033[K" : "", verb, file, format_bytes(done),
                   format_bytes(total), is_terminal && done < total ? '\r' : '\n');
      };
}

}  // namespace tonic
