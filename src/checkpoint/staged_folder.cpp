#include "checkpoint/staged_folder.h"

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagingMark = ".partial-";

// Puts the folder's list of names on the disk.
void sync_folder(const Path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const int cause = descriptor >= 0 && fsync(descriptor) == 0 ? 0 : errno;
  if (descriptor >= 0) close(descriptor);
  require(cause == 0, "cannot write {}: {}", folder.string(), std::generic_category().message(cause));
}

bool is_mount_point(const Path& folder) {
  struct stat own {};
  struct stat parent {};
  return stat(folder.c_str(), &own) == 0 && stat(folder.parent_path().c_str(), &parent) == 0 &&
         own.st_dev != parent.st_dev;
}

// What killed processes left on its way to `target`. One of them may have had this process's id.
void remove_abandoned(const Path& target) {
  const std::string prefix = fmt::format(".{}{}", target.filename().string(), kStagingMark);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(target.parent_path(), ignored)) {
    const std::string name = entry.path().filename();
    const auto writer =
        static_cast<pid_t>(name.starts_with(prefix) ? std::strtol(&name[prefix.size()], nullptr, 10) : 0);
    if (writer > 0 && (writer == getpid() || (kill(writer, 0) != 0 && errno == ESRCH)))
      fs::remove_all(entry.path());
  }
}

}  // namespace

StagedFolder::StagedFolder(const Path& target) : target_(weakly_canonical(absolute(target))) {
  if (!target_.has_filename()) target_ = target_.parent_path();  // A trailing slash.
  require(!exists(target_) || (is_directory(target_) && is_empty(target_)),
          "{} already exists and is not an empty folder: choose another, or remove it", target.string());
  // A mount point cannot be replaced, and the user's shell would stay in the folder that was.
  require(target_ != fs::current_path() && !is_mount_point(target_),
          "{} is the current folder or a mount point: name a new folder inside it", target.string());
  create_folder(target_.parent_path());
  remove_abandoned(target_);
  staging_ = staging_path(target_);
  create_folder(staging_);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

void StagedFolder::commit() {
  for (const auto& entry : fs::recursive_directory_iterator(staging_)) {
    if (entry.is_directory()) sync_folder(entry.path());
  }
  sync_folder(staging_);
  rename_durably(staging_, target_);
}

Path StagedFolder::staging_path(const Path& target) {
  return target.parent_path() / fmt::format(".{}{}{}", target.filename().string(), kStagingMark, getpid());
}

bool StagedFolder::is_staging_path(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') && name.find(kStagingMark) != std::string::npos;
}

void create_folder(const Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  require(!error, "cannot create {}: {}", folder.string(), error.message());
}

void rename_durably(const Path& from, const Path& to) {
  std::error_code error;
  rename(from, to, error);
  require(!error, "cannot write {}: {}", to.string(), error.message());
  sync_folder(absolute(to).parent_path());
}

void replace_file(const Path& file, std::string_view contents) {
  const Path staging = StagedFolder::staging_path(file);
  try {
    write_file(staging, contents);
    rename_durably(staging, file);
  } catch (const Error&) {
    std::error_code ignored;
    fs::remove(staging, ignored);
    throw;
  }
}

}  // namespace tonic
