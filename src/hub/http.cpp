#include "hub/http.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <exception>
#include <vector>

#include <curl/curl.h>
#include <dlfcn.h>
#include <nlohmann/json.hpp>

#include "core/json.h"

namespace tonic {
namespace {

// libcurl brings some thirty other libraries, so it is loaded by the first request, not by every command.
class Curl {
  static void* open_library() {
    void* library = dlopen("libcurl.so.4", RTLD_NOW);
    if (library == nullptr) fail("the Hub needs libcurl: {}", dlerror());
    return library;
  }

  void* library_ = open_library();

 public:
#define TONIC_CURL_FUNCTION(name) \
  decltype(&curl_##name) name = reinterpret_cast<decltype(&curl_##name)>(dlsym(library_, "curl_" #name))
  TONIC_CURL_FUNCTION(easy_cleanup);
  TONIC_CURL_FUNCTION(easy_getinfo);
  TONIC_CURL_FUNCTION(easy_init);
  TONIC_CURL_FUNCTION(easy_perform);
  TONIC_CURL_FUNCTION(easy_setopt);
  TONIC_CURL_FUNCTION(easy_strerror);
  TONIC_CURL_FUNCTION(free);
  TONIC_CURL_FUNCTION(url);
  TONIC_CURL_FUNCTION(url_cleanup);
  TONIC_CURL_FUNCTION(url_get);
  TONIC_CURL_FUNCTION(url_set);
#undef TONIC_CURL_FUNCTION
};

const Curl& curl() {
  static const Curl kCurl;
  return kCurl;
}

std::string lower_case(std::string_view text) {
  std::string lower;
  for (const unsigned char byte : text) lower += static_cast<char>(std::tolower(byte));
  return lower;
}

// "https://host:443". Throws for any scheme but HTTP and HTTPS.
std::string origin_of(const std::string& url) {
  const std::shared_ptr<CURLU> parsed(curl().url(), curl().url_cleanup);
  curl().url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0);
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl().url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    return text == nullptr ? "" : lower_case(std::shared_ptr<char>(text, curl().free).get());
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  require(scheme == "http" || scheme == "https", "{} is not an HTTP address", url.substr(0, url.find('?')));
  return fmt::format("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

// What libcurl's callbacks share with the caller. An exception waits here until libcurl has returned.
struct Transfer {
  const HttpClient::Sink* sink;
  const HttpUpload* upload;
  HttpReply reply;
  std::exception_ptr error;

  static size_t on_header(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
    const std::string line(data, size);
    if (line.starts_with("HTTP/")) {
      transfer->reply = {
          .status = static_cast<int>(std::strtol(&line[std::min(line.find(' '), size)], nullptr, 10))};
    } else if (const size_t colon = line.find(':'); colon != std::string::npos) {
      std::string value = line.substr(colon + 1, line.find_last_not_of(" \t\r\n") - colon);
      transfer->reply.headers[lower_case(line.substr(0, colon))] =
          value.erase(0, value.find_first_not_of(" \t"));
    }
    return size;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, Transfer* transfer) try {
    const int status = transfer->reply.status;
    if (transfer->upload != nullptr) {
      constexpr size_t kMaxReplyBytes = 64 << 20;
      require(transfer->reply.body.append(data, size).size() <= kMaxReplyBytes,
              "the Hub's reply is too long");
    } else if (status == 200 || status == 206) {
      (*transfer->sink)(status, {data, size});
    }
    return size;
  } catch (...) {
    transfer->error = std::current_exception();
    return 0;
  }

  static int on_progress(Transfer* transfer, curl_off_t /*to_receive*/, curl_off_t /*received*/,
                         curl_off_t /*to_send*/, curl_off_t sent) try {
    transfer->upload->progress(sent);
    return 0;
  } catch (...) {
    transfer->error = std::current_exception();
    return 1;
  }
};

// Every reply has a header such as `RateLimit: "api";r=0;t=55`: the requests that remain, and the seconds
// until the window ends. Only a 429 with none remaining has to wait for that.
std::chrono::seconds asked_wait(const HttpReply& reply) {
  constexpr std::string_view kSpent = ";r=0;t=";
  std::string limit = reply.status == 429 ? reply.header("ratelimit") : "";
  std::erase(limit, ' ');
  const size_t at = limit.find(kSpent);
  const std::string seconds =
      at != std::string::npos ? limit.substr(at + kSpent.size()) : reply.header("retry-after");
  return std::chrono::seconds(std::max(0L, std::strtol(seconds.c_str(), nullptr, 10)));
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::string HttpReply::explanation() const {
  constexpr size_t kMaxBytes = 500;
  const std::string message = header("x-error-message").substr(0, kMaxBytes);
  return message.empty() ? "" : ": " + Json(message).dump(-1, ' ', true, Json::error_handler_t::replace);
}

HttpClient::HttpClient(const HubSettings& settings)
    : origin_(origin_of(settings.endpoint)),
      token_(settings.token),
      handle_(curl().easy_init(), curl().easy_cleanup) {
  require(handle_ != nullptr, "libcurl did not start");
  const auto set = [&](CURLoption option, auto value) { curl().easy_setopt(handle_.get(), option, value); };
  set(CURLOPT_USERAGENT, "tonic");
  set(CURLOPT_ACCEPT_ENCODING, "identity");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, static_cast<long>(settings.timeout.count()));
  set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(settings.timeout.count()));
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_BUFFERSIZE, 1L << 19);
  set(CURLOPT_HEADERFUNCTION, Transfer::on_header);
  set(CURLOPT_WRITEFUNCTION, Transfer::on_body);
  set(CURLOPT_XFERINFOFUNCTION, Transfer::on_progress);
  if (const char* certificates = std::getenv("SSL_CERT_FILE")) set(CURLOPT_CAINFO, certificates);
}

HttpReply HttpClient::follow(std::string url, const std::string& range, const Sink* sink) {
  constexpr int kMaxRedirects = 10;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    HttpReply reply = exchange(url, range, sink);
    const char* next = nullptr;
    curl().easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &next);
    reply.location = next != nullptr ? next : url;
    if (next == nullptr || (sink == nullptr && origin_of(next) != origin_)) return reply;
    url = next;
  }
  fail("{} redirects more than {} times", origin_, kMaxRedirects);
}

