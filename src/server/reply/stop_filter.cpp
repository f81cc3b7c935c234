#include "server/reply/stop_filter.h"

#include "server/reply/markers.h"

namespace tonic {

std::string StopFilter::push(std::string_view text) {
  if (stopped_) return {};
  held_ += text;
  const auto [begin, size] = find_marker(held_, stops_);
  stopped_ = size > 0;
  if (stopped_) return finish().substr(0, keep_stop_ ? begin + size : begin);
  std::string certain = held_.substr(0, begin);
  held_.erase(0, begin);
  return certain;
}

}  // namespace tonic
