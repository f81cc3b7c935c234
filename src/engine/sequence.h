#pragma once

#include <array>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "engine/logit_processor.h"
#include "engine/page_pool.h"

namespace tonic {

struct RequestGroup;

// A request as the scheduler knows it.
struct Sequence {
  struct Outputs {
    int32_t first = 0;
    int32_t count = 0;
  };

  RequestId id;
  Request request;              // Less its prompt, which starts `tokens`.
  std::vector<int32_t> tokens;  // The prompt and the reply so far.
  int64_t prompt_length;
  int64_t unreported;  // The position of the next token to report.
  int64_t end;         // The length at which it ends.
  RequestGroup* group = nullptr;

  Lease lease;
  int64_t computed = 0;         // How many of the tokens the pages hold.
  bool lacks_pages = false;     // It was to start, and there were too few.
  bool has_lost_pages = false;  // It has been preempted because they ran out.

  // From when it first runs.
  std::optional<int64_t> cached_tokens;
  std::unique_ptr<LogitProcessor> logit_processor;

  std::array<Outputs, 2> awaited{};  // From unfinished steps, even and odd.
  std::exception_ptr failure;        // Ends it with its next step.

  int64_t unplanned() const { return unreported + awaited[0].count + awaited[1].count; }
  bool awaits_token() const { return unplanned() > std::ssize(tokens); }
  int64_t uncomputed() const { return std::ssize(tokens) + awaits_token() - computed; }
};

}  // namespace tonic
