#include "hub/remote_repo.h"

#include <algorithm>
#include <cctype>
#include <condition_variable>
#include <mutex>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/json.h"

namespace tonic {
namespace {

constexpr int kFewRetries = 4;

std::string percent_encode(std::string_view text, std::string_view kept = "-._") {
  std::string encoded;
  for (const unsigned char byte : text) {
    const bool is_safe = std::isalnum(byte) != 0 || kept.find(static_cast<char>(byte)) != kept.npos;
    encoded += is_safe ? std::string(1, static_cast<char>(byte)) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

std::string encode_path(std::string_view path) { return percent_encode(path, "-._/"); }

// The address in `Link: <ADDRESS>; rel="next"`, or nothing.
std::string next_page(const HttpReply& reply) {
  std::string link = reply.header("link");
  const size_t relation = link.find("rel=\"next\"");
  if (relation == std::string::npos) return {};
  link.erase(0, link.rfind('<', relation) + 1);
  return link.substr(0, link.find('>'));
}

void add_files(const Json& page, std::vector<RepoFile>& files) try {
  for (const Json& entry : page.get_ref<const Json::array_t&>()) {
    if (entry.at("type") != "file") continue;
    const Json& contents = entry.contains("lfs") && entry["lfs"].is_object() ? entry["lfs"] : entry;
    files.push_back({.name = entry.at("path"), .hash = contents.at("oid"), .size = contents.at("size")});
  }
} catch (const Json::exception& error) {
  fail("the Hub's list of files is malformed: {}", error.what());
}

}  // namespace

RemoteRepo::RemoteRepo(const HubSettings& settings, RepoKind kind, std::string repo, std::stop_token stop)
    : settings_(settings), kind_(kind), repo_(std::move(repo)), stop_(std::move(stop)), client_(settings) {}

std::string RemoteRepo::resolve(const std::string& revision, const std::string& probe, bool patient) {
  HttpReply reply;
  const auto ask = [&] { reply = head(file_url(revision, probe)); };
  patient ? retry(kFewRetries, ask) : ask();
  std::string commit = reply.header("x-repo-commit");
  if (commit.empty() || reply.header("x-error-code") != "EntryNotFound") check(reply, probe);
  // A captive portal answers like this, and the cache should serve then too.
  if (!is_hex(commit, 40)) throw TransientError(settings_.endpoint + " does not answer as the Hub does");
  return commit;
}

std::vector<RepoFile> RemoteRepo::list(const std::string& revision, const std::string& folder) {
  constexpr size_t kMaxPageBytes = 64 << 20;
  constexpr int kMaxPages = 10000;
  std::vector<RepoFile> files;
  std::string url = api_url("tree", revision);
  if (!folder.empty()) url += "/" + encode_path(folder);
  url += "?recursive=true";
  for (int pages = 0; !url.empty(); ++pages) {
    require(pages < kMaxPages, "the Hub's list of files has more than {} pages", kMaxPages);
    HttpReply reply;
    std::string page;
    retry(kFewRetries, [&] {
      page.clear();
      reply = get(url, "", [&](int /*status*/, std::string_view bytes) {
        require(page.append(bytes).size() <= kMaxPageBytes, "the Hub's list of files is too long");
      });
    });
    check(reply, folder.empty() ? "list of files" : "folder " + folder);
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
    const std::string range = partial.size() > 0 ? fmt::format("{}-", partial.size()) : "";
    check(get(file_url(commit, file.name), range, store), file.name);
    if (partial.size() < file.size) throw TransientError(file.name + " ends early");
  };
  retry(kFewRetries, attempt, furthest);
}

std::string RemoteRepo::read(const std::string& commit, const RepoFile& file, int64_t offset, int64_t size) {
  constexpr int kManyRetries = 16;
  struct Enough : std::exception {};
  std::string part;
  int64_t received = 0;
  const auto attempt = [&] {
    if (received == size) return;
    std::optional<int64_t> unwanted;  // A server that ignores the range starts with the bytes before it.
    const auto store = [&](int status, std::string_view bytes) {
      require(!stop_.stop_requested(), "stopped");
      if (!unwanted) unwanted = status == 200 ? offset + received : 0;
      const int64_t skipped = std::min(*unwanted, std::ssize(bytes));
      *unwanted -= skipped;
      bytes.remove_prefix(skipped);
      const bool is_too_much = std::ssize(bytes) > size - received;
      received = std::ssize(part.append(bytes.substr(0, size - received)));
      if (is_too_much) throw Enough();
    };
    const std::string range = fmt::format("{}-{}", offset + received, offset + size - 1);
    try {
      const std::string url = file_url(commit, file.name);
      check(size == file.size ? get(url, range, store) : get_part(url, range, store), file.name);
    } catch (const Enough&) {
      return;
    }
    if (received < size) throw TransientError(file.name + " ends early");
  };
  retry(kManyRetries, attempt, received);
  return part;
}

HttpReply RemoteRepo::head(const std::string& url) {
  return with_any_token([&] { return client_.head(url); });
}

HttpReply RemoteRepo::get(const std::string& url, const std::string& range, const HttpClient::Sink& sink) {
  return with_any_token([&] { return client_.get(url, range, sink); });
}

// The Hub allows a few thousand redirects in five minutes, so each is used until it expires or fails. It is
// asked for without a range, since otherwise the signature may hold for that range alone.
HttpReply RemoteRepo::get_part(const std::string& url, const std::string& range,
                               const HttpClient::Sink& sink) {
  const auto follow = [&] {
    HttpReply reply = get(redirect_, range, sink);
    if (reply.status < 400) redirected_url_ = url;
    return reply;
  };
  if (std::exchange(redirected_url_, {}) == url) {
    if (HttpReply reply = follow(); reply.status < 400) return reply;
  }
  HttpReply described = head(url);
  if (described.status >= 400) return described;
  redirect_ = described.location;
  return follow();
}

HttpReply RemoteRepo::with_any_token(const std::function<HttpReply()>& request) {
  HttpReply reply = request();
  const auto is_refused = [&] { return reply.status == 401 && reply.is_authorized; };
  if (!is_refused()) return reply;
  if (std::string saved = settings_.saved_token();
      !saved.empty() && saved != client_.token() && saved != refused_token_) {
    client_.set_token(std::move(saved));
    reply = request();
    if (!is_refused()) return reply;
  }

  if (!client_.token().empty()) {
    refused_token_ = client_.token();
    const bool is_saved = !settings_.token_file.empty();
    token_trouble_ = fmt::format("the Hub refuses {}{}; if it has expired, {}",
                                 is_saved ? "the token in " + settings_.token_file.string() : "HF_TOKEN",
                                 reply.explanation(), is_saved ? "run `hf auth login`" : "set another");
    if (may_go_without_token_) {
      client_.set_token({});
      reply = request();
      if (!is_refused()) {
        static std::once_flag warned;  // A data set has a RemoteRepo for each file.
        std::call_once(warned, [&] { fmt::print(stderr, "{}; going on without it\n", token_trouble_); });
      }
    }
  }
  if (is_refused() && !token_trouble_.empty()) throw Unavailable(token_trouble_);
  return reply;
}

void RemoteRepo::retry(int max_retries, const std::function<void()>& attempt, const int64_t& progress) const {
  using std::chrono::seconds;
  constexpr int kMaxDoublings = 7;
  constexpr std::chrono::minutes kLongestAskedWait{5};
  constexpr seconds kNoticeableWait{5};
  for (int failures = 0;; ++failures) {
    const int64_t before = progress;
    try {
      return attempt();
    } catch (const TransientError& error) {
      if (progress != before) failures = 0;
      if (failures == max_retries || error.wait > kLongestAskedWait) throw;
      const auto wait = error.wait + settings_.retry_wait * (1 << std::min(failures, kMaxDoublings));
      if (wait >= kNoticeableWait) {
        fmt::print(stderr, "{}; trying again in {} s\n", error.what(), wait / seconds(1));
      }
      std::mutex unshared;
      std::unique_lock lock(unshared);
      std::condition_variable_any().wait_for(lock, stop_, wait, [] { return false; });
      require(!stop_.stop_requested(), "stopped");
    }
  }
}

std::string RemoteRepo::repo_url() const {
  if (kind_ == RepoKind::model) return fmt::format("{}/{}", settings_.endpoint, repo_);
  return fmt::format("{}/{}s/{}", settings_.endpoint, name_of(kind_), repo_);
}

std::string RemoteRepo::api_url() const {
  return fmt::format("{}/api/{}s/{}", settings_.endpoint, name_of(kind_), repo_);
}

std::string RemoteRepo::api_url(std::string_view action, const std::string& revision) const {
  return fmt::format("{}/{}/{}", api_url(), action, percent_encode(revision));
}

std::string RemoteRepo::file_url(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/resolve/{}/{}", repo_url(), percent_encode(revision), encode_path(name));
}

void RemoteRepo::check(const HttpReply& reply, const std::string& file) const {
  if (reply.status < 400) return;
  const std::string code = reply.header("x-error-code");
  require(code != "RevisionNotFound", "it has no such branch, tag or commit");
  require(code != "EntryNotFound", "it has no {}", file);
  const char* advice = client_.token().empty() ? "set HF_TOKEN" : "check that HF_TOKEN has access";
  if (code == "GatedRepo")
    throw Unavailable(fmt::format("it is gated; accept its terms at {} and {}", repo_url(), advice));
  // To a request without a token, the Hub does not tell a private repo from none.
  if (code == "RepoNotFound" || (reply.status == 401 && reply.is_authorized)) {
    throw Unavailable(fmt::format("there is no such {} on the Hub; if it is private, {}",
                                  kind_ == RepoKind::dataset ? "data set" : name_of(kind_), advice));
  }
  throw Unavailable(fmt::format("the Hub answers {} for its {}{}", reply.status, file, reply.explanation()));
}

}  // namespace tonic
