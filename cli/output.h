#pragma once

#include <string_view>

#include "core/json.h"

namespace tonic {

// Writes a line of results to standard output, or throws if it cannot.
void print_line(std::string_view line);
void print_json(const Json& value);

// To three decimals, for a measurement in JSON.
double rounded(double value);

}  // namespace tonic
