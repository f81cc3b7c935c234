#pragma once

#include "core/files.h"

namespace tonic {

// A folder that appears whole or not at all. It is written beside its place under a hidden name, which is
// removed unless commit() is reached: at once, or if the process is killed, by the next attempt.
class StagedFolder {
 public:
  // Refuses a `target` that exists, unless it is an empty folder that can be replaced.
  explicit StagedFolder(const Path& target);
  StagedFolder(const StagedFolder&) = delete;
  ~StagedFolder();

  // Where to write. Each file must have been finished, and so synced, before commit().
  const Path& path() const { return staging_; }

  void commit();

  // The hidden name for something on its way to or from `target`, and whether a path is such a name.
  static Path staging_path(const Path& target);
  static bool is_staging_path(const Path& path);

 private:
  Path target_;
  Path staging_;
};

// These throw an Error that names the path and the cause.
void create_folder(const Path& folder);
void rename_durably(const Path& from, const Path& to);

// A reader sees the old contents or the new, never a part.
void replace_file(const Path& file, std::string_view contents);

}  // namespace tonic
