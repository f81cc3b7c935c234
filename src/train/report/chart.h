#pragma once

// Line charts as inline SVG, which the report's style sheet colours.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tonic {

// A value over the steps, in bounded memory: once there are many, each point is the mean of a run of them.
class Curve {
 public:
  struct Point {
    double step;
    double value;
    int64_t count;
  };

  // Ignores a value that is not finite.
  void add(int64_t step, double value);

  const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;
  int64_t run_length_ = 1;
};

struct Series {
  std::string name;
  const Curve* curve;
};

// A <figure> over the steps up to `steps`. Empty if no series has a point. Values that span a wide range get
// a logarithmic axis, unless it starts `from_zero`.
std::string chart_html(std::string_view title, std::span<const Series> series, int64_t steps,
                       bool from_zero = false);

// Text as it must be written in HTML, between tags or in quotes.
std::string escape_html(std::string_view text);

}  // namespace tonic
