#pragma once

#include <string>
#include <string_view>

namespace tonic {

// Undoes the %XX escapes of a URL's path or fragment. A '%' without two hex digits stays as it is.
std::string percent_decoded(std::string_view text);

}  // namespace tonic
