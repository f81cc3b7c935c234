#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "hub/http.h"
#include "hub/repo_cache.h"

namespace tonic {

// One repo on the Hub. Requests that fail in passing are retried, and refusals are explained.
class RemoteRepo {
 public:
  // `stop` cuts waits and reads short, with an Error.
  RemoteRepo(const HubSettings& settings, RepoKind kind, std::string repo, std::stop_token stop = {});

  // The commit that `revision` means. The Hub tells it with any file, such as `probe`, even one that is not
  // there. That also shows whether files may be read at all. Unless `patient`, it tries only once.
  std::string resolve(const std::string& revision, const std::string& probe, bool patient);

  // The files below `folder`, which is empty for the top. Neither their names nor their hashes are checked.
  std::vector<RepoFile> list(const std::string& revision, const std::string& folder);

  // Appends what `partial` lacks, calling on_progress(bytes on disk) as it goes.
  void download(const std::string& commit, const RepoFile& file, PartialFile& partial,
                const std::function<void(int64_t)>& on_progress);

  // A part of a file. It keeps trying for minutes, since a long job may depend on it.
  std::string read(const std::string& commit, const RepoFile& file, int64_t offset, int64_t size);

 protected:
  // Repeats `attempt` after a TransientError. Failures count only while `progress` stays the same.
  void retry(int max_retries, const std::function<void()>& attempt, const int64_t& progress = 0) const;

  // Returns the reply to `request`. The Hub answers 401 to a token that has expired, even for a public repo.
  // So the request is then repeated with the saved token, if that has been renewed, or else with none.
  HttpReply with_any_token(const std::function<HttpReply()>& request);
  HttpReply head(const std::string& url);
  HttpReply get(const std::string& url, const std::string& range, const HttpClient::Sink& sink);

  std::string repo_url() const;

  // The repo's address in the API, or that of an action such as "tree" on a revision.
  std::string api_url() const;
  std::string api_url(std::string_view action, const std::string& revision) const;

  HubSettings settings_;
  RepoKind kind_;
  std::string repo_;
  std::stop_token stop_;
  HttpClient client_;
  bool may_go_without_token_ = true;

 private:
  std::string file_url(const std::string& revision, const std::string& name) const;
  HttpReply get_part(const std::string& url, const std::string& range, const HttpClient::Sink& sink);
  void check(const HttpReply& reply, const std::string& file) const;

  // The last token that the Hub refused, and what to tell the user.
  std::string refused_token_;
  std::string token_trouble_;

  // The last file that was read in parts, and the signed address that the Hub gave for it.
  std::string redirected_url_;
  std::string redirect_;
};

}  // namespace tonic
