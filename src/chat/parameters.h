#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/json.h"

namespace tonic {

// The bound of a count that has no other.
constexpr int64_t kMaxCount = INT32_MAX;

// It reads "'name' problem".
struct ParameterError : Error {
  ParameterError(std::string_view parameter, std::string_view problem)
      : Error(fmt::format("'{}' {}", parameter, problem)), name(parameter) {}

  std::string name;
};

// The members of a request's JSON object, or of an object within it. It notes which have been read, so that
// none is ignored in silence. A null counts as absent, and every error is a ParameterError.
class Parameters {
 public:
  // `path` leads to the object, as in "tools[0].function". It is empty for the request itself.
  explicit Parameters(const Json& object, std::string path = {});

  // Null if absent.
  const Json* find(std::string_view name);

  bool flag(std::string_view name, bool if_absent = false);
  std::optional<int64_t> integer(std::string_view name, int64_t lowest, int64_t highest);
  std::optional<double> number(std::string_view name, double lowest, double highest);
  std::optional<std::string> text(std::string_view name);
  std::optional<Parameters> object(std::string_view name);
  std::span<const Json> list(std::string_view name);  // Empty if absent.

  // These refuse an absent member.
  std::string required_text(std::string_view name);
  Parameters required_object(std::string_view name);

  std::string path_of(std::string_view name) const;
  [[noreturn]] void refuse(std::string_view name, std::string_view problem) const;

  // Refuses any member that has not been read, unless it cannot change the result.
  void refuse_the_rest() const;

 private:
  const Json* object_;
  std::string path_;
  std::vector<std::string_view> read_;
};

bool is_integer_within(const Json& value, int64_t lowest, int64_t highest);

// Checks a list of token ids, which the parameter `name` holds.
std::vector<int32_t> read_token_ids(std::span<const Json> values, std::string_view name, int64_t vocabulary);

[[noreturn]] void refuse_parameter(std::string_view name, std::string_view problem);

}  // namespace tonic
