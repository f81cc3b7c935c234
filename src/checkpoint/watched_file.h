#pragma once

#include <ctime>
#include <string_view>

#include "core/files.h"

namespace tonic {

// A mapped file that another program may rewrite or shorten while it is being read. Pages that are gone read
// as zeros, where the process would otherwise die of SIGBUS. So what was read counts only once
// require_unchanged() has passed.
class WatchedFile {
 public:
  explicit WatchedFile(Path path);
  WatchedFile(const WatchedFile&) = delete;
  ~WatchedFile();

  std::string_view bytes() const { return file_.bytes(); }

  // A file that was removed or replaced passes, because the mapping still has what it held.
  void require_unchanged() const;

  struct Range;

 private:
  Path path_;
  MappedFile file_;
  int descriptor_;
  timespec modified_{};
  Range* range_;
};

}  // namespace tonic
