#pragma once

#include <algorithm>
#include <string_view>

namespace tonic {

// Where a marker lies in a text that is still growing. Nothing before `begin` can be part of one.
struct MarkerMatch {
  size_t begin;
  size_t size;  // Zero if there is none yet: from `begin` on, the text is at most the start of a marker.
};

// The earliest of the markers, none of which is empty.
template <class Markers>
MarkerMatch find_marker(std::string_view text, const Markers& markers) {
  MarkerMatch match{text.size(), 0};
  for (const std::string_view marker : markers) {
    if (const size_t begin = text.find(marker); begin < match.begin) match = {begin, marker.size()};
  }
  if (match.size > 0) return match;

  const auto may_become = [&](std::string_view marker) {
    return marker.starts_with(text.substr(match.begin));
  };
  match.begin = 0;
  while (match.begin < text.size() && !std::ranges::any_of(markers, may_become)) ++match.begin;
  return match;
}

}  // namespace tonic
