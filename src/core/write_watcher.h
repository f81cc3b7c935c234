#pragma once

#include <string_view>

#include "core/files.h"

namespace tonic {

// While it lives, it is shown what this thread writes through any OutputFile. A thread has one at a time.
class WriteWatcher {
 public:
  WriteWatcher() { current_ = this; }
  WriteWatcher(const WriteWatcher&) = delete;
  virtual ~WriteWatcher() { current_ = nullptr; }

  virtual void created(const Path& file) = 0;
  virtual void appended(const Path& file, std::string_view bytes) = 0;

  static WriteWatcher* current() { return current_; }

 private:
  static inline thread_local WriteWatcher* current_ = nullptr;
};

}  // namespace tonic
