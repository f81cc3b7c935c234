#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

namespace tonic {

// How long work() takes.
double seconds_for(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// An even number of samples gives the greater of the middle two.
inline double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

// To three decimals, for a measurement in JSON.
inline double rounded(double value) { return std::round(value * 1e3) / 1e3; }

}  // namespace tonic
