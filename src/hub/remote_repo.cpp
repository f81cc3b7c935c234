#include "hub/remote_repo.h"

#include <algorithm>
#include <cctype>
#include <thread>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/json.h"

namespace tonic {
namespace {

std::string percent_encode(std::string_view text) {
  std::string encoded;
  for (const unsigned char byte : text) {
    const bool is_safe = std::isalnum(byte) != 0 || byte == '-' || byte == '.' || byte == '_';
    encoded += is_safe ? std::string(1, static_cast<char>(byte)) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

// The address in `Link: <ADDRESS>; rel="next"`, or nothing.
std::string next_page(const HttpReply& reply) {
  std::string link = reply.header("link");
  const size_t relation = link.find("rel=\"next\"");
  if (relation == std::string::npos) return {};
  link.erase(0, link.rfind('<', relation) + 1);
  return link.substr(0, link.find('>'));
}

// Names and hashes become paths in the cache, so they are checked here.
void add_files(const Json& page, std::map<std::string, RepoFile>& files) try {
  for (const Json& entry : page.get_ref<const Json::array_t&>()) {
    const std::string name = entry.at("path");
    if (entry.at("type") != "file" || name.find('/') != std::string::npos || name.starts_with('.')) continue;
    const Json& contents = entry.contains("lfs") && entry["lfs"].is_object() ? entry["lfs"] : entry;
    const RepoFile file{.name = name, .hash = contents.at("oid"), .size = contents.at("size")};
    require(is_hex(file.hash, 40) || is_hex(file.hash, 64), "the Hub gives no usable hash for {}", name);
    files[name] = file;
  }
} catch (const Json::exception& error) {
  fail("the Hub's list of files is malformed: {}", error.what());
}

}  // namespace

RemoteRepo::RemoteRepo(const HubSettings& settings, std::string repo)
    : settings_(settings), repo_(std::move(repo)), client_(settings) {}

std::string RemoteRepo::resolve(const std::string& revision, const std::string& probe, bool patient) {
  HttpReply reply;
  const auto ask = [&] { reply = client_.head(file_url(revision, probe)); };
  patient ? retry(ask) : ask();
  check(reply, probe);
  std::string commit = reply.header("x-repo-commit");
  // A captive portal answers like this, and the cache should serve then too.
  if (!is_hex(commit, 40)) throw TransientError(settings_.endpoint + " does not answer as the Hub does");
  return commit;
}

std::map<std::string, RepoFile> RemoteRepo::list(const std::string& commit) {
  constexpr size_t kMaxPageBytes = 64 << 20;
  constexpr int kMaxPages = 1000;
  std::map<std::string, RepoFile> files;
  std::string url = fmt::format("{}/api/models/{}/tree/{}", settings_.endpoint, repo_, commit);
  for (int pages = 0; !url.empty(); ++pages) {
    require(pages < kMaxPages, "the Hub's list of files has more than {} pages", kMaxPages);
    HttpReply reply;
    std::string page;
    retry([&] {
      page.clear();
      reply = client_.get(url, 0, [&](int /*status*/, std::string_view bytes) {
        require(page.append(bytes).size() <= kMaxPageBytes, "the Hub's list of files is too long");
      });
    });
    check(reply, "list of files");
    add_files(parse_json(page, "the Hub's list of files"), files);
    url = next_page(reply);
  }
  return files;
}

void RemoteRepo::download(const std::string& commit, const RepoFile& file, PartialFile& partial,
                          const std::function<void(int64_t)>& on_progress) {
  if (partial.size() > file.size) partial.clear();
  on_progress(partial.size());
  int64_t furthest = partial.size();
  const auto attempt = [&] {
    if (partial.size() == file.size) return;
    bool started = false;
    const auto store = [&](int status, std::string_view bytes) {
      // 200 means that the server ignored the range.
      if (!std::exchange(started, true) && status == 200) partial.clear();
      require(partial.size() + std::ssize(bytes) <= file.size, "{} is longer than the Hub says", file.name);
      partial.append(bytes);
      furthest = std::max(furthest, partial.size());
      on_progress(partial.size());
    };
    check(client_.get(file_url(commit, file.name), partial.size(), store), file.name);
    if (partial.size() < file.size) throw TransientError(file.name + " ends early");
  };
  retry(attempt, furthest);
}

void RemoteRepo::retry(const std::function<void()>& attempt, const int64_t& progress) const {
  constexpr int kMaxRetries = 4;
  constexpr std::chrono::minutes kLongestWait{5};
  for (int failures = 0;; ++failures) {
    const int64_t before = progress;
    try {
      return attempt();
    } catch (const TransientError& error) {
      if (progress != before) failures = 0;
      if (failures == kMaxRetries || error.wait > kLongestWait) throw;
      std::this_thread::sleep_for(error.wait + settings_.retry_wait * (1 << failures));
    }
  }
}

std::string RemoteRepo::file_url(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo_, percent_encode(revision),
                     percent_encode(name));
}

void RemoteRepo::check(const HttpReply& reply, const std::string& file) const {
  if (reply.status < 400) return;
  const std::string code = reply.header("x-error-code");
  const std::string_view advice = settings_.token.empty() ? "set HF_TOKEN" : "check that HF_TOKEN has access";
  require(code != "GatedRepo", "it is gated; accept its terms at {}/{} and {}", settings_.endpoint, repo_,
          advice);
  require(code != "RevisionNotFound", "it has no such branch, tag or commit");
  require(code != "EntryNotFound", "it has no {}", file);
  require(code != "RepoNotFound" && reply.status != 401,
          "there is no such model on the Hub; if it is private, {}", advice);
  fail("the Hub answers {} for its {}", reply.status, file);
}

}  // namespace tonic
