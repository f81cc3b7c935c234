#include "data/sources.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>

#include <fmt/format.h>
#include <fnmatch.h>

#include "data/glob.h"
#include "data/known_datasets.h"
#include "hub/repo_id.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

// What a published data set keeps beside its records.
bool is_housekeeping(const Path& path) {
  constexpr const char* kPatterns[] = {"readme*",  "licen[cs]e*", "checksum*", "dataset_info*.json",
                                       "*.sha256", "*.md5",       "*.py",      "*.png",
                                       "*.jpg",    "_success"};
  return std::ranges::any_of(kPatterns, [&](const char* pattern) {
    return fnmatch(pattern, path.filename().c_str(), FNM_CASEFOLD) == 0;
  });
}

template <class File, class PathOf>
void drop_housekeeping(std::vector<File>& files, PathOf path_of) {
  const auto is_beside = [&](const File& file) { return is_housekeeping(path_of(file)); };
  const auto is_records = [&](const File& file) {
    return format_of(path_of(file)) != DataFormat::text && !is_beside(file);
  };
  if (std::ranges::any_of(files, is_records)) std::erase_if(files, is_beside);
}

class DiskWalk {
 public:
  DiskWalk(const Path& root, const Glob& glob, const Path& left_out) : root_(root), glob_(glob) {
    if (fs::exists(left_out)) seen_.insert(fs::canonical(left_out));
    visit({});
  }

  std::vector<std::string> paths;

 private:
  void visit(const Path& below) {
    const Path path = root_ / below;
    const Path reachable = path.empty() ? "." : path;
    const bool is_folder = fs::is_directory(reachable);
    if (!(is_folder || glob_.matches(below)) || !seen_.insert(fs::canonical(reachable)).second) return;
    if (!is_folder) return paths.push_back(path);
    for (const Path& child : std::set<Path>(fs::directory_iterator(reachable), {})) {
      if (glob_.may_match_below(below / child.filename())) visit(below / child.filename());
    }
  }

  Path root_;
  const Glob& glob_;
  std::set<Path> seen_;  // Real paths, since links may form loops.
};

std::vector<DataFile> list_disk(const std::string& source, const Path& output_folder) try {
  // A quoted glob keeps the shell from expanding its tilde.
  const char* home = std::getenv("HOME");
  const Path path = source.starts_with("~/") && home != nullptr ? home + source.substr(1) : source;
  const bool exists = fs::exists(path);
  if (exists && !fs::is_directory(path)) return {DataFile::on_disk(path)};

  const Glob glob(exists ? Path() : path);
  const Path root = exists ? path : glob.root();
  require(root.empty() || fs::is_directory(root), "{}: no such file or folder", source);
  std::vector<std::string> paths = DiskWalk(root, glob, output_folder).paths;
  require(exists || !paths.empty(), "{}: no such file or folder", source);
  require(!paths.empty(), "{} holds no files", source);
  drop_housekeeping(paths, std::identity());
  std::ranges::sort(paths);

  std::vector<DataFile> files;
  files.reserve(paths.size());
  for (const std::string& found : paths) files.push_back(DataFile::on_disk(found));
  return files;
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}", error.path1().string(), error.code().message());
}

std::vector<DataFile> list_hub(const HubFiles& wanted, int64_t cache_bytes) {
  std::map<Path, std::shared_ptr<const HubDataset>> folders;
  std::map<std::string, DataFile> files;
  for (const std::string& pattern : wanted.patterns) {
    // A pattern without wildcards may name a file, and only folders can be listed.
    const Glob glob(pattern);
    const Path& root = glob.root();
    const Path folder = root == pattern && root.has_extension() ? root.parent_path() : root;
    std::shared_ptr<const HubDataset>& dataset = folders[folder];
    if (!dataset) dataset = std::make_shared<const HubDataset>(wanted.repo, folder, cache_bytes);

    std::vector<const RepoFile*> matched;
    for (const RepoFile& file : dataset->files()) {
      const Path below = Path(file.name).lexically_relative(root);
      if (below == "." || glob.matches(below)) matched.push_back(&file);
    }
    require(!matched.empty(), "{}{} has no file that matches {}", kHubPrefix, wanted.repo, pattern);
    drop_housekeeping(matched, [](const RepoFile* file) { return file->name; });
    for (const RepoFile* file : matched) {
      const std::string address = fmt::format("{}{}/{}", kHubPrefix, wanted.repo, file->name);
      files[address] = DataFile::on_hub(address, dataset, *file);
    }
  }
  std::vector<DataFile> sorted;
  sorted.reserve(files.size());
  for (auto& [address, file] : files) sorted.push_back(std::move(file));
  return sorted;
}

HubFiles parse_hub_address(const std::string& source) {
  const size_t owner_end = source.find('/', kHubPrefix.size());
  require(source.starts_with(kHubPrefix) && owner_end != std::string::npos,
          "{}: a data set's address is {}OWNER/NAME[@REVISION][/GLOB]", source, kHubPrefix);
  const std::string repo(leading_repo_id(std::string_view(source).substr(kHubPrefix.size())));
  return {repo, {source.substr(std::min(kHubPrefix.size() + repo.size() + 1, source.size()))}};
}

std::vector<DataFile> list_files(const std::string& source, const DataSpec& data) {
  require(!source.empty(), "--data is empty");
  const int64_t cache_bytes = std::llround(std::ldexp(data.cache_gib, 30));
  if (source.starts_with("hf://")) return list_hub(parse_hub_address(source), cache_bytes);
  std::error_code unreadable;
  const auto known = fs::exists(source, unreadable) ? std::nullopt : find_known_dataset(source);
  return known ? list_hub(*known, cache_bytes) : list_disk(source, data.output_folder);
}

void check(const DataSpec& data) {
  const size_t count = data.sources.size();
  require(count > 0, "--data names no source");
  require(data.weights.empty() || data.weights.size() == count,
          "--weights needs a number for each --data: it has {}, for {}", data.weights.size(), count);
  for (const double weight : data.weights) {
    require(weight >= 1e-30 && weight <= 1e30, "--weights must be positive numbers, but has {}", weight);
  }
  require(data.fields.size() <= 1 || data.fields.size() == count,
          "--text-field needs one name, or one for each --data: it has {}, for {}", data.fields.size(),
          count);
  require(data.cache_gib >= 0 && data.cache_gib <= 1e6, "--data-cache must be from 0 to 1000000, but is {}",
          data.cache_gib);
}

}  // namespace

int64_t Source::bytes() const {
  int64_t total = 0;
  for (const DataFile& file : files) total += file.size;
  return total;
}

std::vector<Source> list_sources(const DataSpec& data) {
  check(data);
  std::vector<Source> sources;
  for (const std::string& name : data.sources) {
    const std::string field = data.fields.empty() ? "auto" : data.fields[sources.size() % data.fields.size()];
    sources.push_back({.name = name,
                       .field = field == "auto" ? "" : field,
                       .files = list_files(name, data),
                       .skip_bad_records = data.skip_bad_records});
  }
  return sources;
}

}  // namespace tonic
