#include "train/run_folder.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>
#include <unistd.h>

#include "checkpoint/staged_folder.h"
#include "core/error.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr size_t kMostDifferences = 4;  // In one message.

bool is_checkpoint(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with(kStepPrefix) && name.size() > kStepPrefix.size() &&
         name.find_first_not_of("0123456789", kStepPrefix.size()) == std::string::npos;
}

std::string checkpoint_name(int64_t step) { return fmt::format("{}{:06}", kStepPrefix, step); }

std::vector<Path> entries_of(const Path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

// It follows "whose". A hash would tell the user nothing.
std::string describe_difference(const std::string& key, const Json& earlier, const Json& now) {
  if (key == "data_fingerprint") return "data or tokenizer differs";
  if (key == "initial_weights") return "initial weights (--model) differ";
  return fmt::format("{} is {} and not {}", key, earlier.dump(), now.dump());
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
  std::vector<std::string> differences;
  for (const auto& [key, value] : definition.items()) {
    const Json earlier = stored->contains(key) ? stored->at(key) : Json();
    if (earlier != value) differences.push_back(describe_difference(key, earlier, value));
  }
  differences.resize(std::min(differences.size(), kMostDifferences));
  require(
      differences.empty(),
      "{} holds a different run, whose {}: repeat its command to resume it, or choose another --output-dir",
      path_.string(), fmt::join(differences, ", whose "));
}

void RunFolder::begin(const Json& definition, const Json& facts) {
  for (const Path& entry : entries_of(path_)) {
    if (StagedFolder::is_staging_path(entry)) remove_all(entry);
  }
  if (exists(path_ / kRunFile)) return;
  Json run = {{"version", kVersion}, {"definition", definition}};
  run.update(facts);
  replace_file(path_ / kRunFile, run.dump(2) + '\n');
}

Path RunFolder::checkpoint_at(int64_t step) const { return path_ / checkpoint_name(step); }

void RunFolder::save(int64_t step, const std::function<void(const Path&)>& write) {
  StagedFolder staged(checkpoint_at(step));
  write(staged.path());
  staged.commit();
}

void RunFolder::update_links(int64_t best_step) {
  if (const auto newest = newest_checkpoint()) link("latest", *newest);
  if (exists(checkpoint_at(best_step))) link("best", checkpoint_at(best_step));
}

void RunFolder::prune(int64_t keep, int64_t best_step) {
  const std::vector<Path> all = checkpoints();
  for (int64_t i = 0; i < std::ssize(all) - keep; ++i) {
    if (all[i].filename() == checkpoint_at(best_step).filename()) continue;
    const Path hidden = StagedFolder::staging_path(all[i]);  // Half a checkpoint must not keep its name.
    rename_durably(all[i], hidden);
    remove_all(hidden);
  }
}

void RunFolder::link(const char* name, const Path& checkpoint) const {
  const Path target = path_ / name;
  // A copy of the run that followed its links has folders in their place.
  require(!exists(target) || is_symlink(target), "{} should be a link to a checkpoint: remove it",
          target.string());
  create_directory_symlink(checkpoint.filename(), StagedFolder::staging_path(target));
  rename_durably(StagedFolder::staging_path(target), target);
}

bool belongs_to_unfinished_run(const Path& model) {
  const Path checkpoint = canonical(model);
  const Path run = checkpoint.parent_path();
  if (!is_checkpoint(checkpoint) || !exists(run / RunFolder::kRunFile)) return false;
  const int64_t steps =
      read_versioned(run / RunFolder::kRunFile).value(Json::json_pointer("/definition/steps"), int64_t{0});
  return !exists(run / checkpoint_name(steps));
}

Json read_versioned(const Path& file) {
  Json json = read_json(file);
  require(json.contains("version") && json["version"] == RunFolder::kVersion,
          "{} is not in version {} of its format, which is the one that this release reads", file.string(),
          RunFolder::kVersion);
  return json;
}

}  // namespace tonic
