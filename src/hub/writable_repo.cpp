#include "hub/writable_repo.h"

#include <algorithm>

#include <nlohmann/json.hpp>
#include <openssl/evp.h>

#include "core/sizes.h"

namespace tonic {
namespace {

// Half a minute in all, since giving up loses the parts of a file that have been sent.
constexpr int kUploadRetries = 6;
constexpr int kConflict = 409;

std::string base64(std::string_view bytes) {
  std::string text(4 * ceil_div(std::ssize(bytes), 3), '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(bytes.data()), static_cast<int>(bytes.size()));
  return text;
}

Json parse_reply(std::string_view body) { return parse_json(body, "the Hub's reply"); }

// A part's address is under its number, which may have leading zeros.
std::map<int64_t, std::string> part_urls(const Json& header) {
  std::map<int64_t, std::string> urls;
  for (const auto& [key, url] : header.items()) {
    const int64_t number = std::strtol(key.c_str(), nullptr, 10);
    if (number > 0) urls[number] = url;
  }
  return urls;
}

}  // namespace

WritableRepo::WritableRepo(const HubSettings& settings, RepoKind kind, std::string repo)
    : RemoteRepo(settings, kind, std::move(repo)) {
  may_go_without_token_ = false;
}

bool WritableRepo::create(bool is_public) {
  // A token for a single repo may not create any, so this looks first.
  HttpReply found;
  const auto look = [&] {
    std::string body;
    found = get(api_url(), "", [&](int /*status*/, std::string_view bytes) { body += bytes; });
    found.body = std::move(body);
  };
  retry(kUploadRetries, look);
  if (found.status != 200) {
    const size_t slash = repo_.find('/');
    const Json request = {{"organization", repo_.substr(0, slash)},
                          {"name", repo_.substr(slash + 1)},
                          {"type", name_of(kind_)},
                          {"private", !is_public},
                          {"visibility", is_public ? "public" : "private"}};
    const char* purpose = kind_ == RepoKind::kernel
                              ? "create it (which for kernels takes Hugging Face's approval)"
                              : "create it";
    post(settings_.endpoint + "/api/repos/create", request, purpose, kConflict);
    retry(kUploadRetries, [&] {
      look();
      if (found.status != 200)
        throw TransientError("it does not appear on the Hub: check that HF_TOKEN may read it");
    });
  }
  return parse_reply(found.body).at("private") != true;
}

void WritableRepo::create_branch(const std::string& branch) {
  post(api_url("branch", branch), Json::object(), "create the branch " + branch, kConflict);
}

void WritableRepo::classify(const std::string& branch, std::span<NewFile> files) {
  constexpr size_t kFilesAtOnce = 256;
  constexpr size_t kSampleBytes = 512;
  constexpr size_t kMaxInlineBytes = 100 << 20;
  while (!files.empty()) {
    const std::span<NewFile> batch = files.first(std::min(kFilesAtOnce, files.size()));
    files = files.subspan(batch.size());
    Json request;
    for (const NewFile& file : batch) {
      request["files"].push_back({{"path", file.name},
                                  {"size", file.contents.size()},
                                  {"sample", base64(file.contents.substr(0, kSampleBytes))}});
    }
    const Json reply = parse_reply(post(api_url("preupload", branch), request, "take new files").body);
    for (NewFile& file : batch) {
      const Json& answers = reply.at("files");
      const auto answer = std::find_if(answers.begin(), answers.end(),
                                       [&](const Json& one) { return one.at("path") == file.name; });
      require(answer != answers.end(), "the Hub does not say how to send {}", file.name);
      require(!answer->value("shouldIgnore", false), "its .gitignore excludes {}", file.name);
      if (answer->at("uploadMode") == "lfs" && !file.contents.empty()) {
        file.sha256 = hash_of(file.contents, HashKind::sha256);
      } else {
        require(file.contents.size() <= kMaxInlineBytes, "the Hub does not take {} as a large file",
                file.name);
      }
    }
  }
}

bool WritableRepo::store(const std::string& branch, const NewFile& file,
                         const std::function<void(int64_t)>& on_progress) {
  const std::string purpose = "store " + file.name;
  const Json object = {{"oid", file.sha256}, {"size", file.contents.size()}};
  const Json request = {{"operation", "upload"},
                        {"transfers", {"basic", "multipart"}},
                        {"hash_algo", "sha256"},
                        {"ref", {{"name", branch}}},
                        {"objects", Json::array({object})}};
  const Json answer = parse_reply(post_lfs(repo_url() + ".git/info/lfs/objects/batch", request, purpose).body)
                          .at("objects")
                          .at(0);
  if (answer.contains("error"))
    fail("the Hub will not {}: {}", purpose, answer["error"].at("message").dump());
  const Json actions = answer.value("actions", Json());
  if (!actions.contains("upload")) return false;

  const Json& upload = actions["upload"];
  if (upload.value("header", Json()).contains("chunk_size")) {
    store_parts(upload, file, on_progress);
  } else {
    send({.method = "PUT",
          .url = upload.at("href"),
          .body = file.contents,
          .authorized = false,
          .progress = on_progress},
         purpose);
  }
  if (actions.contains("verify")) post_lfs(actions["verify"].at("href"), object, "verify " + file.name);
  return true;
}

void WritableRepo::store_parts(const Json& action, const NewFile& file,
                               const std::function<void(int64_t)>& on_progress) {
  const Json& stated = action["header"]["chunk_size"];
  const int64_t part_bytes = stated.is_string() ? std::strtol(stated.get<std::string>().c_str(), nullptr, 10)
                                                : stated.get<int64_t>();
  const std::map<int64_t, std::string> urls = part_urls(action["header"]);
  require(part_bytes > 0 && std::ssize(urls) == (std::ssize(file.contents) - 1) / part_bytes + 1,
          "the parts that the Hub asks for do not add up to {}", file.name);

  Json completion = {{"oid", file.sha256}};
  int64_t offset = 0;
  for (const auto& [number, url] : urls) {
    const std::string_view part = file.contents.substr(offset, part_bytes);
    const auto progress = [&](int64_t sent) { on_progress(offset + sent); };
    const HttpReply reply =
        send({.method = "PUT", .url = url, .body = part, .authorized = false, .progress = progress},
             fmt::format("store part {} of {}", number, file.name));
    completion["parts"].push_back({{"partNumber", number}, {"etag", reply.header("etag")}});
    offset += std::ssize(part);
  }
  post_lfs(action.at("href"), completion, "join the parts of " + file.name, /*authorized=*/false);
}

void WritableRepo::commit(const std::string& branch, const std::string& title, std::span<const NewFile> files,
                          std::span<const std::string> removed) {
  std::string lines;
  const auto add = [&](const char* key, const Json& value) {
    lines += Json{{"key", key}, {"value", value}}.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  };
  add("header", {{"summary", title}, {"description", ""}});
  for (const NewFile& file : files) {
    if (file.sha256.empty()) {
      add("file", {{"path", file.name}, {"content", base64(file.contents)}, {"encoding", "base64"}});
    } else {
      add("lfsFile",
          {{"path", file.name}, {"algo", "sha256"}, {"oid", file.sha256}, {"size", file.contents.size()}});
    }
  }
  for (const std::string& name : removed) add("deletedFile", {{"path", name}});
  send({.url = api_url("commit", branch), .content_type = "application/x-ndjson", .body = lines}, "commit");
}

HttpReply WritableRepo::send(const HttpUpload& upload, std::string_view purpose, int accepted) {
  HttpReply reply;
  retry(kUploadRetries, [&] { reply = with_any_token([&] { return client_.send(upload); }); });
  if (reply.status < 300 || reply.status == accepted) return reply;
  const bool is_denied = reply.is_authorized && reply.status == 403;
  fail("asked to {}, the Hub answers {}{}{}", purpose, reply.status, reply.explanation(),
       is_denied ? "; check that HF_TOKEN may write there" : "");
}

HttpReply WritableRepo::post(const std::string& url, const Json& body, std::string_view purpose,
                             int accepted) {
  return send({.url = url, .content_type = "application/json", .body = body.dump()}, purpose, accepted);
}

HttpReply WritableRepo::post_lfs(const std::string& url, const Json& body, std::string_view purpose,
                                 bool authorized) {
  constexpr const char* kType = "application/vnd.git-lfs+json";
  return send(
      {.url = url, .content_type = kType, .accept = kType, .body = body.dump(), .authorized = authorized},
      purpose);
}

}  // namespace tonic
