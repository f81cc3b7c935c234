#pragma once

// How a reply is worded, whole or as server-sent events. Each API has a writer of its own.

#include <functional>
#include <memory>
#include <random>
#include <span>
#include <string>

#include "server/dialect/api_error.h"
#include "server/dialect/scored_prompt.h"
#include "server/http/lazy_json.h"
#include "server/reply/choice.h"

namespace tonic {

struct Usage {
  int64_t prompt_tokens = 0;  // Each prompt counts once, however many choices it has.
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t drafted_tokens = 0;  // Of those. It depends on the load, so it is reported only on request.
};

// What one update gave a choice of a stream.
struct Event {
  int64_t index;
  Delta delta;
  bool first;  // Of its choice.
  Usage usage;
};

// All of it outlives the writer.
struct ReplyContext {
  const Completion& completion;
  const std::vector<ScoredPrompt>& scored_prompts;  // One for each prompt, if the request asks for that.
  const ServedModel& model;
  LazyJson& text;
};

class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // These add to the context's text. What they are given must last until that has been written.
  virtual void add_whole(std::span<const Choice> choices, const Usage& usage) = 0;
  virtual void add_event(const Event& event) = 0;

  // Either ends a stream.
  virtual std::string last_events(const Usage& usage) = 0;
  virtual std::string error_events(const ApiError& error) = 0;

  // Of text that it keeps for the end of the reply.
  virtual int64_t held_bytes() const { return 0; }
};

// For an id that nobody can guess, since it is all that it takes to read a stored response.
inline std::string unique_digits() {
  thread_local std::random_device entropy;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy());
}

inline std::string new_call_id() { return "call_" + unique_digits().substr(0, 16); }

// A request of any API, once it has been read: what to generate, and how to answer.
struct JobSpec {
  Completion completion;
  std::function<std::unique_ptr<ReplyWriter>(const ReplyContext&)> make_writer;
};

}  // namespace tonic
