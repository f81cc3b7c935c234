#include "checkpoint/watched_file.h"

#include <atomic>
#include <csignal>
#include <mutex>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"

namespace tonic {

// A signal handler walks the list of these, so they are used again and never freed.
struct WatchedFile::Range {
  std::atomic<const char*> begin;
  std::atomic<const char*> end;  // Null while no file has the range.
  std::atomic<bool> has_lost_pages;
  Range* next;
};

namespace {

std::atomic<WatchedFile::Range*> first_range;
struct sigaction earlier_action;

// Maps zeros over the file whose page is missing, and the read then starts again.
void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const auto* address = static_cast<const char*>(info->si_addr);
  for (WatchedFile::Range* range = first_range; range != nullptr; range = range->next) {
    const char* end = range->end;
    const char* begin = range->begin;
    if (address < begin || address >= end) continue;
    range->has_lost_pages = true;
    constexpr int kZeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (mmap(const_cast<char*>(begin), end - begin, PROT_READ, kZeros, -1, 0) != MAP_FAILED) return;
  }
  sigaction(signal, &earlier_action, nullptr);
  raise(signal);
}

WatchedFile::Range* watch(std::string_view bytes) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (first_range == nullptr) {
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  }
  WatchedFile::Range* range = first_range;
  while (range != nullptr && range->end != nullptr) range = range->next;
  if (range == nullptr) first_range = range = new WatchedFile::Range{.next = first_range};
  range->has_lost_pages = false;
  range->begin = bytes.data();
  range->end = bytes.data() + bytes.size();
  return range;
}

}  // namespace

WatchedFile::WatchedFile(Path path)
    : path_(std::move(path)), file_(path_), descriptor_(open(path_.c_str(), O_PATH | O_CLOEXEC)) {
  struct stat status {};
  require(fstat(descriptor_, &status) == 0, "cannot keep {} open", path_.string());
  modified_ = status.st_mtim;
  range_ = bytes().empty() ? nullptr : watch(bytes());
}

WatchedFile::~WatchedFile() {
  if (range_ != nullptr) range_->end = nullptr;
  close(descriptor_);
}

void WatchedFile::require_unchanged() const {
  struct stat now {};
  require(fstat(descriptor_, &now) == 0 && now.st_size == std::ssize(bytes()) &&
              now.st_mtim.tv_sec == modified_.tv_sec && now.st_mtim.tv_nsec == modified_.tv_nsec,
          "{} changed while it was being read", path_.string());
  require(range_ == nullptr || !range_->has_lost_pages, "part of {} could not be read", path_.string());
}

}  // namespace tonic
