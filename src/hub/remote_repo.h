#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "hub/http.h"
#include "hub/repo_cache.h"

namespace tonic {

// One model repo on the Hub. Requests that fail in passing are retried, and refusals are explained.
class RemoteRepo {
 public:
  RemoteRepo(const HubSettings& settings, std::string repo);

  // The commit that `revision` means. The Hub tells it with any file, such as `probe`, which also shows
  // whether files may be read at all. Unless `patient`, it tries only once.
  std::string resolve(const std::string& revision, const std::string& probe, bool patient);

  // The files in the top folder, by name.
  std::map<std::string, RepoFile> list(const std::string& commit);

  // Appends what `partial` lacks, calling on_progress(bytes on disk) as it goes.
  void download(const std::string& commit, const RepoFile& file, PartialFile& partial,
                const std::function<void(int64_t)>& on_progress);

 private:
  // Repeats `attempt` after a TransientError. Failures count only while `progress` stays the same.
  void retry(const std::function<void()>& attempt, const int64_t& progress = 0) const;

  std::string file_url(const std::string& revision, const std::string& name) const;
  void check(const HttpReply& reply, const std::string& file) const;

  HubSettings settings_;
  std::string repo_;
  HttpClient client_;
};

}  // namespace tonic
