#pragma once

// For messages about data.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>

namespace tonic {

constexpr size_t kMostFieldsShown = 24;

// "3 files", "1 file".
inline std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// The first few, quoted so that no name can drive a terminal.
template <class Names>
std::string some_names(const Names& names, size_t most) {
  std::vector<std::string> shown;
  for (const std::string& name : names) {
    if (shown.size() == most) break;
    shown.push_back(fmt::format("{:?}", name));
  }
  const std::string more = names.size() > most ? fmt::format(" and {} more", names.size() - most) : "";
  return fmt::format("{}{}", fmt::join(shown, ", "), more);
}

}  // namespace tonic
