#include "hub/hub.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include <boost/algorithm/string.hpp>
#include <fmt/format.h>
#include <fnmatch.h>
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
                                       "preprocessor_config.json",
                                       "processor_config.json",
                                       "video_preprocessor_config.json",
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

// The ending of a part of a split GGUF file, such as "-00002-of-00003.gguf".
constexpr std::string_view kPartEnding = "-?????-of-?????.gguf";

bool is_gguf_part(const std::string& file) {
  return fnmatch(fmt::format("*{}", kPartEnding).c_str(), file.c_str(), 0) == 0;
}

std::string gguf_stem(const std::string& file) {
  return file.substr(0, is_gguf_part(file) ? file.size() - kPartEnding.size() : file.rfind('.'));
}

// The parts of the model whose name ends in `type`, as "Qwen3-8B-Q4_K_M.gguf" does in "q4_k_m". Of several
// the shortest is taken, since "UD-Q4_K_M" is another type.
std::vector<std::string> choose_gguf(const std::set<std::string>& files, const std::string& type) {
  std::vector<std::string> stems;
  for (const std::string& file : files) {
    if (names_gguf_model(file)) stems.push_back(gguf_stem(file));
  }
  require(!stems.empty(), "it has no GGUF file");
  std::ranges::stable_sort(stems, {}, &std::string::size);
  const auto chosen = std::ranges::find_if(stems, [&](const std::string& stem) {
    return std::ranges::any_of(std::string_view("-./"),
                               [&](char mark) { return boost::iends_with('/' + stem, mark + type); });
  });
  require(chosen != stems.end(), "it has no GGUF file of that type, only {}", fmt::join(stems, ", "));
  std::vector<std::string> parts;
  std::ranges::copy_if(files, std::back_inserter(parts), [&](const std::string& file) {
    return boost::iends_with(file, ".gguf") && gguf_stem(file) == *chosen;
  });
  return parts;
}

std::optional<Path> find_cached_gguf(const Path& folder, const std::string& type) try {
  std::set<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder))
    files.insert(entry.path().lexically_relative(folder));
  return folder / choose_gguf(files, type).front();
} catch (const std::runtime_error&) {
  return std::nullopt;
}

std::optional<Path> find_cached(const RepoCache& cache, const std::string& revision,
                                const std::string& gguf_type, const PullOptions& options) {
  const auto commit = cache.commit_of(revision);
  if (!commit) return std::nullopt;
  const Path folder = cache.snapshot(*commit);
  if (!gguf_type.empty()) return find_cached_gguf(folder, gguf_type);
  const auto has = [&](const std::string& name) { return fs::exists(folder / name); };
  const bool has_config = has("config.json") || has("adapter_config.json");
  const bool usable = options.weights ? has_config && std::ranges::all_of(weight_files(folder), has)
                                      : has_config || has("tokenizer.json");
  return usable ? std::optional(folder) : std::nullopt;
}

// Gives the model's place in the snapshot.
Path download(RemoteRepo& remote, const std::string& commit, const RepoCache& cache,
              const std::string& gguf_type, const PullOptions& options) {
  // Names and hashes become paths in the cache.
  std::map<std::string, RepoFile> files;
  std::set<std::string> gguf_files;
  for (const RepoFile& file : remote.list(commit, "")) {
    const bool is_at_top = file.name.find('/') == std::string::npos && !file.name.starts_with('.');
    const bool is_gguf = boost::iends_with(file.name, ".gguf") && is_plain_path(file.name);
    if (!is_at_top && !is_gguf && file.name != kToolTemplate) continue;
    require_usable_hash(file);
    files[file.name] = file;
    if (is_gguf) gguf_files.insert(file.name);
  }
  const auto add = [&](const std::string& name) {
    require(files.contains(name), "it has no {}", name);
    const RepoFile& file = files.at(name);
    cache.add(commit, file, [&](PartialFile& partial) {
      remote.download(commit, file, partial, [&](int64_t done) {
        if (options.progress) options.progress(name, done, file.size);
      });
    });
  };
  if (!gguf_type.empty()) {
    const std::vector<std::string> parts = choose_gguf(gguf_files, gguf_type);
    std::ranges::for_each(parts, add);
    return cache.snapshot(commit) / parts.front();
  }

  const bool has_weights =
      files.contains(kWeights) || files.contains(kIndex) || files.contains(kAdapterWeights);
  require(has_weights || gguf_files.empty() || (!options.weights && files.contains("tokenizer.json")),
          "it has only GGUF files, so add the type of one, as in OWNER/NAME:Q4_K_M: {}",
          fmt::join(gguf_files, ", "));
  require(files.contains("config.json") || files.contains("adapter_config.json") ||
              (!options.weights && files.contains("tokenizer.json")),
          "it has no config.json");
  require(!options.weights || has_weights,
          "it has no {}; load it with transformers and call save_pretrained() to convert it", kWeights);
  for (const char* name : kSmallFiles) {
    if (files.contains(name)) add(name);
  }
  if (options.weights) {
    if (files.contains(kIndex)) add(kIndex);
    for (const std::string& name : weight_files(cache.snapshot(commit))) add(name);
  }
  return cache.snapshot(commit);
}

Path pull(const RepoId& repo, const std::string& gguf_type, const PullOptions& options,
          const HubSettings& settings) {
  const RepoCache cache(settings.cache, repo.name);
  const std::optional<Path> cached = find_cached(cache, repo.revision, gguf_type, options);
  if (settings.offline) {
    require(cached.has_value(), "HF_HUB_OFFLINE is set, and {} does not hold all of it",
            settings.cache.string());
    return *cached;
  }
  try {
    RemoteRepo remote(settings, RepoKind::model, repo.name);
    const std::string commit = remote.resolve(repo.revision, "config.json", /*patient=*/!cached);
    Path model = download(remote, commit, cache, gguf_type, options);
    // Last, so that an interrupted pull leaves the revision with its old snapshot.
    cache.record(repo.revision, commit);
    return model;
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

bool is_model_id(std::string_view name) {
  const size_t colon = name.find(':');
  return is_repo_id(name.substr(0, colon)) &&
         (colon == std::string_view::npos || is_plain_path(name.substr(colon + 1)));
}

bool names_gguf_model(const std::string& file) {
  return boost::iends_with(file, ".gguf") && !boost::icontains(file, "mmproj") &&
         !boost::icontains(file, "imatrix.") &&
         (!is_gguf_part(file) || file.substr(gguf_stem(file).size()).starts_with("-00001"));
}

Path pull_model(std::string_view model_id, const PullOptions& options, const HubSettings& settings) {
  if (!is_model_id(model_id)) require_repo_id(model_id);
  const std::string_view repo_id = model_id.substr(0, model_id.find(':'));
  const std::string gguf_type(repo_id == model_id ? "" : model_id.substr(repo_id.size() + 1));
  try {
    return pull(RepoId(repo_id), gguf_type, options, settings);
  } catch (const Error& error) {
    fail("cannot get {}: {}", model_id, error.what());
  } catch (const fs::filesystem_error& error) {
    fail("cannot get {}: {}: {}", model_id, error.path1().string(), error.code().message());
  }
}

}  // namespace tonic
