#include "core/host.h"

#include <algorithm>
#include <limits>
#include <set>

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sched.h>
#include <sys/resource.h>

#include "core/cgroups.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// What is left of a limit such as `ulimit -v`, whose use /proc/self/status gives under `key`.
int64_t left_of_rlimit(int resource, const char* key) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= kUnlimited) return kUnlimited;
  const int64_t used = read_kernel_number("/proc/self/status", key).value_or(0) * 1024;
  return std::max<int64_t>(static_cast<int64_t>(limit.rlim_cur) - used, 0);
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
    cores.insert(read_kernel_number(siblings).value_or(cpu));
  }
  static const int64_t quota = Cgroups().cores().value_or(kUnlimited);
  return static_cast<int>(std::clamp<int64_t>(std::ssize(cores), 1, quota));
}

int64_t available_host_bytes() {
  const auto available_kib = read_kernel_number("/proc/meminfo", "MemAvailable:");
  require(available_kib.has_value(), "cannot read MemAvailable from /proc/meminfo");
  return std::min({*available_kib * 1024, Cgroups().free_bytes().value_or(kUnlimited),
                   available_address_bytes(), left_of_rlimit(RLIMIT_DATA, "VmData:")});
}

int64_t available_address_bytes() { return left_of_rlimit(RLIMIT_AS, "VmSize:"); }

void conserve_address_space() {
  if (available_address_bytes() != kUnlimited) mallopt(M_ARENA_MAX, 1);
}

std::filesystem::path own_binary() {
  Dl_info symbol;
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_binary), &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  const bool is_library = object != nullptr && object->l_name[0] != '\0';
  return std::filesystem::canonical(is_library ? object->l_name : "/proc/self/exe");
}

}  // namespace tonic
