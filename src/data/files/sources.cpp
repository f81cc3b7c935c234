#include "data/files/sources.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>

#include <fmt/format.h>

#include "data/files/glob.h"
#include "data/files/selection.h"
#include "hub/repo_id.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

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

// Files that were found, or one that was named.
struct Listing {
  std::vector<FoundFile> files;
  bool is_named = false;
};

Listing list_disk(const std::string& source, const Path& output_folder) try {
  // A quoted glob keeps the shell from expanding its tilde.
  const char* home = std::getenv("HOME");
  const Path path = source.starts_with("~/") && home != nullptr ? home + source.substr(1) : source;
  const bool exists = fs::exists(path);
  if (exists && !fs::is_directory(path)) return {{{DataFile::on_disk(path), path.filename()}}, true};

  const Glob glob(exists ? Path() : path);
  const Path root = exists ? path : glob.root();
  require(root.empty() || fs::is_directory(root), "{}: no such file or folder", source);
  std::vector<std::string> paths = DiskWalk(root, glob, output_folder).paths;
  require(exists || !paths.empty(), "{}: no such file or folder", source);
  require(!paths.empty(), "{} holds no files", source);
  std::ranges::sort(paths);

  Listing listing;
  for (const std::string& found : paths)
    listing.files.push_back(
        {DataFile::on_disk(found), root.empty() ? Path(found) : Path(found).lexically_relative(root)});
  return listing;
} catch (const fs::filesystem_error& error) {
  fail("cannot read {}: {}", error.path1().string(), error.code().message());
}

// What the shell has made of a glob, as if it had been quoted.
Listing list_expanded(std::vector<std::string> paths, const Path& output_folder) {
  std::ranges::sort(paths);
  Path root = Path(paths.front()).parent_path();
  for (const Path path : paths) {
    while (std::ranges::mismatch(root, path).in1 != root.end())
      root = root.has_relative_path() ? root.parent_path() : "";
  }
  Listing listing;
  std::set<Path> seen;
  for (const std::string& path : paths) {
    if (fs::exists(output_folder) && fs::equivalent(path, output_folder)) continue;
    for (FoundFile& found : list_disk(path, output_folder).files) {
      found.path = root.empty() ? Path(found.file.name) : Path(found.file.name).lexically_relative(root);
      if (seen.insert(fs::canonical(found.file.name)).second) listing.files.push_back(std::move(found));
    }
  }
  return listing;
}

// The files of a data set on the Hub that match any of some globs.
struct HubFiles {
  std::string repo;  // OWNER/NAME[@REVISION]
  std::vector<std::string> patterns;
};

Listing list_hub(const HubFiles& wanted, int64_t cache_bytes) {
  std::map<Path, std::shared_ptr<const HubDataset>> folders;
  std::map<std::string, FoundFile> files;
  bool is_named = true;
  for (const std::string& pattern : wanted.patterns) {
    // A pattern without wildcards may name a file, and only folders can be listed.
    const Glob glob(pattern);
    const Path& root = glob.root();
    const Path folder = root == pattern && root.has_extension() ? root.parent_path() : root;
    std::shared_ptr<const HubDataset>& dataset = folders[folder];
    if (!dataset) dataset = std::make_shared<const HubDataset>(wanted.repo, folder, cache_bytes);

    bool has_matched = false;
    for (const RepoFile& file : dataset->files()) {
      const Path below = Path(file.name).lexically_relative(root);
      if (below != "." && !glob.matches(below)) continue;
      has_matched = true;
      is_named &= below == ".";
      const std::string address = fmt::format("{}{}/{}", kHubPrefix, wanted.repo, file.name);
      files[address] = {DataFile::on_hub(address, dataset, file), below};
    }
    require(has_matched, "{}{} has no file that matches {}", kHubPrefix, wanted.repo, pattern);
  }
  Listing listing{.is_named = is_named};
  for (auto& [address, found] : files) listing.files.push_back(std::move(found));
  return listing;
}

HubFiles parse_hub_address(const std::string& source) {
  const size_t owner_end = source.find('/', kHubPrefix.size());
  require(source.starts_with(kHubPrefix) && owner_end != std::string::npos,
          "{}: a data set's address is {}OWNER/NAME[@REVISION][/GLOB]", source, kHubPrefix);
  const std::string repo(leading_repo_id(std::string_view(source).substr(kHubPrefix.size())));
  return {repo, {source.substr(std::min(kHubPrefix.size() + repo.size() + 1, source.size()))}};
}

