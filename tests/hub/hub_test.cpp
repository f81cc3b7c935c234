#include "hub/hub.h"

#include <cstdlib>
#include <future>
#include <map>
#include <optional>

#include <fmt/format.h>

#include "hub/loopback_server.h"
#include "hub/repo_id.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace tonic {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

struct MockFile {
  std::string contents;
  std::string hash;
};

// The hashes are those of `git hash-object` and `sha256sum`.
const MockFile kConfig{"{}", "9e26dfeeb6e641a33dae4961196235bdb965b21b"};
const MockFile kIndex{R"({"weight_map": {"w": "part-1.safetensors"}})",
                      "fdd6a7e3241fbd327e81722dfa7055fdcb18f449"};
const MockFile kWeights{"0123456789", "84d89877f0d4041efb6bf91a16f0248f2fd573e6af05c19f96bedb9f882f7882"};

std::string reply(int status, const std::string& headers = "", const std::string& body = "") {
  return fmt::format("HTTP/1.1 {} Mock\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", status,
                     body.size(), headers, body);
}

// What lies in `text` between `before` and `after`, or nothing.
std::string between(const std::string& text, std::string_view before, std::string_view after) {
  const size_t at = text.find(before);
  if (at == std::string::npos) return {};
  const std::string rest = text.substr(at + before.size());
  return rest.substr(0, rest.find(after));
}

// A hub that lists one file a page, redirects small files within its origin and large ones to a second
// server.
class HubTest : public ::testing::Test {
 protected:
  HubTest() { setenv("no_proxy", "127.0.0.1", 1); }

  Path pull(const PullOptions& options = {}) const { return pull_model("owner/name", options, settings); }
  Path repo_folder() const { return cache / "models--owner--name"; }
  Path partial_weights() const { return repo_folder() / "blobs" / (kWeights.hash + ".incomplete"); }

  std::string list_page(size_t page) const {
    const auto& [name, file] = *std::next(files.begin(), static_cast<ptrdiff_t>(page));
    const std::string object = fmt::format(R"("oid": "{}", "size": {})", file.hash, file.contents.size());
    const std::string link =
        fmt::format("Link: <{}/api/tree?page={}>; rel=\"next\"\r\n", hub.url(), page + 1);
    return reply(
        200, page + 1 < files.size() ? link : "",
        fmt::format(R"([{{"type": "directory", "path": "onnx"}}, {{"type": "file", "path": "{}", {}}}])",
                    name, file.hash.size() == 64 ? R"("oid": "pointer", "lfs": {)" + object + "}" : object));
  }

  std::string answer_as_hub(const std::string& request) {
    if (const auto forced = interfere(request)) return *forced;
    const std::string path = between(request, " ", " ");
    const std::string name = Path(path).filename();
    if (path.starts_with("/api/")) return list_page(std::stoul("0" + between(request, "page=", " ")));
    if (request.starts_with("HEAD")) return reply(200, "X-Repo-Commit: " + commit + "\r\n");
    if (path.starts_with("/small/")) return reply(200, "", files.at(name).contents);
    const std::string place = files.at(name).hash.size() == 64 ? storage.url() : "/small";
    return reply(302, "Location: " + place + "/" + name + "\r\n", "moved");
  }

  std::string answer_as_storage(const std::string& request) const {
    const std::string offset = ranges ? between(request, "Range: bytes=", "-") : "";
    const std::string body = files.at(between(request, " /", " ")).contents.substr(std::stoul("0" + offset));
    const std::string whole = reply(offset.empty() ? 200 : 206, "", body);
    return whole.substr(0, whole.size() - body.size() + bytes_per_connection);
  }

  void always_answer(const std::string& answer) {
    interfere = [answer](const std::string&) { return answer; };
  }

  // The Hub refuses a bad token even for a public repo.
  void accept_only(const std::string& token, bool is_public) {
    interfere = [=](const std::string& request) -> std::optional<std::string> {
      const std::string given = between(request, "Bearer ", "\r");
      if (given == token || (given.empty() && is_public)) return std::nullopt;
      return reply(401, given.empty() ? "X-Error-Message: Invalid username or password.\r\n"
                                      : "X-Error-Message: Invalid credentials in Authorization header\r\n");
    };
  }

