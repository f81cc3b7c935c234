#pragma once

#include <cstdint>

namespace tonic {

struct EngineCounters {
  // At present.
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t used_pages = 0;
  int64_t cached_pages = 0;  // Unused, and kept for their prefixes until they are needed for something else.
  int64_t total_pages = 0;

  // Since the start.
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;         // Of the requests that have begun to run.
  int64_t cached_prompt_tokens = 0;  // Those of them that the prefix cache held.
  int64_t generated_tokens = 0;
  int64_t draft_rounds = 0;  // Times that a sequence has had drafts verified.
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
};

}  // namespace tonic
