#pragma once

#include <string_view>

#include "server/http/http.h"

namespace tonic {

// The chat page at "/", or one of its files under "/page/". The build embeds them from page/. Throws an
// ApiError for any other path.
HttpResponse page_response(std::string_view path);

}  // namespace tonic
