#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "core/sizes.h"

namespace tonic {

void Scheduler::add(RequestId id, Request request) {
  check(request, limits_);
  std::vector<int32_t> tokens = std::move(request.prompt);
  const int64_t length = std::ssize(tokens);
  const int64_t unreported = request.score_prompt ? 1 : length;
  const int64_t end = length + std::min(request.max_tokens, limits_.context - length);
  waiting_.push_back({id, std::move(request), std::move(tokens), length, unreported, end});
}

void Scheduler::cancel(RequestId id) {
  const auto remove_from = [&](auto& sequences) {
    const auto found = std::ranges::find(sequences, id, &Sequence::id);
    if (found == sequences.end()) return false;
    pages_.end(found->lease);
    sequences.erase(found);
    return true;
  };
  if (!remove_from(running_)) remove_from(waiting_);
}

EngineCounters Scheduler::counters() const {
  EngineCounters counters = totals_;
  counters.running = std::ssize(running_);
  counters.waiting = std::ssize(waiting_);
  counters.used_pages = limits_.pages - pages_.available_pages();
  counters.cached_pages = pages_.cached_pages();
  counters.total_pages = limits_.pages;
  return counters;
}

// Steering needs each token on the host before the next, and a sequence cannot be preempted while it awaits
// outputs.
bool Scheduler::can_plan() const {
  if (unfinished_steps() == 0) return !idle();
  if (unfinished_steps() > 1 || !limits_.overlaps_steps) return false;
  bool any_goes_on = false;
  int64_t new_pages = 0;
  for (const Sequence& sequence : running_) {
    if (sequence.steering) return false;
    if (sequence.unplanned() == sequence.end) continue;
    any_goes_on = true;
    const int64_t length = std::min(std::ssize(sequence.tokens) + sequence.awaits_token(),
                                    sequence.computed + limits_.step_tokens);
    new_pages += ceil_div(length, kPageTokens) * limits_.groups.count() - std::ssize(sequence.lease.pages);
  }
  return any_goes_on && new_pages <= pages_.available_pages();
}

const Step& Scheduler::plan() {
  step_.clear();
  step_.is_ahead = unfinished_steps() > 0;
  step_budget_ = limits_.step_tokens;
  const size_t under_way = step_.is_ahead ? running_.size() : 0;
  for (size_t next = 0; next < running_.size() || admit(); ++next) {
    if (next < under_way && running_[next].unplanned() == running_[next].end) continue;
    if (!plan_piece(running_[next])) break;
  }
  if (!step_.adjustments.empty()) step_.adjustments.resize(step_.controls.size());
  ++totals_.steps;
  return step_;
}

// Pages are left for each running sequence that may need more, or the newcomer would be preempted within a
// few steps.
bool Scheduler::admit() {
  if (waiting_.empty() || std::ssize(running_) == limits_.sequences) return false;
  const int groups = limits_.groups.count();
  const int64_t growing = std::ranges::count_if(running_, [&](const Sequence& sequence) {
    const int64_t stored = sequence.end - 1;  // The last token is not fed back.
    return std::ssize(sequence.lease.pages) / groups * kPageTokens < stored;
  });

  // The row that predicts the first token to report must be computed, whatever the cache holds.
  Sequence& first = waiting_.front();
  const std::span<const int32_t> reusable = std::span(first.tokens).first(first.unreported - 1);
  first.lease.salt = first.request.cache_salt;
  const std::optional<int64_t> cached =
      pages_.start(first.lease, reusable, std::ssize(first.tokens), growing * groups);
  if (!cached) return false;

  first.computed = *cached;
  if (!first.cached_tokens) {
    first.cached_tokens = cached;
    totals_.prompt_tokens += first.prompt_length;
    totals_.cached_prompt_tokens += *cached;
    if (needs_steering(first.request)) {
      first.steering = std::make_unique<Steering>(first.request, first.tokens, limits_.vocabulary);
    }
  }
  running_.push_back(std::move(first));
  waiting_.pop_front();
  return true;
}

// Adds as much of the sequence as the budgets allow, and says whether they leave room for another.
bool Scheduler::plan_piece(Sequence& sequence) {
  const int64_t free_outputs = limits_.step_outputs - std::ssize(step_.controls);
  const bool awaits_token = sequence.awaits_token();
  const int64_t length = std::ssize(sequence.tokens) + awaits_token;
  const int64_t unplanned = sequence.unplanned();

  // The row at position p predicts the token at p + 1.
  const int64_t begin = sequence.computed;
  const int64_t end = std::min({length, begin + step_budget_ - step_.rows, unplanned - 1 + free_outputs});
  if (!make_room(sequence, end)) return false;
  being_planned(sequence).first = static_cast<int32_t>(step_.controls.size());
  for (int64_t position = unplanned; position <= end && position < sequence.end; ++position) {
    plan_output(sequence, position, step_.rows + position - 1 - begin);
  }

  // Any token can stand in for an awaited one, which is the sequence's last output of the step before.
  const Outputs& earlier = sequence.awaited[finished_steps_ % 2];
  step_.pieces.push_back({.tokens = std::span(sequence.tokens).subspan(awaits_token ? 0 : begin, end - begin),
                          .first_position = static_cast<int32_t>(begin),
                          .pages = sequence.lease.pages,
                          .chosen_in = awaits_token ? earlier.first + earlier.count - 1 : -1});
  step_.rows += end - begin;
  sequence.computed = end;

  // Each layer stores the whole step's keys before it attends, so a later piece of this step can read these.
  // Not so a single token's: in a step of those alone, attention reads all but its own key early.
  if (end - begin > 1) publish(sequence);

  const bool is_replying = length > sequence.prompt_length && begin == length - 1;
  if (is_replying && limits_.prompt_tokens_beside_replies > 0) {
    step_budget_ = std::min(limits_.step_tokens, step_.rows + limits_.prompt_tokens_beside_replies);
  }
  return end == length && step_.rows < step_budget_ && being_planned(sequence).count < free_outputs;
}

void Scheduler::publish(Sequence& sequence) {
  const int64_t known = std::min(sequence.computed, std::ssize(sequence.tokens));
  pages_.publish(sequence.lease, std::span(sequence.tokens).first(known));
}

// Preempts the youngest until the sequence has its pages, or is itself preempted. The oldest always gets
// them, so all end in turn.
bool Scheduler::make_room(Sequence& sequence, int64_t length) {
  while (!pages_.grow(sequence.lease, length)) {
    const bool is_youngest = &sequence == &running_.back();
    pages_.end(running_.back().lease);
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    ++totals_.preemptions;
    if (is_youngest) return false;
  }
  return true;
}

void Scheduler::plan_output(Sequence& sequence, int64_t position, int64_t row) {
  constexpr float kLowestTemperature = 1e-5F;  // Keeps logit / temperature finite.
  const Sampling& sampling = sequence.request.sampling;
  const bool greedy = sampling.temperature < kLowestTemperature || sampling.top_p == 0;
  const bool in_prompt = position < sequence.prompt_length;
  step_.output_rows.push_back(static_cast<int32_t>(row));
  step_.controls.push_back({.seed = sampling.seed,
                            .position = static_cast<int32_t>(position),
                            .forced_token = in_prompt ? sequence.tokens[position] : -1,
                            .temperature = greedy ? 0 : sampling.temperature,
                            .top_p = greedy ? 1 : sampling.top_p,
                            .top_k = sampling.top_k < limits_.vocabulary ? sampling.top_k : 0,
                            .top_tokens = static_cast<int32_t>(
                                std::min<int64_t>(sequence.request.alternatives, limits_.vocabulary))});
  if (sequence.steering && !in_prompt) sequence.steering->add_to(step_);
  ++being_planned(sequence).count;
}

std::vector<Update> Scheduler::advance(std::vector<Token> outputs) {
  std::vector<Update> updates;
  const int64_t step = finished_steps_++;
  for (Sequence& sequence : running_) {
    Update update{.request = sequence.id, .cached_tokens = *sequence.cached_tokens};
    const auto [first, count] = std::exchange(sequence.awaited[step % 2], {});
    for (Token& output : std::span(outputs).subspan(first, count)) {
      update.finish = accept(sequence, std::move(output), update.tokens);
    }
    publish(sequence);
    if (update.finish == Finish::none && sequence.unreported == sequence.end) update.finish = Finish::length;
    if (update.finish == Finish::none) {
      pages_.slide(sequence.lease, sequence.computed);
    } else {
      pages_.end(sequence.lease);
    }
    if (update.finish != Finish::none || !update.tokens.empty()) updates.push_back(std::move(update));
  }
  std::erase_if(running_, [](const Sequence& sequence) { return sequence.lease.pages.empty(); });
  return updates;
}

Finish Scheduler::accept(Sequence& sequence, Token token, std::vector<Token>& reported) {
  const int32_t id = token.id;
  const bool in_prompt = sequence.unreported++ < sequence.prompt_length;
  if (!in_prompt && sequence.steering && !sequence.steering->accept(id)) return Finish::length;
  reported.push_back(std::move(token));
  if (in_prompt) return Finish::none;

  sequence.tokens.push_back(id);
  ++totals_.generated_tokens;
  return std::ranges::count(sequence.request.stop_tokens, id) > 0 ? Finish::stop : Finish::none;
}

}  // namespace tonic
