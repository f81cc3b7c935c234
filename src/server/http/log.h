#pragma once

// The server's log, on standard error. Its lines are made of our own words and of numbers, never of anything
// that a client sent, so no prompt or key can reach it.

#include <string_view>

#include "engine/counters.h"
#include "server/http/http.h"

namespace tonic {

void log_request(std::string_view route, int status, Seconds duration);

// What the engine has done in the time between two readings. An idle engine gets no line.
void log_activity(const EngineCounters& before, const EngineCounters& now, Seconds interval);

}  // namespace tonic
