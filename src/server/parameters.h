#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace tonic {

// The members of a request's JSON object. It notes which have been read, so that none is ignored in silence.
// A null counts as absent, and every error is an ApiError that names the parameter.
class Parameters {
 public:
  explicit Parameters(const Json& object);

  // Null if absent.
  const Json* find(std::string_view name);

  bool flag(std::string_view name);
  std::optional<int64_t> integer(std::string_view name, int64_t lowest, int64_t highest);
  std::optional<double> number(std::string_view name, double lowest, double highest);

  // Refuses any member that has not been read, unless it cannot change the result.
  void refuse_the_rest() const;

 private:
  const Json& object_;
  std::vector<std::string_view> read_;
};

bool is_integer_within(const Json& value, int64_t lowest, int64_t highest);

// Throws a 400 that reads "'name' problem".
[[noreturn]] void refuse_parameter(std::string_view name, std::string_view problem);

}  // namespace tonic