// C4's English variants have a folder each. mC4's languages share one, in which a file's name begins with
// c4-LANGUAGE.tfrecord, or with c4-LANGUAGE-validation.tfrecord.
std::string c4_pattern(const std::string& part) {
  if (part == "en" || part.starts_with("en.") || part == "realnewslike") return part + "/c4-train.*.json.gz";
  return "multilingual/c4-" + (part == "multilingual" ? "{??,???,*-Latn}" : part) + ".tfrecord-*.json.gz";
}

struct KnownDataset {
  std::string_view name;
  std::string_view repo;
  std::string (*pattern_of)(const std::string& part);
  std::string_view default_part;
};

constexpr KnownDataset kKnown[] = {
    {"oscar", "oscar-corpus/colossal-oscar-1.0",
     [](const std::string& language) { return "**/" + language + "_meta/*.jsonl.zst"; }, "*"},
    {"fineweb-edu", "HuggingFaceFW/fineweb-edu",
     [](const std::string& sample) { return "sample/" + sample + "/*.parquet"; }, "10BT"},
    {"c4", "allenai/c4", c4_pattern, "en"},
};

// What NAME[@REVISION][:PART,PART...] stands for, if NAME is oscar, fineweb-edu or c4.
std::optional<HubFiles> find_known_dataset(const std::string& source) {
  const size_t colon = std::min(source.find(':'), source.size());
  const size_t name_end = std::min(source.find('@'), colon);
  const auto* known = std::ranges::find(kKnown, source.substr(0, name_end), &KnownDataset::name);
  if (known == std::end(kKnown)) return std::nullopt;

  HubFiles files{.repo = std::string(known->repo) + source.substr(name_end, colon - name_end)};
  std::istringstream parts(colon + 1 < source.size() ? source.substr(colon + 1)
                                                     : std::string(known->default_part));
  for (std::string part; std::getline(parts, part, ',');) files.patterns.push_back(known->pattern_of(part));
  return files;
}

bool is_on_disk(const std::string& name) {
  std::error_code unreadable;
  return fs::exists(name, unreadable);
}

Listing list_files(const std::string& source, const DataSpec& data) {
  require(!source.empty(), "--data is empty");
  const int64_t cache_bytes = std::llround(std::ldexp(data.cache_gib, 30));
  if (source.starts_with("hf://")) return list_hub(parse_hub_address(source), cache_bytes);
  const auto known = is_on_disk(source) ? std::nullopt : find_known_dataset(source);
  return known ? list_hub(*known, cache_bytes) : list_disk(source, data.output_folder);
}

// The names of each source. Weights or fields for each name keep the names apart.
std::vector<std::vector<std::string>> group_names(const DataSpec& data) {
  const bool may_join = data.version > 1 && data.weights.size() != data.sources.size() &&
                        (data.fields.size() <= 1 || data.fields.size() != data.sources.size());
  std::vector<std::vector<std::string>> groups;
  auto size = data.flag_sizes.begin();
  for (std::span<const std::string> rest = data.sources; !rest.empty();) {
    const std::span<const std::string> names = rest.first(size != data.flag_sizes.end() ? *size++ : 1);
    rest = rest.subspan(names.size());
    if (may_join && std::ranges::all_of(names, is_on_disk)) {
      groups.emplace_back(names.begin(), names.end());
    } else {
      for (const std::string& name : names) groups.push_back({name});
    }
  }
  return groups;
}

void check(const DataSpec& data, size_t count) {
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
  const std::vector<std::vector<std::string>> groups = group_names(data);
  check(data, groups.size());
  const bool are_prompts = data.use == DataUse::prompts || data.form == RecordForm::question;
  FieldNames fields{.columns = parse_columns(data.columns),
                    .has_other_sources = groups.size() > 1,
                    .needs_answer = !are_prompts,
                    .prefers_text = data.version == 1,
                    .form = data.form};
  std::vector<Source> sources;
  for (const std::vector<std::string>& names : groups) {
    const std::string field = data.fields.empty() ? "auto" : data.fields[sources.size() % data.fields.size()];
    fields.document = field == "auto" ? "" : field;
    const bool is_one = names.size() == 1;
    Source& source = sources.emplace_back(Source{
        .name = is_one ? names.front() : fmt::format("{} and {} more", names.front(), names.size() - 1),
        .fields = fields,
        .has_line_documents = are_prompts,
        .skip_bad_records = data.skip_bad_records});
    Listing listing = is_one ? list_files(names.front(), data) : list_expanded(names, data.output_folder);
    listing.is_named ? take_named_files(source, std::move(listing.files))
                     : select_files(source, std::move(listing.files), data);
  }
  return sources;
}

}  // namespace tonic
