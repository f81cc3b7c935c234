#include "server/stop_filter.h"

#include <algorithm>

namespace tonic {

std::string StopFilter::push(std::string_view text) {
  if (stopped_) return {};
  held_ += text;

  size_t first_stop = std::string::npos;
  for (const std::string& stop : stops_) first_stop = std::min(first_stop, held_.find(stop));
  if (first_stop != std::string::npos) {
    stopped_ = true;
    return finish().substr(0, first_stop);
  }

  size_t certain = 0;
  while (certain < held_.size() && !begins_a_stop(std::string_view(held_).substr(certain))) ++certain;
  std::string passed = held_.substr(0, certain);
  held_.erase(0, certain);
  return passed;
}

bool StopFilter::begins_a_stop(std::string_view text) const {
  return std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(text); });
}

}  // namespace tonic
