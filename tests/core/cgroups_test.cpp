#include "core/cgroups.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "support/scratch_folder.h"

namespace tonic {
namespace {

// A process's files and its groups', as the kernel writes them.
class CgroupFiles : public ::testing::Test {
 protected:
  void put(const std::string& name, std::string_view text) const {
    create_directories((folder_ / name).parent_path());
    write_file(folder_ / name, text);
  }

  std::string mount(std::string_view root, const char* name, std::string_view tail) const {
    return fmt::format("31 24 0:27 {} {} rw,nosuid shared:9 - {}\n", root, (folder_ / name).string(), tail);
  }

  Cgroups read() const { return Cgroups(folder_ / "self"); }

 private:
  ScratchFolder folder_;
};

TEST_F(CgroupFiles, WithoutGroupsThereIsNoLimit) {
  EXPECT_EQ(read().free_bytes(), std::nullopt);
  EXPECT_EQ(read().cores(), std::nullopt);
}

TEST_F(CgroupFiles, TheTightestOfNestedGroupsCountsInVersion2) {
  put("self/cgroup", "0::/job:7/step\n");
  put("self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mount("/", "v2", "cgroup2 cgroup2 rw"));
  put("v2/other/memory.max", "1\n");
  put("v2/job:7/memory.max", "9000\n");
  put("v2/job:7/memory.stat", "anon 2000\nfile 6000\nshmem 500\n");
  put("v2/job:7/cpu.max", "250000 100000\n");
  put("v2/job:7/step/memory.max", "max\n");
  put("v2/job:7/step/memory.stat", "anon 1000\nfile 0\nshmem 0\n");
  put("v2/job:7/step/cpu.max", "max 100000\n");
  EXPECT_EQ(read().free_bytes(), 6500);
  EXPECT_EQ(read().cores(), 3);
  put("v2/job:7/step/memory.high", "4000\n");
  EXPECT_EQ(read().free_bytes(), 3000);
}

TEST_F(CgroupFiles, Version1HasAHierarchyForEachController) {
  put("self/cgroup", "5:cpuset:/\n4:memory:/batch/mine\n2:cpu,cpuacct:/quota\n0::/\n");
  put("self/mountinfo", mount("/", "set", "cgroup cgroup rw,cpuset") +
                            mount("/", "v2", "cgroup2 cgroup2 rw") +
                            mount("/", "memory", "cgroup cgroup rw,memory") +
                            mount("/", "cpu", "cgroup cgroup rw,cpu,cpuacct"));
  put("memory/memory.limit_in_bytes", "9223372036854771712\n");
  put("memory/batch/mine/memory.limit_in_bytes", "8000\n");
  put("memory/batch/mine/memory.stat", "cache 5000\nrss 10\ntotal_rss 1000\ntotal_shmem 200\n");
  put("cpu/cpu.cfs_quota_us", "-1\n");
  put("cpu/cpu.cfs_period_us", "100000\n");
  put("cpu/quota/cpu.cfs_quota_us", "200000\n");
  put("cpu/quota/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(read().free_bytes(), 6800);
  EXPECT_EQ(read().cores(), 2);
}

TEST_F(CgroupFiles, AContainerSeesItsOwnGroupAsTheRoot) {
  put("self/cgroup", "4:memory:/pods/web\n");
  put("self/mountinfo", mount("/pods/web", "memory", "cgroup cgroup rw,memory"));
  put("memory/memory.limit_in_bytes", "9223372036854771712\n");
  put("memory/memory.stat", "hierarchical_memory_limit 5000\ntotal_rss 1000\n");
  EXPECT_EQ(read().free_bytes(), 4000);
}

}  // namespace
}  // namespace tonic
