#pragma once

// Uploads to the Hugging Face Hub.

#include <map>
#include <vector>

#include "hub/hub.h"

namespace tonic {

constexpr const char* kCardFile = "README.md";

struct Push {
  RepoKind kind = RepoKind::model;
  // The contents, by their paths in the repo.
  std::map<std::string, std::string_view> files;
  // Whether a file in the repo that is not among those would be mistaken for one of them, as old weights
  // would. Such files are removed.
  std::function<bool(const std::string& name)> is_stale;
  // Whether the card among the files may take the place of one that the repo has, given its text.
  std::function<bool(std::string_view card)> may_replace_card;
  // A file that shows the repo to hold another sort of thing, and so stops the push.
  std::string foreign_file;
  // Makes a new repo public. Without it, one that is public already is refused.
  bool is_public = false;
  std::string title;
  // Called as each large file is sent, and last with `done` equal to `total`.
  std::function<void(const std::string& file, int64_t done, int64_t total)> progress;
};

struct PushResult {
  std::string url;
  bool is_public = false;
  int64_t changed_files = 0;
  int64_t sent_bytes = 0;  // Less than the changed files' where the Hub had their contents.
  std::vector<std::string> removed;
  bool kept_card = false;
};

// Makes at most one commit, on main or on the branch in OWNER/NAME@BRANCH. The repo and the branch are
// created if need be. After a failure the branch is as it was, and the large files that arrived are not sent
// again.
PushResult push_files(std::string_view repo_id, const Push& push,
                      HubSettings settings = HubSettings::from_environment());

}  // namespace tonic
