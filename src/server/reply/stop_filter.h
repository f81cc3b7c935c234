#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace tonic {

// Passes text on up to the first stop string, holding back whatever may turn out to begin one.
class StopFilter {
 public:
  // None of the strings is empty, and they outlive the filter.
  explicit StopFilter(std::span<const std::string> stops, bool keep_stop = false)
      : stops_(stops), keep_stop_(keep_stop) {}

  // Returns the text that is now certain.
  std::string push(std::string_view text);

  // The text still held, for when no more is coming.
  std::string finish() { return std::exchange(held_, {}); }

  bool stopped() const { return !match_.empty(); }
  const std::string& match() const { return match_; }

 private:
  std::span<const std::string> stops_;
  bool keep_stop_;
  std::string held_;
  std::string match_;
};

}  // namespace tonic
