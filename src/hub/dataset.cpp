#include "hub/dataset.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "hub/remote_repo.h"
#include "hub/repo_id.h"

namespace tonic {
namespace {

constexpr int64_t kBlockBytes = 2 << 20;

}  // namespace

HubDataset::HubDataset(const std::string& repo_id, const std::string& folder, int64_t cache_bytes,
                       HubSettings settings)
    : settings_(std::move(settings)),
      repo_(RepoId(repo_id).name),
      cache_(settings_.assets / "tonic" / "datasets-v1", cache_bytes) {
  require_repo_id(repo_id);
  try {
    list(RepoId(repo_id).revision, folder);
  } catch (const Error& error) {
    fail("cannot get {}: {}", repo_id, error.what());
  }
}

// A large data set takes hundreds of requests to list, so a listing is kept for as long as its commit stands.
void HubDataset::list(const std::string& revision, const std::string& folder) {
  const std::string key = fmt::format("{} {} {} {}", settings_.endpoint, repo_, revision, folder);
  const std::string name = fmt::format("listing-{:016x}", std::hash<std::string>()(key));
  if (const auto stored = cache_.find(name)) load_listing(*stored);
  if (settings_.offline) return require(!files_.empty(), "HF_HUB_OFFLINE is set, and it is not in the cache");

  // A gated data set shows its README to anyone, so access is tried on a file of data.
  RemoteRepo remote(settings_, RepoKind::dataset, repo_);
  const auto resolve = [&] {
    return remote.resolve(revision, std::ranges::max(files_, {}, &RepoFile::size).name, /*patient=*/true);
  };
  try {
    if (!files_.empty() && resolve() == commit_) return;
  } catch (const Unavailable& error) {
    fmt::print(stderr, "{}; using the cached list of the files of {}\n", error.what(), repo_);
    return;
  } catch (const Error&) {
    files_.clear();  // The file may be gone. Any other refusal comes again below.
  }
  files_ = remote.list(revision, folder);
  require(!files_.empty(), "it has no files");
  commit_ = resolve();
  std::ranges::for_each(files_, require_usable_hash);
  cache_.add(name, listing());
}

// The commit, then a line for each file.
std::string HubDataset::listing() const {
  std::ostringstream text;
  text << commit_ << '\n';
  for (const RepoFile& file : files_)
    text << file.hash << ' ' << file.size << ' ' << std::quoted(file.name) << '\n';
  return std::move(text).str();
}

void HubDataset::load_listing(const std::string& text) {
  std::istringstream lines(text);
  lines >> commit_;
  for (RepoFile file; lines >> file.hash >> file.size >> std::quoted(file.name);) files_.push_back(file);
}

HubDataset::Reader::Reader(const HubDataset& dataset, RepoFile file, std::stop_token stop)
    : dataset_(dataset), file_(std::move(file)), stop_(std::move(stop)) {}

HubDataset::Reader::~Reader() = default;

std::string HubDataset::Reader::fetch(int64_t block) try {
  const std::string name = fmt::format("{}-{}", file_.hash, block);
  const int64_t size = std::min(kBlockBytes, file_.size - block * kBlockBytes);
  if (auto stored = dataset_.cache_.find(name); stored && std::ssize(*stored) == size)
    return std::move(*stored);

  require(!dataset_.settings_.offline, "HF_HUB_OFFLINE is set, and it is not in the cache");
  if (!remote_)
    remote_ = std::make_unique<RemoteRepo>(dataset_.settings_, RepoKind::dataset, dataset_.repo_, stop_);
  std::string bytes = remote_->read(dataset_.commit_, file_, block * kBlockBytes, size);
  dataset_.cache_.add(name, bytes);
  return bytes;
} catch (const Error& error) {
  fail("cannot get {} from {}: {}", file_.name, dataset_.repo_, error.what());
}

void HubDataset::Reader::read(int64_t offset, std::span<char> out) {
  while (!out.empty()) {
    if (const int64_t index = offset / kBlockBytes; index != block_index_) {
      block_ = fetch(index);
      block_index_ = index;
    }
    const size_t copied = block_.copy(out.data(), out.size(), offset % kBlockBytes);
    require(copied > 0, "{} ends before byte {}", file_.name, offset);
    out = out.subspan(copied);
    offset += static_cast<int64_t>(copied);
  }
}

}  // namespace tonic
