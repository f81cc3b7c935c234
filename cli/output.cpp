#include "output.h"

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <system_error>

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {

void print_line(std::string_view line) {
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fputc('\n', stdout);
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  const int cause = errno;
  fail("cannot write to standard output: {}", std::generic_category().message(cause));
}

void print_json(const Json& value) { print_line(value.dump(-1, ' ', false, Json::error_handler_t::replace)); }

double rounded(double value) { return std::round(value * 1e3) / 1e3; }

}  // namespace tonic
