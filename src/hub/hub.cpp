#include "hub/hub.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "hub/remote_repo.h"
#include "hub/repo_id.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

constexpr const char* kToolTemplate = "additional_chat_templates/tool_use.jinja";
constexpr const char* kSmallFiles[] = {"config.json",
                                       "generation_config.json",
                                       "tokenizer.json",
                                       "tokenizer_config.json",
                                       "special_tokens_map.json",
                                       "added_tokens.json",
                                       "chat_template.jinja",
                                       "adapter_config.json",
                                       "adapter_base.json",
                                       kToolTemplate};
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

// Names with slashes between them, none of which can climb out of a folder.
bool is_plain_path(std::string_view path) {
  const auto is_allowed = [](unsigned char byte) {
    return std::isalnum(byte) != 0 ||
           std::string_view("-._/").find(static_cast<char>(byte)) != std::string::npos;
  };
  const std::string framed = fmt::format("/{}/", path);
  return std::ranges::all_of(path, is_allowed) && framed.find("//") == std::string::npos &&
         framed.find("/.") == std::string::npos;
}

// The files that hold the weights, as far as `folder` can tell.
std::set<std::string> weight_files(const Path& folder) {
  if (!fs::exists(folder / "config.json")) return {kAdapterWeights};
  if (!fs::exists(folder / kIndex)) return {kWeights};
  const Json index = read_json(folder / kIndex);
  require(index.contains("weight_map") && std::ranges::all_of(index["weight_map"], &Json::is_string),
          "{} has no weight_map from tensors to files", kIndex);
  return {index["weight_map"].begin(), index["weight_map"].end()};
}

std::optional<Path> find_cached(const RepoCache& cache, const std::string& revision,
                                const PullOptions& options) {
  const auto commit = cache.commit_of(revision);
  if (!commit) return std::nullopt;
  const Path folder = cache.snapshot(*commit);
  const auto has = [&](const std::string& name) { return fs::exists(folder / name); };
  const bool has_config = has("config.json") || has("adapter_config.json");
  const bool usable = options.weights ? has_config && std::ranges::all_of(weight_files(folder), has)
                                      : has_config || has("tokenizer.json");
  return usable ? std::optional(folder) : std::nullopt;
}

void download(RemoteRepo& remote, const std::string& commit, const RepoCache& cache,
              const PullOptions& options) {
  // Names and hashes become paths in the cache.
  std::map<std::string, RepoFile> files;
  for (const RepoFile& file : remote.list(commit, "")) {
    const bool is_at_top = file.name.find('/') == std::string::npos && !file.name.starts_with('.');
    if (!is_at_top && file.name != kToolTemplate) continue;
    require_usable_hash(file);
    files[file.name] = file;
  }
  require(files.contains("config.json") || files.contains("adapter_config.json") ||
              (!options.weights && files.contains("tokenizer.json")),
          "it has no config.json");
  require(!options.weights || files.contains(kWeights) || files.contains(kIndex) ||
              files.contains(kAdapterWeights),
          "it has no {}; load it with transformers and call save_pretrained() to convert it", kWeights);
  const auto add = [&](const std::string& name) {
    require(files.contains(name), "it has no {}", name);
    const RepoFile& file = files.at(name);
    cache.add(commit, file, [&](PartialFile& partial) {
      remote.download(commit, file, partial, [&](int64_t done) {
        if (options.progress) options.progress(name, done, file.size);
      });
    });
  };
  for (const char* name : kSmallFiles) {
    if (files.contains(name)) add(name);
  }
  if (options.weights) {
    if (files.contains(kIndex)) add(kIndex);
    for (const std::string& name : weight_files(cache.snapshot(commit))) add(name);
  }
}

Path pull(const RepoId& repo, const PullOptions& options, const HubSettings& settings) {
  const RepoCache cache(settings.cache, repo.name);
  const std::optional<Path> cached = find_cached(cache, repo.revision, options);
  if (settings.offline) {
    require(cached.has_value(), "HF_HUB_OFFLINE is set, and {} does not hold all of it",
            settings.cache.string());
    return *cached;
  }
  try {
    RemoteRepo remote(settings, RepoKind::model, repo.name);
    const std::string commit = remote.resolve(repo.revision, "config.json", /*patient=*/!cached);
    download(remote, commit, cache, options);
    // Last, so that an interrupted pull leaves the revision with its old snapshot.
    cache.record(repo.revision, commit);
    return cache.snapshot(commit);
  } catch (const Unavailable& error) {
    if (!cached) throw;
    fmt::print(stderr, "{}; using the cached {}, which may be out of date\n", error.what(), repo.name);
    return *cached;
  }
}

}  // namespace

bool is_repo_id(std::string_view name) {
  const auto [repo, revision] = RepoId(name);
  return std::ranges::count(repo, '/') == 1 && is_plain_path(repo) && repo.find("--") == std::string::npos &&
         is_plain_path(revision);
}

void require_repo_id(std::string_view name) {
  require(is_repo_id(name), "{} is not a Hub id, which has the form OWNER/NAME", name);
}

Path pull_model(std::string_view repo_id, const PullOptions& options, const HubSettings& settings) {
  require_repo_id(repo_id);
  try {
    return pull(RepoId(repo_id), options, settings);
  } catch (const Error& error) {
    fail("cannot get {}: {}", repo_id, error.what());
  } catch (const fs::filesystem_error& error) {
    fail("cannot get {}: {}: {}", repo_id, error.path1().string(), error.code().message());
  }
}

}  // namespace tonic
