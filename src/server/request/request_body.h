#pragma once

#include <memory>
#include <string_view>

#include "core/json.h"

namespace tonic {

// A request's JSON. Parsed, a value takes up to thirty times the memory of its text, so values are counted
// first, and too many are refused.
class RequestBody {
 public:
  // A body that `may_list_tokens` has a higher limit on its numbers.
  RequestBody(std::string_view text, bool may_list_tokens);

  const Json& json() const { return *json_; }

 private:
  struct Dismantler {
    void operator()(Json* value) const;
  };

  std::unique_ptr<Json, Dismantler> json_;
};

}  // namespace tonic
