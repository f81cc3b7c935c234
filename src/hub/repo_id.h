#pragma once

#include <string>
#include <string_view>

namespace tonic {

// OWNER/NAME, or OWNER/NAME@REVISION.
struct RepoId {
  std::string name;
  std::string revision;

  explicit RepoId(std::string_view id)
      : name(id.substr(0, id.find('@'))), revision(name == id ? "main" : id.substr(name.size() + 1)) {}
};

}  // namespace tonic
