#include "core/files.h"

#include <cerrno>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "core/write_watcher.h"

namespace tonic {
namespace {

[[noreturn]] void fail_to(std::string_view action, const Path& path, int cause = errno) {
  fail("cannot {} {}: {}", action, path.string(), std::generic_category().message(cause));
}

}  // namespace

MappedFile::MappedFile(const Path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  if (error) fail_to("read", path, error.value());
  if (size == 0) return;

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_to("read", path);
  const void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) fail_to("map", path, cause);
  bytes_ = {static_cast<const char*>(address), size};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

OutputFile::OutputFile(Path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to("write", path_);
  if (WriteWatcher* watcher = WriteWatcher::current()) watcher->created(path_);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

void OutputFile::write(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (written < 0 && errno != EINTR) fail_to("write", path_);
    if (written > 0) done += written;
  }
  if (WriteWatcher* watcher = WriteWatcher::current())
    watcher->appended(path_, {static_cast<const char*>(data), static_cast<size_t>(bytes)});
}

void OutputFile::finish() {
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0) fail_to("write", path_);
}

std::string read_text(const Path& path) {
  const MappedFile file(path);
  return std::string(
      file.bytes().substr(file.bytes().starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
}

void write_file(const Path& path, std::string_view contents) {
  OutputFile file(path);
  file.write(contents.data(), static_cast<int64_t>(contents.size()));
  file.finish();
}

}  // namespace tonic
