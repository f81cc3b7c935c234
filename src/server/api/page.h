#pragma once

#include "server/http/http.h"

namespace tonic {

// The files of the chat page, which the build embeds from page/.
enum class PageFile : uint8_t { html, css, script };

HttpResponse page_response(PageFile file);

}  // namespace tonic
