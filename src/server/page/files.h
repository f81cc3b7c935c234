#pragma once

#include <span>
#include <string_view>

namespace tonic {

struct PageFile {
  std::string_view name;
  std::string_view text;
};

// The HTML, style sheets and scripts of this folder, which embed.cmake puts in the program.
std::span<const PageFile> page_files();

}  // namespace tonic
