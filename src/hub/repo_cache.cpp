#include "hub/repo_cache.h"

#include <cerrno>
#include <system_error>

#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include "core/error.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;

// Held until the returned file closes.
std::shared_ptr<FILE> lock(const Path& path) {
  fs::create_directories(path.parent_path());
  FILE* file = std::fopen(path.c_str(), "ae");
  if (file == nullptr) fail("cannot write {}: {}", path.string(), std::generic_category().message(errno));
  // Some network file systems have no locks. There the hash still catches two writers.
  while (flock(fileno(file), LOCK_EX) != 0 && errno == EINTR) {
  }
  return {file, std::fclose};
}

}  // namespace

std::string hash_of(std::string_view contents, HashKind kind) {
  const bool is_git_blob = kind == HashKind::git_blob;
  const std::shared_ptr<EVP_MD_CTX> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(context.get(), is_git_blob ? EVP_sha1() : EVP_sha256());
  const std::string header = is_git_blob ? fmt::format("blob {}{}", contents.size(), '\0') : "";
  for (const std::string_view part : {std::string_view(header), contents}) {
    EVP_DigestUpdate(context.get(), part.data(), part.size());
  }
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned int size = 0;
  EVP_DigestFinal(context.get(), digest, &size);
  return fmt::format("{:02x}", fmt::join(digest, digest + size, ""));
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

void require_usable_hash(const RepoFile& file) {
  require(is_hex(file.hash, 40) || is_hex(file.hash, 64), "the Hub gives no usable hash for {}", file.name);
}

PartialFile::PartialFile(const Path& path) : path_(path), file_(std::fopen(path.c_str(), "ae"), std::fclose) {
  check(file_ != nullptr);
  size_ = static_cast<int64_t>(fs::file_size(path));
}

void PartialFile::append(std::string_view bytes) {
  check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
  size_ += std::ssize(bytes);
}

void PartialFile::clear() {
  check(std::fflush(file_.get()) == 0 && ftruncate(fileno(file_.get()), 0) == 0);
  size_ = 0;
}

void PartialFile::sync() { check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0); }

void PartialFile::check(bool succeeded) const {
  if (!succeeded) fail("cannot write {}: {}", path_.string(), std::generic_category().message(errno));
}

RepoCache::RepoCache(const Path& cache, std::string repo)
    : folder_(cache / ("models--" + repo.replace(repo.find('/'), 1, "--"))) {}

std::optional<std::string> RepoCache::commit_of(const std::string& revision) const {
  if (is_hex(revision, 40)) return revision;
  if (!fs::is_regular_file(folder_ / "refs" / revision)) return std::nullopt;
  const std::string commit = read_text(folder_ / "refs" / revision).substr(0, 40);
  return is_hex(commit, 40) ? std::optional(commit) : std::nullopt;
}

void RepoCache::record(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const Path ref = folder_ / "refs" / revision;
  const Path aside = folder_ / fmt::format("ref-{}.incomplete", gettid());
  fs::create_directories(ref.parent_path());
  write_file(aside, commit);
  fs::rename(aside, ref);
}

void RepoCache::add(const std::string& commit, const RepoFile& file,
                    const std::function<void(PartialFile&)>& complete) const {
  const Path link = snapshot(commit) / file.name;
  if (fs::exists(link)) return;
  const auto held = lock(folder_.parent_path() / ".locks" / folder_.filename() / (file.hash + ".lock"));

  const Path blob = folder_ / "blobs" / file.hash;
  const Path aside = folder_ / "blobs" / (file.hash + ".incomplete");
  fs::create_directories(blob.parent_path());
  // The first try may have resumed from bytes that were already damaged.
  for (int tries = 0; !fs::exists(blob); ++tries) {
    require(tries < 2, "{} arrived twice with the wrong hash", file.name);
    PartialFile partial(aside);
    complete(partial);
    partial.sync();
    if (hash_of(MappedFile(aside).bytes(), kind_of(file.hash)) == file.hash) {
      fs::rename(aside, blob);
    } else {
      fs::remove(aside);
    }
  }
  if (fs::exists(link)) return;
  fs::create_directories(link.parent_path());
  fs::remove(link);  // it may be there, but dangling
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
}

}  // namespace tonic
