#include "server/api/page.h"

#include <algorithm>

#include "server/dialect/api_error.h"
#include "server/page/files.h"

namespace tonic {
namespace {

// Trusted types, with no policy to make one, turn every use of innerHTML and its kin into an error.
constexpr const char* kPagePolicy =
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const char* media_type_of(const PageFile& file) {
  if (file.name.ends_with(".css")) return "text/css; charset=utf-8";
  if (file.name.ends_with(".js")) return "text/javascript; charset=utf-8";
  return "text/html; charset=utf-8";
}

// The HTML refers to the other files by relative paths, so it works only at the root.
std::string url_path_of(const PageFile& file) {
  return file.name == "index.html" ? "/" : fmt::format("/page/{}", file.name);
}

}  // namespace

HttpResponse page_response(std::string_view path) {
  const auto files = page_files();
  const auto file = std::ranges::find(files, path, url_path_of);
  if (file == files.end()) throw ApiError(404, fmt::format("there is nothing at {}", path));
  const HttpHeaders headers = {{"Content-Security-Policy", kPagePolicy}, {"Cache-Control", "no-cache"}};
  return {200, media_type_of(*file), std::string(file->text), headers};
}

}  // namespace tonic
