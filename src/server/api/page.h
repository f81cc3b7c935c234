#pragma once

#include "server/api/routes.h"

namespace tonic {

// One of the files of the chat page, which the build embeds from page/.
HttpResponse page_response(Resource file);

}  // namespace tonic
