#include "data/files/glob.h"

#include <algorithm>

#include <fnmatch.h>

#include "core/error.h"

namespace tonic {
namespace {

// Innermost braces first, so that they may nest.
std::vector<Path> expand_braces(const std::string& pattern) {
  constexpr size_t kMaxAlternatives = 4096;
  std::vector<Path> expanded;
  for (std::vector<std::string> waiting = {pattern}; !waiting.empty();) {
    const std::string text = std::move(waiting.back());
    waiting.pop_back();
    const size_t close = text.find('}');
    const size_t open = close == std::string::npos ? std::string::npos : text.rfind('{', close);
    if (open == std::string::npos) expanded.emplace_back(text);
    for (size_t at = open; at < close;) {
      const size_t end = text.find_first_of(",}", at + 1);
      waiting.push_back(text.substr(0, open) + text.substr(at + 1, end - at - 1) + text.substr(close + 1));
      at = end;
    }
    require(expanded.size() <= kMaxAlternatives, "{} has over {} alternatives", pattern, kMaxAlternatives);
  }
  return expanded;
}

// Walks the path, keeping every place in the pattern that its names so far can lead to.
bool follows(const std::vector<Path>& pattern, const Path& path, bool or_below) {
  std::vector<bool> reached(pattern.size() + 1);
  const auto reach = [&](std::vector<bool>& places, size_t place) {
    for (places[place] = true; place < pattern.size() && pattern[place] == "**";) places[++place] = true;
  };
  reach(reached, 0);
  for (const Path& name : path) {
    const bool is_hidden = name.native().starts_with('.');
    std::vector<bool> next(reached.size());
    for (size_t place = 0; place < reached.size(); ++place) {
      if (!reached[place]) continue;
      if (place == pattern.size() || pattern[place] == "**") {
        if (!is_hidden) reach(next, place);
      } else if (fnmatch(pattern[place].c_str(), name.c_str(), FNM_PERIOD) == 0) {
        reach(next, place + 1);
      }
    }
    reached = std::move(next);
  }
  return or_below ? std::find(reached.begin(), reached.end(), true) != reached.end() : reached.back();
}

}  // namespace

Glob::Glob(const Path& pattern) {
  Path rest;
  for (const Path& name : pattern) {
    if (name.empty()) continue;
    (rest.empty() && name.native().find_first_of("*?[{") == std::string::npos ? root_ : rest) /= name;
  }
  alternatives_ = expand_braces(rest);
}

bool Glob::test(const Path& path, bool or_below) const {
  return std::ranges::any_of(alternatives_, [&](const Path& pattern) {
    return follows({pattern.begin(), pattern.end()}, path, or_below);
  });
}

}  // namespace tonic