  std::map<std::string, MockFile> files = {{"config.json", kConfig},
                                           {"model.safetensors", kWeights},
                                           {"pytorch_model.bin", kWeights},
                                           {"run.py", kConfig}};
  std::string commit = std::string(40, 'a');
  bool ranges = true;
  size_t bytes_per_connection = 100;
  std::function<std::optional<std::string>(const std::string&)> interfere = [](auto&) {
    return std::nullopt;
  };

  ScratchFolder cache;
  LoopbackServer storage{[this](const std::string& request) { return answer_as_storage(request); }};
  LoopbackServer hub{[this](const std::string& request) { return answer_as_hub(request); }};
  HubSettings settings{.endpoint = hub.url(), .cache = cache.path(), .token = "dummy", .retry_wait = {}};
};

TEST_F(HubTest, FillsTheCacheAsHuggingFaceHubDoes) {
  std::map<std::string, int64_t> arrived;
  const Path folder =
      pull({.progress = [&](const std::string& file, int64_t done, int64_t) { arrived[file] = done; }});
  EXPECT_EQ(folder, repo_folder() / "snapshots" / commit);
  EXPECT_EQ(read_text(repo_folder() / "refs/main"), commit);
  EXPECT_EQ(fs::read_symlink(folder / "model.safetensors"), "../../blobs/" + kWeights.hash);
  EXPECT_EQ(read_text(folder / "model.safetensors"), kWeights.contents);
  EXPECT_EQ(arrived, (std::map<std::string, int64_t>{{"config.json", 2}, {"model.safetensors", 10}}));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 2);
}

TEST_F(HubTest, TheTokenGoesOnlyToTheHubsOrigin) {
  pull();
  const auto at_hub = hub.take_requests();
  EXPECT_THAT(at_hub, Contains(HasSubstr("/small/config.json")));
  EXPECT_THAT(at_hub, Each(HasSubstr("Authorization: Bearer dummy")));
  EXPECT_THAT(storage.take_requests(), ::testing::ElementsAre(Not(HasSubstr("dummy"))));
}

TEST_F(HubTest, TakesTheShardsThatTheIndexNames) {
  files = {{"config.json", kConfig},
           {"consolidated.safetensors", kWeights},
           {"model.safetensors.index.json", kIndex},
           {"part-1.safetensors", kWeights}};
  EXPECT_FALSE(fs::exists(pull({.weights = false}) / "part-1.safetensors"));
  EXPECT_TRUE(fs::exists(pull() / "part-1.safetensors"));
  EXPECT_FALSE(fs::exists(pull() / "consolidated.safetensors"));
}

TEST_F(HubTest, ATokenizerNeedsNoModelBesideIt) {
  files = {{"tokenizer.json", kConfig}};
  EXPECT_TRUE(fs::exists(pull({.weights = false}) / "tokenizer.json"));
  EXPECT_ERROR(pull(), "it has no config.json");
}

TEST_F(HubTest, ANewCommitReusesUnchangedFiles) {
  pull();
  commit = std::string(40, 'b');
  EXPECT_EQ(read_text(pull() / "model.safetensors"), kWeights.contents);
  EXPECT_EQ(read_text(repo_folder() / "refs/main"), commit);
  EXPECT_EQ(storage.take_requests().size(), 1);
}

TEST_F(HubTest, EncodesARevision) {
  pull_model("owner/name@refs/pr/1", {}, settings);
  EXPECT_THAT(hub.take_requests()[0], HasSubstr("/owner/name/resolve/refs%2Fpr%2F1/config.json"));
  EXPECT_EQ(read_text(repo_folder() / "refs/refs/pr/1"), commit);
}

TEST_F(HubTest, ResumesForAsLongAsItMakesProgress) {
  bytes_per_connection = 1;
  EXPECT_EQ(read_text(pull() / "model.safetensors"), kWeights.contents);
  EXPECT_THAT(storage.take_requests(), Contains(HasSubstr("Range: bytes=9-")));
}

