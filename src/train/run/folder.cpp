#include "train/run/folder.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <limits>
#include <system_error>

#include <fcntl.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>
#include <unistd.h>

#include "checkpoint/staged_folder.h"
#include "core/error.h"
#include "core/sizes.h"
#include "train/run/checksums.h"
#include "train/run/state.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";
constexpr const char* kRunFileCopy = "training/run.json";  // In each checkpoint.

std::string checkpoint_name(int64_t step) { return fmt::format("{}{:06}", kStepPrefix, step); }

// Zero unless the path is named as a checkpoint.
int64_t step_of(const Path& path) {
  const std::string name = path.filename();
  int64_t step = 0;
  if (name.starts_with(kStepPrefix)) std::from_chars(&name[kStepPrefix.size()], &name[name.size()], step);
  return step > 0 && name == checkpoint_name(step) ? step : 0;
}

Path set_aside(Path checkpoint) { return checkpoint += ".damaged"; }

std::vector<Path> entries_of(const Path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

// Why `check` fails, or nothing if it does not.
std::string fault_of(const std::function<void()>& check) {
  try {
    check();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

// Some network file systems tell of no space at all, and are given the benefit of the doubt.
int64_t free_disk_bytes(const Path& folder) {
  constexpr uintmax_t kPlenty = std::numeric_limits<int64_t>::max();
  std::error_code unknown;
  const fs::space_info disk = fs::space(folder, unknown);
  return static_cast<int64_t>(disk.capacity == 0 ? kPlenty : std::min(disk.available, kPlenty));
}

// How many checkpoints the steps after `step` may write. Those that go by the clock cannot be foreseen, so
// they count as one.
int64_t saves_after(int64_t step, const Settings& settings, bool has_held_out) {
  const auto before_last = [&](int64_t every) { return (settings.steps - 1) / every - step / every; };
  const int64_t periodic = settings.save_every == Settings::kAutomatic ? 1 : before_last(settings.save_every);
  return std::min(settings.steps - step,
                  1 + periodic + (has_held_out ? before_last(settings.eval_every) : 0));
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
  const std::vector<Path> entries = entries_of(path_);
  const auto has_copy = [](const Path& entry) { return step_of(entry) > 0 && exists(entry / kRunFileCopy); };
  const bool has_run = exists(path_ / kRunFile) || std::ranges::any_of(entries, has_copy);
  require(has_run || std::ranges::all_of(entries, StagedFolder::is_staging_path),
          "{} is not empty and holds no training run (it has no {}): choose another --output-dir",
          path_.string(), kRunFile);
  for (const Path& entry : entries) {
    if (StagedFolder::is_staging_path(entry)) remove_all(entry);  // Now, so that its room counts as free.
  }
  if (!has_run) return;
  find_resume_point();
  read_definition();
}

RunFolder::~RunFolder() {
  if (is_new_) rmdir(path_.c_str());  // Succeeds only if the run never began.
}

void RunFolder::find_resume_point() {
  std::string newest_fault;
  for (std::vector<int64_t> steps = saved_steps(); !steps.empty(); steps.pop_back()) {
    const Path checkpoint = checkpoint_at(steps.back());
    const std::string fault = fault_of([&] { verify_training(checkpoint); });
    if (fault.empty()) {
      resume_point_ = checkpoint;
      return;
    }
    if (newest_fault.empty()) newest_fault = fault;
    damaged_steps_.push_back(steps.back());
    repairs_.push_back(
        fmt::format("A damaged checkpoint is set aside as {}: {}", set_aside(checkpoint).string(), fault));
  }
  require(newest_fault.empty(),
          "{}, and the run has no sound checkpoint to fall back on: restore that file, or choose another "
          "--output-dir",
          newest_fault);
}

void RunFolder::read_definition() {
  Path file = path_ / kRunFile;
  const std::string fault = fault_of([&] { read_json(file); });
  if (!fault.empty() && resume_point_ && exists(*resume_point_ / kRunFileCopy)) {
    file = *resume_point_ / kRunFileCopy;
    repairs_.push_back(fmt::format("{} is restored from {}: {}", kRunFile, resume_point_->string(), fault));
  }
  stored_ = RunDefinition(file);
}

std::vector<int64_t> RunFolder::saved_steps() const {
  std::vector<int64_t> steps;
  for (const Path& entry : entries_of(path_)) {
    const int64_t step = step_of(entry);
    if (step > 0 && std::ranges::count(damaged_steps_, step) == 0) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

// What a finished run left may have become an adapter's base, so it stays when the run is extended.
std::vector<int64_t> RunFolder::removable_steps() const {
  std::vector<int64_t> steps = saved_steps();
  std::erase_if(steps, [finish = stored_.earlier_finish()](int64_t step) { return step <= finish; });
  return steps;
}

Path RunFolder::checkpoint_at(int64_t step) const { return path_ / checkpoint_name(step); }

void RunFolder::require_same(const Json& definition) const {
  const std::string differences = stored_.differences(definition);
  require(
      differences.empty(),
      "{} holds a different run, whose {}: repeat its command to resume it, or choose another --output-dir",
      path_.string(), differences);
}

void RunFolder::require_room(const Settings& settings, int64_t step, int64_t bytes, bool has_held_out) const {
  if (step >= settings.steps) return;
  // make_room() lets a new checkpoint take the place of the oldest that is kept, unless that is the only one.
  const int64_t most_at_once = std::max<int64_t>(settings.keep, 2) + (has_held_out ? 1 : 0);
  const int64_t more =
      std::min(saves_after(step, settings, has_held_out), most_at_once - std::ssize(removable_steps()));
  const int64_t free = free_disk_bytes(path_);
  require(
      more <= free / bytes,
      "the run needs room for {} of {}, but the disk of {} has {} free: {}free some space or choose another "
      "--output-dir",
      more == 1 ? "a checkpoint" : fmt::format("{} checkpoints", more), format_bytes(bytes), path_.string(),
      format_bytes(free), settings.keep > 2 ? "lower --keep, " : "");
}

void RunFolder::begin(const Json& definition, const Json& facts) {
  for (const int64_t step : std::exchange(damaged_steps_, {})) {
    remove_all(set_aside(checkpoint_at(step)));
    rename_durably(checkpoint_at(step), set_aside(checkpoint_at(step)));
  }
  stored_.begin(definition, facts);
  const Path file = path_ / kRunFile;
  if (!exists(file) || read_text(file) != stored_.text()) replace_file(file, stored_.text());
}

void RunFolder::make_room(int64_t bytes, int64_t keep) {
  if (free_disk_bytes(path_) < bytes) prune(std::max<int64_t>(keep - 1, 1));
}

void RunFolder::save(int64_t step, const std::function<void(const Path&)>& write) {
  StagedFolder staged(checkpoint_at(step));
  write_with_checksums(staged.path(), [&] {
    write(staged.path());
    write_file(staged.path() / kRunFileCopy, stored_.text_without_facts());
  });
  staged.commit();
}

void RunFolder::tidy(int64_t keep, int64_t best_step) {
  const std::vector<int64_t> steps = saved_steps();
  link("latest", steps.empty() ? 0 : steps.back());
  link("best", best_step);
  best_step_ = best_step;
  prune(keep);
}

void RunFolder::prune(int64_t keep) {
  const std::vector<int64_t> steps = removable_steps();
  for (int64_t i = 0; i < std::ssize(steps) - keep; ++i) {
    if (steps[i] == best_step_) continue;
    const Path checkpoint = checkpoint_at(steps[i]);
    const Path hidden = StagedFolder::staging_path(checkpoint);  // Half a checkpoint must not keep its name.
    rename_durably(checkpoint, hidden);
    remove_all(hidden);
  }
}

void RunFolder::link(const char* name, int64_t step) const {
  const Path link = path_ / name;
  // A copy of the run that followed its links has folders in their place.
  require(!exists(link) || is_symlink(link), "{} should be a link to a checkpoint: remove it", link.string());
  if (!exists(checkpoint_at(step))) {
    fs::remove(link);
  } else if (!exists(link) || read_symlink(link) != checkpoint_name(step)) {
    create_directory_symlink(checkpoint_name(step), StagedFolder::staging_path(link));
    rename_durably(StagedFolder::staging_path(link), link);
  }
}

bool belongs_to_unfinished_run(const Path& model) {
  const Path checkpoint = canonical(model);
  const Path folder = checkpoint.parent_path();
  if (step_of(checkpoint) == 0 || !exists(folder / RunFolder::kRunFile)) return false;
  const RunDefinition run(folder / RunFolder::kRunFile);
  return step_of(checkpoint) > run.earlier_finish() && !exists(folder / checkpoint_name(run.steps()));
}

}  // namespace tonic
