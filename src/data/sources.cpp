#include "data/sources.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <set>

#include <glob.h>

#include "core/error.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

DataFormat format_of(const Path& path) {
  std::string extension = path.extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, extension) != names.end();
  };
  require(!among({".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".tar", ".tgz"}),
          "{}: compressed files and archives are not supported; unpack it first", path.string());
  require(!among({".parquet", ".arrow", ".csv", ".tsv"}),
          "{}: Parquet, Arrow and CSV files are not supported; convert it to JSONL", path.string());
  return among({".jsonl", ".ndjson", ".json"}) ? DataFormat::jsonl : DataFormat::text;
}

std::vector<Path> expand_glob(const std::string& pattern) {
  glob_t matches{};
  glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE, nullptr, &matches);
  std::vector<Path> paths(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  return paths;
}

// Adds the files at or below `path`. `seen` holds real paths, so links may form loops.
void collect(const Path& path, std::set<Path>& seen, std::vector<Path>& files) {
  if (!seen.insert(fs::canonical(path)).second) return;
  if (!fs::is_directory(path)) {
    require(fs::is_regular_file(path), "{} is not a regular file", path.string());
    files.push_back(path);
    return;
  }
  for (const Path& child : std::set<Path>(fs::directory_iterator(path), {})) {
    if (!child.filename().string().starts_with('.')) collect(child, seen, files);
  }
}

}  // namespace

std::vector<DataFile> list_files(std::span<const std::string> sources) try {
  std::vector<DataFile> files;
  for (const std::string& source : sources) {
    require(!source.starts_with("hf://"), "{}: data sets on the Hub are not supported; download it first",
            source);
    std::vector<Path> roots = fs::exists(source) ? std::vector<Path>{source} : expand_glob(source);
    require(!roots.empty(), "{}: no such file or folder", source);
    std::ranges::sort(roots);

    std::set<Path> seen;
    std::vector<Path> paths;
    for (const Path& root : roots) collect(root, seen, paths);
    require(!paths.empty(), "{} holds no files", source);
    for (const Path& path : paths) files.push_back({path, format_of(path), path == source});
  }
  return files;
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}", error.path1().string(), error.code().message());
}

}  // namespace tonic
