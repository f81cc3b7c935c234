#include "engine/scheduler.h"

#include <algorithm>

namespace tonic {

void Scheduler::add(RequestId id, Request request) {
  check(request, limits_);
  std::vector<int32_t> tokens = std::move(request.prompt);
  const int64_t length = std::ssize(tokens);
  const int64_t unreported = request.score_prompt ? 1 : length;
  const int64_t end = length + std::min(request.max_tokens, limits_.context - length);
  waiting_.push_back({id, std::move(request), std::move(tokens), unreported, end});
}

void Scheduler::cancel(RequestId id) {
  const auto remove_from = [&](auto& sequences) {
    const auto found = std::ranges::find(sequences, id, &Sequence::id);
    if (found == sequences.end()) return false;
    pages_.release(found->pages);
    sequences.erase(found);
    return true;
  };
  if (!remove_from(running_)) remove_from(waiting_);
}

const Step& Scheduler::plan() {
  step_.pieces.clear();
  step_.rows = 0;
  step_.output_rows.clear();
  step_.controls.clear();

  make_room();
  for (size_t next = 0; next < running_.size() || admit(); ++next) {
    if (!plan_piece(running_[next])) break;
  }
  return step_;
}

// Gives every running sequence pages for all of its tokens. The oldest always gets them, so all end in turn.
void Scheduler::make_room() {
  for (size_t next = 0; next < running_.size();) {
    if (pages_.grow(running_[next].pages, std::ssize(running_[next].tokens))) {
      ++next;
      continue;
    }
    Sequence& youngest = running_.back();
    pages_.release(youngest.pages);
    youngest.cached = 0;
    waiting_.push_front(std::move(youngest));
    running_.pop_back();
  }
}

// A page is left for each running sequence that may need one, or the newcomer would be preempted within a few
// steps.
bool Scheduler::admit() {
  if (waiting_.empty() || std::ssize(running_) == limits_.sequences) return false;
  Sequence& first = waiting_.front();
  const int64_t spare = std::ranges::count_if(running_, [](const Sequence& sequence) {
    return std::ssize(sequence.pages) * kPageTokens < sequence.end - 1;  // The last token is never cached.
  });
  if (!pages_.grow(first.pages, std::ssize(first.tokens), spare)) return false;
  running_.push_back(std::move(first));
  waiting_.pop_front();
  return true;
}

// Adds as much of the sequence as the budgets allow, and says whether they leave room for another.
bool Scheduler::plan_piece(Sequence& sequence) {
  const int64_t free_rows = limits_.step_tokens - step_.rows;
  const int64_t free_outputs = limits_.step_outputs - std::ssize(step_.controls);

  // The row at position p predicts the token at p + 1.
  const int64_t begin = sequence.cached;
  const int64_t end =
      std::min({std::ssize(sequence.tokens), begin + free_rows, sequence.unreported - 1 + free_outputs});
  sequence.planned_outputs = 0;
  for (int64_t position = sequence.unreported; position <= end && position < sequence.end; ++position) {
    step_.output_rows.push_back(static_cast<int32_t>(step_.rows + position - 1 - begin));
    step_.controls.push_back(controls_for(sequence, position));
    ++sequence.planned_outputs;
  }
  step_.pieces.push_back({.tokens = std::span(sequence.tokens).subspan(begin, end - begin),
                          .first_position = static_cast<int32_t>(begin),
                          .pages = sequence.pages});
  step_.rows += end - begin;
  sequence.cached = end;
  return end == std::ssize(sequence.tokens) && end - begin < free_rows &&
         sequence.planned_outputs < free_outputs;
}

SamplingControls Scheduler::controls_for(const Sequence& sequence, int64_t position) const {
  constexpr float kLowestTemperature = 1e-5F;  // Keeps logit / temperature finite.
  const Sampling& sampling = sequence.request.sampling;
  const bool greedy = sampling.temperature < kLowestTemperature || sampling.top_p == 0;
  return {.seed = sampling.seed,
          .position = static_cast<int32_t>(position),
          .forced_token = position < std::ssize(sequence.tokens) ? sequence.tokens[position] : -1,
          .temperature = greedy ? 0 : sampling.temperature,
          .top_p = greedy ? 1 : sampling.top_p,
          .top_k = sampling.top_k < limits_.vocabulary ? sampling.top_k : 0,
          .top_tokens =
              static_cast<int32_t>(std::min<int64_t>(sequence.request.alternatives, limits_.vocabulary))};
}

std::vector<Update> Scheduler::advance(std::vector<Token> outputs) {
  std::vector<Update> updates;
  auto output = outputs.begin();
  for (Sequence& sequence : running_) {
    Update update{.request = sequence.id};
    for (const auto last = output + sequence.planned_outputs; output != last; ++output) {
      update.finish = accept(sequence, *output);
      update.tokens.push_back(std::move(*output));
    }
    if (update.finish == Finish::none && sequence.unreported == sequence.end) update.finish = Finish::length;
    if (update.finish != Finish::none) pages_.release(sequence.pages);
    if (update.finish != Finish::none || !update.tokens.empty()) updates.push_back(std::move(update));
  }
  std::erase_if(running_, [](const Sequence& sequence) { return sequence.pages.empty(); });
  return updates;
}

Finish Scheduler::accept(Sequence& sequence, const Token& token) {
  const bool in_prompt = sequence.unreported++ < std::ssize(sequence.tokens);
  if (in_prompt) return Finish::none;
  sequence.tokens.push_back(token.id);
  return std::ranges::count(sequence.request.stop_tokens, token.id) > 0 ? Finish::stop : Finish::none;
}

}  // namespace tonic
