#include "server/reply/stop_filter.h"

#include "server/reply/markers.h"

namespace tonic {

std::string StopFilter::push(std::string_view text) {
  if (stopped()) return {};
  held_ += text;
  const auto [begin, size] = find_marker(held_, stops_);
  match_ = held_.substr(begin, size);
  if (stopped()) return finish().substr(0, keep_stop_ ? begin + size : begin);
  std::string certain = held_.substr(0, begin);
  held_.erase(0, begin);
  return certain;
}

}  // namespace tonic
