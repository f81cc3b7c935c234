#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/json.h"

namespace tonic {

// Writes a line of results to standard output, or throws if it cannot.
void print_line(std::string_view line);
void print_json(const Json& value);

// Shows "VERB FILE: DONE of TOTAL" on standard error, as often as suits a terminal or a log.
std::function<void(const std::string& file, int64_t done, int64_t total)> transfer_progress(const char* verb);

}  // namespace tonic
