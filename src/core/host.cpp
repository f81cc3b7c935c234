#include "core/host.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>
#include <string>

#include <sched.h>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

// The number that follows `key` in a file of the kernel's, or its first word if there is no key.
std::optional<int64_t> read_number(const std::string& path, const std::string& key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

int usable_cores() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<int64_t> cores;  // Each known by its first hardware thread.
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto siblings = fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    cores.insert(read_number(siblings).value_or(cpu));
  }
  auto count = static_cast<int64_t>(cores.size());
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    count = std::min(count, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

int64_t available_host_bytes() {
  const auto available_kib = read_number("/proc/meminfo", "MemAvailable:");
  require(available_kib.has_value(), "cannot read MemAvailable from /proc/meminfo");
  int64_t bytes = *available_kib * 1024;
  if (const auto limit = read_number("/sys/fs/cgroup/memory.max")) {
    bytes = std::min(bytes, *limit - read_number("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  }
  return bytes;
}

}  // namespace tonic