TEST_F(HubTest, KeepsAPartialFileForTheNextRun) {
  ranges = false;
  bytes_per_connection = 4;
  EXPECT_ERROR(pull(), "cannot get owner/name: " + storage.url());
  EXPECT_EQ(read_text(partial_weights()), "0123");
  EXPECT_FALSE(fs::exists(repo_folder() / "refs/main"));

  ranges = true;
  storage.take_requests();
  EXPECT_EQ(read_text(pull() / "model.safetensors"), kWeights.contents);
  EXPECT_THAT(storage.take_requests()[0], HasSubstr("Range: bytes=4-"));
}

TEST_F(HubTest, StartsAgainAfterADamagedPartialFile) {
  fs::create_directories(partial_weights().parent_path());
  write_file(partial_weights(), "xx");
  EXPECT_EQ(read_text(pull() / "model.safetensors"), kWeights.contents);
}

TEST_F(HubTest, KeepsNothingWithTheWrongHash) {
  files["model.safetensors"].contents = "9876543210";
  EXPECT_ERROR(pull(), "model.safetensors arrived twice with the wrong hash");
  EXPECT_FALSE(fs::exists(partial_weights()));
  EXPECT_FALSE(fs::exists(repo_folder() / "blobs" / kWeights.hash));
}

TEST_F(HubTest, RetriesServerErrorsAndRateLimits) {
  interfere = [count = 0](const std::string&) mutable -> std::optional<std::string> {
    if (count++ % 4 >= 2) return std::nullopt;
    return count % 4 == 1 ? reply(503) : reply(429, "RateLimit: \"api\";r=0;t=0\r\n");
  };
  EXPECT_EQ(read_text(pull() / "model.safetensors"), kWeights.contents);
}

// A wait this long is not sat out, so the pull succeeds only if the window is passed over.
TEST_F(HubTest, TheRateLimitsWindowCountsOnlyOnceItIsSpent) {
  const auto answer_once = [&](const std::string& answer) {
    interfere = [once = std::optional(answer)](const std::string&) mutable {
      return std::exchange(once, {});
    };
    fs::remove_all(repo_folder());
  };
  for (const std::string& answer : {reply(503, "RateLimit: \"api\";r=0;t=9999\r\n"),
                                    reply(429, "RateLimit: \"api\";r=20;t=9999\r\nRetry-After: 0\r\n"),
                                    reply(429, "RateLimit: \"api\"; r=0; t=0\r\nRetry-After: 9999\r\n")}) {
    answer_once(answer);
    EXPECT_EQ(read_text(pull() / "model.safetensors"), kWeights.contents) << answer;
  }
  answer_once(reply(503, "RateLimit: \"api\";r=20;t=0\r\nRetry-After: 9999\r\n"));
  EXPECT_ERROR(pull(), "answers 503");
}

TEST_F(HubTest, APublicModelComesWithoutAnExpiredToken) {
  accept_only("renewed", /*is_public=*/true);
  EXPECT_EQ(read_text(pull() / "model.safetensors"), kWeights.contents);
  EXPECT_THAT(hub.take_requests(), Contains(HasSubstr("Bearer")).Times(1));
}

TEST_F(HubTest, AnExpiredTokenIsNamedAndTheCacheServes) {
  accept_only("renewed", /*is_public=*/false);
  EXPECT_ERROR(pull(), R"(the Hub refuses HF_TOKEN: "Invalid credentials in Authorization header")");
  settings.token_file = cache / "token";
  EXPECT_ERROR(pull(), "run `hf auth login`");

  write_file(settings.token_file, "renewed\n");
  const Path folder = pull();

  accept_only("renewed again", /*is_public=*/false);
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(pull(), folder);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::ContainsRegex("refuses the token in .*using the cached owner/name"));
}

TEST_F(HubTest, GivesUpOnAnEndlessWaitOrRedirect) {
  always_answer(reply(429, "RateLimit: \"api\";r=0;t=9999\r\n"));
  EXPECT_ERROR(pull(), "too many requests");
  EXPECT_EQ(hub.take_requests().size(), 1);
  always_answer(reply(302, "Location: /again\r\n"));
  EXPECT_ERROR(pull(), "redirects more than");
}

