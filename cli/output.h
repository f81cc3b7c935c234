#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace tonic {

// Writes a line of results to standard output, or throws if it cannot.
void print_line(std::string_view line);
void print_json(const Json& value);

// Shows "VERB FILE: DONE of TOTAL" on standard error, as often as suits a terminal or a log.
std::function<void(const std::string& file, int64_t done, int64_t total)> transfer_progress(const char* verb);

// Of a measurement's samples. An even number of them gives the greater of the middle two.
double median(std::vector<double> values);

// To three decimals, for a measurement in JSON.
double rounded(double value);

}  // namespace tonic
