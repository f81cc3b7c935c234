#include "hub/block_cache.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include <unistd.h>

#include "core/error.h"

namespace tonic {

namespace fs = std::filesystem;

std::optional<std::string> BlockCache::find(const std::string& name) const try {
  std::error_code read_only;
  fs::last_write_time(folder_ / name, fs::file_time_type::clock::now(), read_only);
  return std::string(MappedFile(folder_ / name).bytes());
} catch (const Error&) {
  return std::nullopt;
}

void BlockCache::add(const std::string& name, std::string_view bytes) const {
  if (std::ssize(bytes) > capacity_) return;
  const Path aside = folder_ / fmt::format("{}.{}.incomplete", name, gettid());
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  try {
    write_file(aside, bytes);
    fs::rename(aside, folder_ / name);
    trim();
  } catch (const std::runtime_error&) {
    fs::remove(aside, ignored);
  }
}

void BlockCache::trim() const {
  std::vector<std::tuple<fs::file_time_type, int64_t, Path>> blocks;
  std::error_code gone;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const auto size = static_cast<int64_t>(entry.file_size(gone));
    if (!gone) blocks.emplace_back(entry.last_write_time(gone), size, entry.path());
  }
  std::ranges::sort(blocks, std::greater());
  int64_t total = 0;
  for (const auto& [used, size, path] : blocks) {
    total += size;
    if (total > capacity_) fs::remove(path, gone);
  }
}

}  // namespace tonic