TEST_F(HubTest, WorksFromTheCacheWhenOfflineOrTheHubIsDown) {
  pull({.weights = false});
  settings.offline = true;
  EXPECT_ERROR(pull(), "HF_HUB_OFFLINE");
  settings.offline = false;
  const Path folder = pull();

  always_answer("");
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(pull(), folder);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("using the cached owner/name"));
  hub.take_requests();
  settings.offline = true;
  EXPECT_EQ(pull(), folder);
  EXPECT_THAT(hub.take_requests(), IsEmpty());
}

TEST_F(HubTest, TwoPullsAtOnceDownloadOnce) {
  auto other = std::async(std::launch::async, [&] { return pull(); });
  EXPECT_EQ(pull(), other.get());
  EXPECT_EQ(storage.take_requests().size(), 1);
}

TEST_F(HubTest, ExplainsRefusals) {
  files.erase("model.safetensors");
  EXPECT_ERROR(pull(), "no model.safetensors");
  always_answer(reply(403, "X-Error-Code: GatedRepo\r\n"));
  EXPECT_ERROR(pull(),
               "it is gated; accept its terms at " + hub.url() + "/owner/name and check that HF_TOKEN");
  always_answer(reply(404, "X-Error-Code: RevisionNotFound\r\n"));
  EXPECT_ERROR(pull(), "no such branch");
  always_answer(reply(401));
  settings.token.clear();
  EXPECT_ERROR(pull(), "no such model on the Hub; if it is private, set HF_TOKEN");
}

TEST_F(HubTest, NothingFromTheHubBecomesAPathUnchecked) {
  files["config.json"].hash = "../outside";
  EXPECT_ERROR(pull(), "no usable hash");
  commit = "../outside";
  EXPECT_ERROR(pull(), "does not answer as the Hub does");
}

TEST(RepoId, IsOwnerAndName) {
  for (const char* id : {"a/b", "Org-1/model_v0.5@main"}) EXPECT_TRUE(is_repo_id(id)) << id;
  for (const char* id :
       {"", "a", "/a", "a/", "./a", "a/..", "a/b/c", "a/b c", "a--b/c", "a/b@", "a/b@../c"}) {
    EXPECT_FALSE(is_repo_id(id)) << id;
  }
}

TEST(RepoId, TakesTheHubsSpellingsOfARevision) {
  const std::map<std::string, std::string> revisions = {
      {"a/b", "main"},
      {"a/b@v1", "v1"},
      {"a/b@~parquet", "refs/convert/parquet"},
      {"a/b@refs/convert/parquet", "refs/convert/parquet"},
      {"a/b@refs%2Fconvert%2fparquet", "refs/convert/parquet"},
      {"a/b@refs/pr/12", "refs/pr/12"}};
  for (const auto& [id, revision] : revisions) {
    EXPECT_TRUE(is_repo_id(id)) << id;
    EXPECT_EQ(RepoId(id).revision, revision);
    for (const char* path : {"", "/", "/refs/pr/1@x/*.parquet"})
      EXPECT_EQ(leading_repo_id(id + path), id) << path;
  }
  EXPECT_FALSE(is_repo_id("a/b@x%2F..%2Fc"));
}

TEST(HubSettings, FollowTheEnvironment) {
  const ScratchFolder home;
  for (const char* name :
       {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"}) {
    unsetenv(name);
  }
  setenv("HF_HOME", home.path().c_str(), 1);
  setenv("HF_ENDPOINT", "http://127.0.0.1/mirror/", 1);
  setenv("HF_HUB_OFFLINE", "Yes", 1);
  write_file(home / "token", "stored\r\n");
  const HubSettings settings = HubSettings::from_environment();
  EXPECT_EQ(settings.cache, home / "hub");
  EXPECT_EQ(settings.endpoint, "http://127.0.0.1/mirror");
  EXPECT_EQ(settings.token, "stored");
  EXPECT_TRUE(settings.offline);
  setenv("HF_TOKEN", "given", 1);
  EXPECT_EQ(HubSettings::from_environment().token, "given");
}

}  // namespace
}  // namespace tonic
