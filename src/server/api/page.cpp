#include "server/api/page.h"

#include <page_files.h>  // Generated.

#include "server/dialect/api_error.h"

namespace tonic {

// Trusted types, with no policy to make one, turn every use of innerHTML and its kin into an error.
HttpResponse page_response(std::string_view path) {
  const HttpHeaders headers = {
      {"Content-Security-Policy",
       "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
       "require-trusted-types-for 'script'; trusted-types 'none'"},
      {"Cache-Control", "no-cache"}};
  if (path == "/") return {200, "text/html; charset=utf-8", kPageHtml, headers};
  if (path == "/page/chat.css") return {200, "text/css; charset=utf-8", kPageCss, headers};
  if (path == "/page/chat.js") return {200, "text/javascript; charset=utf-8", kPageScript, headers};
  throw ApiError(404, fmt::format("there is nothing at {}", path));
}

}  // namespace tonic
