#include "core/cgroups.h"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <sstream>

#include "core/sizes.h"

namespace tonic {
namespace {

bool lists(const std::string& commas, const std::string& name) {
  return ("," + commas + ",").find("," + name + ",") != std::string::npos;
}

// The process's group in the hierarchy that has this controller. Version 2's hierarchy names none.
std::optional<Path> own_group(const Path& process, const std::string& controller) {
  std::ifstream file(process / "cgroup");
  for (std::string id, controllers, group;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    if (lists(controllers, controller)) return group;
  }
  return std::nullopt;
}

// The folders of the process's groups, and of those above them as far as they are mounted. A line of
// mountinfo is: ID PARENT DEVICE ROOT FOLDER ... - TYPE SOURCE OPTIONS. In a container, ROOT is often the
// group itself.
std::vector<Path> groups_of(const Path& process, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream mounts(process / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(" - cgroup") == std::string::npos) continue;
    std::istringstream stream(line);
    const std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
    const bool is_unified = line.find(" - cgroup2 ") != std::string::npos;
    if (words.size() < 5 || !(is_unified || lists(words.back(), controller))) continue;
    const std::optional<Path> group = own_group(process, is_unified ? "" : controller);
    if (!group) continue;
    folders.emplace_back(words[4]);
    for (const Path& name : group->lexically_relative(words[3])) {
      if (name == "." || name == "..") break;
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

void tighten(std::optional<int64_t>& limit, int64_t value) { limit = std::min(limit.value_or(value), value); }

}  // namespace

Cgroups::Cgroups(const Path& process)
    : memory_groups_(groups_of(process, "memory")), cpu_groups_(groups_of(process, "cpu")) {}

std::optional<int64_t> Cgroups::free_bytes() const {
  std::optional<int64_t> bytes;
  for (const Path& group : memory_groups_) {
    const auto stat = [&](const char* key) { return read_kernel_number(group / "memory.stat", key); };
    const int64_t used = stat("total_rss") ? stat("total_rss").value_or(0) + stat("total_shmem").value_or(0)
                                           : stat("anon").value_or(0) + stat("shmem").value_or(0);
    for (const std::optional<int64_t>& limit :
         {read_kernel_number(group / "memory.max"), read_kernel_number(group / "memory.high"),
          read_kernel_number(group / "memory.limit_in_bytes"), stat("hierarchical_memory_limit")}) {
      if (limit) tighten(bytes, std::max<int64_t>(*limit - used, 0));
    }
  }
  return bytes;
}

std::optional<int64_t> Cgroups::cores() const {
  std::optional<int64_t> count;
  for (const Path& group : cpu_groups_) {
    int64_t quota = read_kernel_number(group / "cpu.cfs_quota_us").value_or(0);
    int64_t period = read_kernel_number(group / "cpu.cfs_period_us").value_or(0);
    std::ifstream(group / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) tighten(count, ceil_div(quota, period));
  }
  return count;
}

std::optional<int64_t> read_kernel_number(const Path& file, const std::string& key) {
  std::ifstream stream(file);
  for (std::string word; word != key && stream >> word;) {
  }
  int64_t number = 0;
  return stream >> number ? std::optional(number) : std::nullopt;
}

}  // namespace tonic
