#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "engine/counters.h"
#include "server/http/http.h"

namespace tonic {

struct Histogram {
  static constexpr std::array kBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,   0.25, 0.5,
                                         1.0,   2.5,    5.0,   10.0, 25.0,  60.0, 150.0, 600.0};

  void observe(Seconds time);

  // Of the times up to each bound and above the one before.
  std::array<int64_t, kBounds.size() + 1> counts{};
  Seconds sum{};
};

// What the server counts beside the engine. For the server's thread alone.
struct Metrics {
  Histogram first_token;
  Histogram between_tokens;
  Histogram latency;
  int64_t stopped_choices = 0;
  int64_t cut_choices = 0;
  int64_t cancelled_choices = 0;
  std::map<std::pair<std::string_view, int>, int64_t> responses;  // By route and status.
};

// Prometheus's text format. What vLLM also measures has vLLM's name, for the sake of dashboards and routers.
HttpResponse metrics_response(const Metrics& metrics, const EngineCounters& engine, std::string_view model);

}  // namespace tonic
