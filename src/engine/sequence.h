#pragma once

#include <array>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <vector>

#include "engine/drafts/lookup.h"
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

  Drafts drafts;                // From when they are proposed until they have been verified.
  bool is_speculating = false;  // It has room for drafts, even if they have all been dropped since.
  std::optional<Lookup> lookup;
  int32_t last_output = -1;  // Of the model's last step: the one that gave its newest token, if any did.
  int32_t replayed = 0;      // Accepted drafts that must be computed again. See PagePool::keep().

  std::span<const int32_t> prompt() const { return std::span(tokens).first(prompt_length); }
  int64_t unplanned() const { return unreported + awaited[0].count + awaited[1].count; }
  bool awaits_token() const { return unplanned() > std::ssize(tokens); }
  int64_t uncomputed() const { return std::ssize(tokens) + awaits_token() - computed; }
  bool is_prefilling() const { return uncomputed() > 1 + replayed; }
  bool is_replying() const { return std::ssize(tokens) + awaits_token() > prompt_length && !is_prefilling(); }

  // A logit processor is the one part of a request whose memory its client chooses.
  void with_logit_processor(const auto& use) try {
    if (logit_processor) use(*logit_processor);
  } catch (const std::bad_alloc&) {
    fail_for_memory();
  }

  void fail_for_memory() {
    logit_processor.reset();
    failure = std::current_exception();
  }
};

}  // namespace tonic
