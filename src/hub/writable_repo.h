#pragma once

#include <span>

#include "core/json.h"
#include "hub/remote_repo.h"

namespace tonic {

// A file on its way into a commit.
struct NewFile {
  std::string name;
  std::string_view contents;
  // Set for a file that goes to the Hub's storage for large files. The others travel in the commit itself.
  std::string sha256;
};

// The requests that change a repo.
class WritableRepo : public RemoteRepo {
 public:
  WritableRepo(const HubSettings& settings, RepoKind kind, std::string repo);

  using RemoteRepo::repo_url;

  // Creates the repo unless it exists, and returns whether it is public.
  bool create(bool is_public);

  // Branches off main, unless the branch exists.
  void create_branch(const std::string& branch);

  // Asks the Hub which of the files it keeps as large ones, and gives those their hashes.
  void classify(const std::string& branch, std::span<NewFile> files);

  // Sends a large file to storage, whole or in parts as the Hub asks. Returns false if it was there already.
  bool store(const std::string& branch, const NewFile& file, const std::function<void(int64_t)>& on_progress);

  void commit(const std::string& branch, const std::string& title, std::span<const NewFile> files,
              std::span<const std::string> removed);

 private:
  void store_parts(const Json& action, const NewFile& file, const std::function<void(int64_t)>& on_progress);

  // These retry, and throw at any status from 300 on but `accepted`. `purpose` follows "asked to".
  HttpReply send(const HttpUpload& upload, std::string_view purpose, int accepted = 0);
  HttpReply post(const std::string& url, const Json& body, std::string_view purpose, int accepted = 0);
  HttpReply post_lfs(const std::string& url, const Json& body, std::string_view purpose,
                     bool authorized = true);
};

}  // namespace tonic
