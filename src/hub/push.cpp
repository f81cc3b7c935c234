#include "hub/push.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "hub/repo_id.h"
#include "hub/writable_repo.h"

namespace tonic {
namespace {

bool is_same(const RepoFile& remote, const NewFile& file) {
  if (remote.size != std::ssize(file.contents)) return false;
  const HashKind kind = kind_of(remote.hash);
  return remote.hash ==
         (kind == HashKind::sha256 && !file.sha256.empty() ? file.sha256 : hash_of(file.contents, kind));
}

bool must_keep_card(WritableRepo& repo, const std::string& branch, const Push& push) {
  const std::vector<RepoFile> present = repo.list(branch, "");
  const auto card = std::ranges::find(present, kCardFile, &RepoFile::name);
  return card != present.end() && !push.may_replace_card(repo.read(branch, *card, 0, card->size));
}

PushResult push_to(WritableRepo& repo, const std::string& branch, const Push& push) {
  PushResult result{.url = repo.repo_url(), .is_public = repo.create(push.is_public)};
  require(push.is_public || !result.is_public, "it is public; pass --public to publish there");
  if (branch != "main") {
    repo.create_branch(branch);
    result.url += "/tree/" + branch;
  }

  std::map<std::string, RepoFile> present;
  for (const RepoFile& file : repo.list(branch, "")) {
    require(file.name != push.foreign_file, "it has {}, so it holds something else; choose another name",
            file.name);
    present[file.name] = file;
    if (!push.files.contains(file.name) && push.is_stale(file.name)) result.removed.push_back(file.name);
  }

  std::vector<NewFile> files;
  files.reserve(push.files.size());
  for (const auto& [name, contents] : push.files) files.push_back({name, contents});
  repo.classify(branch, files);
  std::erase_if(files, [&](const NewFile& file) {
    return present.contains(file.name) && is_same(present[file.name], file);
  });

  for (const NewFile& file : files) {
    if (file.sha256.empty()) continue;
    const int64_t size = std::ssize(file.contents);
    const auto report = [&](int64_t done) {
      if (push.progress) push.progress(file.name, done, size);
    };
    if (!repo.store(branch, file, [&](int64_t sent) { report(std::min(sent, size - 1)); })) continue;
    report(size);
    result.sent_bytes += size;
  }

  // Only now, since the owner may well write the card while the weights are on their way.
  const auto card = std::ranges::find(files, kCardFile, &NewFile::name);
  result.kept_card = card != files.end() && must_keep_card(repo, branch, push);
  if (result.kept_card) files.erase(card);

  result.changed_files = std::ssize(files);
  for (const NewFile& file : files) result.sent_bytes += file.sha256.empty() ? std::ssize(file.contents) : 0;
  if (!files.empty() || !result.removed.empty()) repo.commit(branch, push.title, files, result.removed);
  return result;
}

}  // namespace

PushResult push_files(std::string_view repo_id, const Push& push, HubSettings settings) {
  require_repo_id(repo_id);
  const auto [name, revision] = RepoId(repo_id);
  // The Hub is silent while it joins the parts of a file or makes a commit.
  settings.timeout = std::max(settings.timeout, std::chrono::seconds(180));
  try {
    require(!settings.offline, "HF_HUB_OFFLINE is set");
    require(!settings.token.empty(), "set HF_TOKEN to a token that may write there");
    WritableRepo repo(settings, push.kind, name);
    return push_to(repo, revision, push);
  } catch (const Error& error) {
    fail("cannot push to {}: {}", repo_id, error.what());
  } catch (const Json::exception& error) {
    fail("cannot push to {}: the Hub's reply is malformed: {}", repo_id, error.what());
  }
}

}  // namespace tonic
