#pragma once

#include <cstdlib>
#include <string>

#include "core/error.h"
#include "core/files.h"

namespace tonic {

// A new, empty folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = std::filesystem::temp_directory_path() / "tonic-test-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "cannot create {}", name);
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }

 private:
  Path path_;
};

}  // namespace tonic