// Messages name only the origin: the rest of an address may hold a signature.
HttpReply HttpClient::exchange(const std::string& url, const std::string& range, const Sink* sink,
                               const HttpUpload* upload) {
  const std::string origin = origin_of(url);
  std::vector<std::string> lines;
  const bool is_authorized = origin == origin_ && (upload == nullptr || upload->authorized);
  if (is_authorized && !token_.empty()) lines.push_back("Authorization: Bearer " + token_);
  // libcurl leaves out a header that has no value.
  if (upload != nullptr)
    lines.insert(lines.end(),
                 {"Content-Type: " + upload->content_type, "Accept: " + upload->accept, "Expect:"});
  std::vector<curl_slist> headers(lines.size());
  for (size_t i = 0; i < lines.size(); ++i)
    headers[i] = {lines[i].data(), i + 1 < lines.size() ? &headers[i + 1] : nullptr};
  Transfer transfer{sink, upload};

  const auto set = [&](CURLoption option, auto value) { curl().easy_setopt(handle_.get(), option, value); };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_NOBODY, static_cast<long>(sink == nullptr && upload == nullptr));
  if (sink != nullptr) set(CURLOPT_HTTPGET, 1L);
  if (upload != nullptr) {
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(upload->body.size()));
    set(CURLOPT_POSTFIELDS, upload->body.empty() ? "" : upload->body.data());
  }
  set(CURLOPT_CUSTOMREQUEST, upload != nullptr ? upload->method : nullptr);
  set(CURLOPT_NOPROGRESS, static_cast<long>(upload == nullptr || !upload->progress));
  set(CURLOPT_XFERINFODATA, &transfer);
  set(CURLOPT_HTTPHEADER, headers.empty() ? nullptr : headers.data());
  set(CURLOPT_RANGE, range.empty() ? nullptr : range.c_str());
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEDATA, &transfer);
  const CURLcode result = curl().easy_perform(handle_.get());

  if (transfer.error) std::rethrow_exception(transfer.error);
  if (result != CURLE_OK) throw TransientError(fmt::format("{}: {}", origin, curl().easy_strerror(result)));
  const int status = transfer.reply.status;
  if (status == 408 || status == 429 || status >= 500) {
    throw TransientError(
        fmt::format("{} answers {}{}", origin, status, status == 429 ? " (too many requests)" : ""),
        asked_wait(transfer.reply));
  }
  transfer.reply.is_authorized = is_authorized;
  return std::move(transfer.reply);
}

}  // namespace tonic
