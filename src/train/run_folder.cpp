#include "train/run_folder.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>
#include <unistd.h>

#include "checkpoint/staged_folder.h"
#include "core/error.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRunFile = "run.json";
constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr std::string_view kStepPrefix = "step-";

bool is_checkpoint(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with(kStepPrefix) && name.size() > kStepPrefix.size() &&
         name.find_first_not_of("0123456789", kStepPrefix.size()) == std::string::npos;
}

std::vector<Path> entries_of(const Path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

}  // namespace

RunFolder::Lock::Lock(const Path& folder) {
  create_folder(folder);
  descriptor_ = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ >= 0 && flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return;
  const int cause = errno;
  if (descriptor_ >= 0) close(descriptor_);
  require(cause != EWOULDBLOCK, "another process is training in {}", folder.string());
  fail("cannot lock {}: {}", folder.string(), std::generic_category().message(cause));
}

RunFolder::Lock::~Lock() { close(descriptor_); }

RunFolder::RunFolder(Path path) : path_(std::move(path)), is_new_(!exists(path_)), lock_(path_) {
  require(exists(path_ / kRunFile) || std::ranges::all_of(entries_of(path_), StagedFolder::is_staging_path),
          "{} is not empty and holds no training run: choose another --output-dir", path_.string());
}

RunFolder::~RunFolder() {
  if (is_new_) rmdir(path_.c_str());  // Succeeds only if the run never began.
}

std::vector<Path> RunFolder::checkpoints() const {
  std::vector<Path> found = entries_of(path_);
  std::erase_if(found, std::not_fn(is_checkpoint));
  std::ranges::sort(found, {},
                    [](const Path& path) { return std::pair(path.native().size(), path.native()); });
  return found;
}

std::optional<Path> RunFolder::newest_checkpoint() const {
  const std::vector<Path> found = checkpoints();
  return found.empty() ? std::nullopt : std::optional(found.back());
}

void RunFolder::require_same(const Json& definition) const {
  if (!exists(path_ / kRunFile)) return;
  const Json run = read_versioned(path_ / kRunFile);
  const auto stored = run.find("definition");
  require(stored != run.end() && stored->is_object(), "{} has no definition", (path_ / kRunFile).string());
  for (const auto& [key, value] : definition.items()) {
    const Json earlier = stored->contains(key) ? stored->at(key) : Json();
    require(earlier == value,
            "{} holds a different run, whose {} is {} and not {}: repeat its command to resume it, or choose "
            "another --output-dir",
            path_.string(), key, earlier.dump(), value.dump());
  }
}

void RunFolder::begin(const Json& definition, const Json& facts, int64_t step) {
  require_same(definition);
  for (const Path& entry : entries_of(path_)) {
    if (StagedFolder::is_staging_path(entry)) remove_all(entry);
  }
  if (const Path file = path_ / kRunFile; !exists(file)) {
    Json run = {{"version", kVersion}, {"definition", definition}};
    run.update(facts);
    write_json(StagedFolder::staging_path(file), run);
    rename_durably(StagedFolder::staging_path(file), file);
  }
  if (const auto newest = newest_checkpoint()) link_latest(*newest);
  open_metrics(step);
}

// Steps that followed the checkpoint will be taken again, so their lines go.
void RunFolder::open_metrics(int64_t steps) {
  const Path file = path_ / kMetricsFile;
  if (exists(file)) {
    const std::string text = read_text(file);
    size_t kept = 0;
    for (; steps > 0 && text.find('\n', kept) != std::string::npos; --steps) kept = text.find('\n', kept) + 1;
    resize_file(file, kept);
  }
  metrics_.open(file, std::ios::app);
}

void RunFolder::append_metrics(const Json& line) {
  if (metrics_ << line.dump() + '\n' << std::flush) return;
  const int cause = errno;
  fail("cannot write {}: {}", (path_ / kMetricsFile).string(), std::generic_category().message(cause));
}

void RunFolder::save(int64_t step, int64_t keep, const std::function<void(const Path&)>& write) {
  const Path checkpoint = path_ / fmt::format("{}{:06}", kStepPrefix, step);
  StagedFolder staged(checkpoint);
  write(staged.path());
  staged.commit();
  link_latest(checkpoint);

  const std::vector<Path> all = checkpoints();
  for (int64_t i = 0; i < std::ssize(all) - keep; ++i) {
    const Path hidden = StagedFolder::staging_path(all[i]);  // Half a checkpoint must not keep its name.
    rename_durably(all[i], hidden);
    remove_all(hidden);
  }
}

void RunFolder::link_latest(const Path& checkpoint) const {
  const Path latest = path_ / "latest";
  create_directory_symlink(checkpoint.filename(), StagedFolder::staging_path(latest));
  rename_durably(StagedFolder::staging_path(latest), latest);
}

Json read_versioned(const Path& file) {
  Json json = read_json(file);
  require(json.contains("version") && json["version"] == RunFolder::kVersion,
          "{} is not in version {} of its format, which is the one that this release reads", file.string(),
          RunFolder::kVersion);
  return json;
}

}  // namespace tonic
