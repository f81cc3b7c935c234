#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "hub/block_cache.h"
#include "hub/hub.h"
#include "hub/repo_cache.h"

namespace tonic {

class RemoteRepo;

// A folder of a data set on the Hub, held at one commit. Its files are never downloaded whole: they are read
// in blocks, of which the most recent stay on disk.
class HubDataset {
 public:
  // `repo_id` is OWNER/NAME[@REVISION], and `folder` is empty for the top. If the Hub cannot be reached or
  // denies access, an earlier listing serves, with a warning.
  HubDataset(const std::string& repo_id, const std::string& folder, int64_t cache_bytes,
             HubSettings settings = HubSettings::from_environment());

  const std::string& commit() const { return commit_; }

  // All below the folder, named from the top.
  const std::vector<RepoFile>& files() const { return files_; }

  // One thread's view of a file. The data set must outlive it.
  class Reader {
   public:
    Reader(const HubDataset& dataset, RepoFile file, std::stop_token stop);
    ~Reader();

    // Fills `out`, which must end within the file.
    void read(int64_t offset, std::span<char> out);

   private:
    std::string fetch(int64_t block);

    const HubDataset& dataset_;
    RepoFile file_;
    std::stop_token stop_;
    std::unique_ptr<RemoteRepo> remote_;  // Kept for its connections, once there is a need.
    int64_t block_index_ = -1;
    std::string block_;
  };

 private:
  void list(const std::string& revision, const std::string& folder);
  void load_listing(const std::string& text);
  std::string listing() const;

  HubSettings settings_;
  std::string repo_;
  BlockCache cache_;
  std::string commit_;
  std::vector<RepoFile> files_;
};

}  // namespace tonic
