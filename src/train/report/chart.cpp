#include "train/report/chart.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/core.h>

namespace tonic {
namespace {

constexpr size_t kMostPoints = 500;
constexpr size_t kMostMarkers = 40;
constexpr int kColours = 8;

// The picture's size, and the plot's edges within it.
constexpr double kWidth = 520;
constexpr double kHeight = 260;
constexpr double kLeft = 52;
constexpr double kRight = kWidth - 16;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 26;

Curve::Point merged(const Curve::Point& a, const Curve::Point& b) {
  const double share = static_cast<double>(b.count) / static_cast<double>(a.count + b.count);
  return {std::lerp(a.step, b.step, share), std::lerp(a.value, b.value, share), a.count + b.count};
}

// The least of 1, 2, 5, 10, 20, ... at any scale that is at least `value`.
double round_number(double value) {
  const double power = std::pow(10, std::floor(std::log10(value)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= value * (1 - 1e-9)) return factor * power;
  }
  return 10 * power;
}

struct Axis {
  std::vector<double> ticks;
  bool is_logarithmic = false;

  static Axis linear(double low, double high, double least_gap = 0) {
    high = std::max(high, low + std::max(std::abs(low) / 100, 1e-12));
    const double gap = round_number(std::max((high - low) / 6, least_gap));
    Axis axis{{std::floor(low / gap) * gap}};
    while (axis.ticks.back() < high - gap * 1e-6) axis.ticks.push_back(axis.ticks.back() + gap);
    return axis;
  }

  static Axis logarithmic(double low, double high) {
    const double decades = std::log10(high / low);
    Axis axis{{std::pow(10, std::floor(std::log10(low)))}, true};
    while (axis.ticks.back() < high) {
      const double last = axis.ticks.back();
      axis.ticks.push_back(decades < 2.5 ? round_number(1.5 * last)
                                         : last * std::pow(10, std::ceil(decades / 7)));
    }
    while (axis.ticks[1] <= low) axis.ticks.erase(axis.ticks.begin());
    return axis;
  }

  // From 0 at the first tick to 1 at the last.
  double place(double value) const {
    const auto scaled = [&](double x) { return is_logarithmic ? std::log(x) : x; };
    return (scaled(value) - scaled(ticks.front())) / (scaled(ticks.back()) - scaled(ticks.front()));
  }
};

std::string label(double value) {
  if (value >= 1e6 && value < 1e9) return fmt::format("{:.4g}M", value / 1e6);
  if (value >= 1e3 && value < 1e6) return fmt::format("{:.4g}k", value / 1e3);
  return fmt::format("{:.4g}", value);
}

struct Plot {
  double steps;
  Axis values;

  double x(double step) const { return std::lerp(kLeft, kRight, step / steps); }
  double y(double value) const { return std::lerp(kBottom, kTop, values.place(value)); }

  std::string grid() const {
    std::string svg;
    for (const double tick : values.ticks) {
      svg += fmt::format(R"(<path class="grid" d="M{},{:.1f}H{}"/>)", kLeft, y(tick), kRight);
      svg += fmt::format(R"(<text x="{}" y="{:.1f}" text-anchor="end">{}</text>)", kLeft - 7, y(tick) + 4,
                         label(tick));
    }
    for (const double tick : Axis::linear(0, steps, 1).ticks) {
      if (tick > steps) break;
      svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x(tick), kHeight - 7,
                         label(tick));
    }
    return svg;
  }

  std::string line(const Curve& curve, int colour) const {
    std::string points;
    std::string markers;
    for (const auto& [step, value, count] : curve.points()) {
      points += fmt::format("{:.1f},{:.1f} ", x(step), y(value));
      if (curve.points().size() > kMostMarkers) continue;
      markers +=
          fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>step {}: {:.4g}</title></circle>)",
                      x(step), y(value), step, value);
    }
    return fmt::format(R"(<g class="c{}"><polyline points="{}"/>{}</g>)", colour, points, markers);
  }
};

}  // namespace

void Curve::add(int64_t step, double value) {
  if (!std::isfinite(static_cast<float>(value))) return;
  if (points_.size() == kMostPoints && points_.back().count == run_length_) {
    for (size_t i = 0; i < kMostPoints / 2; ++i) points_[i] = merged(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMostPoints / 2);
    run_length_ *= 2;
  }
  const Point point{static_cast<double>(step), value, 1};
  if (points_.empty() || points_.back().count == run_length_) {
    points_.push_back(point);
  } else {
    points_.back() = merged(points_.back(), point);
  }
}

std::string chart_html(std::string_view title, std::span<const Series> series, int64_t steps,
                       bool from_zero) {
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (const Series& one : series) {
    for (const Curve::Point& point : one.curve->points()) {
      low = std::min(low, point.value);
      high = std::max(high, point.value);
    }
  }
  if (low > high) return {};
  if (from_zero) low = 0;
  const bool is_wide = low > 1e-30 && high > 8 * low;
  const Plot plot{static_cast<double>(steps),
                  is_wide ? Axis::logarithmic(low, high) : Axis::linear(low, high)};

  std::string legend;
  std::string lines;
  for (int index = 0; index < std::ssize(series); ++index) {
    const auto& [name, curve] = series[index];
    if (curve->points().empty()) continue;
    lines += plot.line(*curve, index % kColours);
    if (series.size() > 1)
      legend += fmt::format(R"(<span><i class="c{}"></i>{}</span>)", index % kColours, escape_html(name));
  }
  return fmt::format(R"(<figure><figcaption><b>{0}</b>{1}</figcaption>)"
                     R"(<svg viewBox="0 0 {2} {3}" role="img" aria-label="{0} by step">{4}{5}</svg></figure>)"
                     "\n",
                     escape_html(title), legend, kWidth, kHeight, plot.grid(), lines);
}

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::string_view("&<>\"'").find(c) == std::string_view::npos) {
      escaped += c;
    } else {
      escaped += fmt::format("&#{};", static_cast<int>(c));
    }
  }
  return escaped;
}

}  // namespace tonic
