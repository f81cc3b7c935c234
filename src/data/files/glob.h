#pragma once

#include <vector>

#include "core/files.h"

namespace tonic {

// The shell's patterns, for paths on a disk and on the Hub alike: *, ?, [a-z], {this,that}, and ** for any
// number of folders. A pattern that matches a folder matches all below it.
class Glob {
 public:
  explicit Glob(const Path& pattern);

  // The pattern up to its first wildcard. The paths below are relative to it.
  const Path& root() const { return root_; }

  bool matches(const Path& path) const { return test(path, /*or_below=*/false); }
  bool may_match_below(const Path& folder) const { return test(folder, /*or_below=*/true); }

 private:
  bool test(const Path& path, bool or_below) const;

  Path root_;
  std::vector<Path> alternatives_;
};

}  // namespace tonic
