#include "server/api/page.h"

#include <page_files.h>  // Generated.

namespace tonic {

// Trusted types, with no policy to make one, turn every use of innerHTML and its kin into an error.
HttpResponse page_response(Resource file) {
  const HttpHeaders headers = {
      {"Content-Security-Policy",
       "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
       "require-trusted-types-for 'script'; trusted-types 'none'"},
      {"Cache-Control", "no-cache"}};
  if (file == Resource::page) return {200, "text/html; charset=utf-8", kPageHtml, headers};
  if (file == Resource::page_style) return {200, "text/css; charset=utf-8", kPageCss, headers};
  return {200, "text/javascript; charset=utf-8", kPageScript, headers};
}

}  // namespace tonic
