#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/files.h"

namespace tonic {

struct RepoFile {
  std::string name;
  // SHA-256 for a large file, else git's SHA-1 of the blob, in hex.
  std::string hash;
  int64_t size = 0;
};

enum class HashKind : uint8_t { git_blob, sha256 };

std::string hash_of(std::string_view contents, HashKind kind);

// Which of the two a hash is, by its length.
inline HashKind kind_of(std::string_view hash) {
  return hash.size() == 40 ? HashKind::git_blob : HashKind::sha256;
}

// Throws unless the hash is one of those, and so is safe in a path.
void require_usable_hash(const RepoFile& file);

// Whether `text` is that many lower-case hex digits.
bool is_hex(std::string_view text, size_t digits);

// The start of a file, kept on disk so that a later run can go on from it.
class PartialFile {
 public:
  explicit PartialFile(const Path& path);

  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  void sync();

 private:
  void check(bool succeeded) const;

  Path path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  int64_t size_ = 0;
};

// One repo's folder in huggingface_hub's cache:
//   blobs/HASH               contents
//   snapshots/COMMIT/NAME    a link to a blob
//   refs/REVISION            the commit that a branch or tag last meant
class RepoCache {
 public:
  RepoCache(const Path& cache, std::string repo);

  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  std::optional<std::string> commit_of(const std::string& revision) const;
  void record(const std::string& revision, const std::string& commit) const;

  // Puts `file` in a snapshot. Unless its blob is there already, `complete` must bring a partial file to its
  // full size, and that becomes the blob only if its hash is right. Processes that want the same blob take
  // turns.
  void add(const std::string& commit, const RepoFile& file,
           const std::function<void(PartialFile&)>& complete) const;

 private:
  Path folder_;
};

}  // namespace tonic
