#include "engine/scheduler.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

constexpr int64_t kShares = 16;               // Of the slots. See FairQueue.
constexpr int64_t kMaskWorkInAStep = 50'000;  // For one group, in the Matcher's steps: a few milliseconds.

// A logit processor is the one part of a request whose memory its client chooses.
void end_if_out_of_memory(Sequence& sequence, const auto& process) {
  try {
    process();
  } catch (const std::bad_alloc&) {
    sequence.logit_processor.reset();
    sequence.failure = std::current_exception();
  }
}

}  // namespace

Scheduler::Scheduler(const Limits& limits)
    : limits_(limits), pages_(limits), queue_(std::max<int64_t>(limits.sequences / kShares, 1)) {}

void Scheduler::add(RequestId id, Request request, std::optional<GroupId> group) {
  check(request, limits_);
  std::vector<int32_t> tokens = std::move(request.prompt);
  const int64_t length = std::ssize(tokens);
  const int64_t unreported = request.score_prompt ? 1 : length;
  const int64_t end = length + std::min(request.max_tokens, limits_.context - length);
  queue_.add(group.value_or(id), {id, std::move(request), std::move(tokens), length, unreported, end});
  make_way();
}

void Scheduler::cancel(RequestId id) {
  if (const auto place = std::ranges::find(running_, id, &Sequence::id); place != running_.end()) {
    pages_.end(place->lease);
    queue_.retire(*place);
    running_.erase(place);
  } else if (std::optional<Sequence> waiting = queue_.remove(id)) {
    pages_.end(waiting->lease);
  }
}

void Scheduler::cancel_group(GroupId id) {
  while (const RequestGroup* group = queue_.find(id)) {
    cancel(group->waiting.empty() ? std::ranges::find(running_, group, &Sequence::group)->id
                                  : group->waiting.front().id);
  }
}

void Scheduler::pause(GroupId id, bool paused) {
  RequestGroup* const group = queue_.find(id);
  if (group == nullptr) return;
  group->paused = paused;
  for (int64_t index = std::ssize(running_) - 1; paused && index >= 0; --index) {
    if (running_[index].group == group) preempt(running_.begin() + index);
  }
}

EngineCounters Scheduler::counters() const {
  EngineCounters counters = totals_;
  counters.running = std::ssize(running_);
  counters.waiting = queue_.size();
  counters.used_pages = limits_.pages - pages_.available_pages();
  counters.cached_pages = pages_.cached_pages();
  counters.total_pages = limits_.pages;
  return counters;
}

// A logit processor needs each token on the host before the next. A step that preempts might be empty.
bool Scheduler::can_plan() const {
  if (unfinished_steps() == 0) return !idle();
  if (unfinished_steps() > 1 || !limits_.overlaps_steps) return false;
  bool any_goes_on = false;
  int64_t new_pages = 0;
  for (const Sequence& sequence : running_) {
    if (sequence.logit_processor) return false;
    if (sequence.unplanned() == sequence.end) continue;
    any_goes_on = true;
    new_pages += pages_to_compute(sequence, std::min(sequence.uncomputed(), limits_.step_tokens));
  }
  return any_goes_on && new_pages <= pages_.available_pages();
}

int64_t Scheduler::pages_to_compute(const Sequence& sequence, int64_t tokens) const {
  return ceil_div(sequence.computed + tokens, kPageTokens) * limits_.groups.count() -
         std::ssize(sequence.lease.pages);
}

const Step& Scheduler::plan() {
  step_.clear();
  step_.is_ahead = unfinished_steps() > 0;
  step_budget_ = limits_.step_tokens;
  overtake();
  while (step_.pieces.empty()) {  // Every group may be sitting out.
    mask_clock_ += mask_allowance();
    plan_pieces();
  }
  pages_.end_step();
  if (!step_.adjustments.empty()) step_.adjustments.resize(step_.controls.size());
  ++totals_.steps;
  return step_;
}

// A group that is alone holds up only whoever may arrive meanwhile.
int64_t Scheduler::mask_allowance() const { return kMaskWorkInAStep * (queue_.groups() > 1 ? 1 : 16); }

void Scheduler::plan_pieces() {
  const size_t under_way = step_.is_ahead ? running_.size() : 0;
  for (size_t next = 0; next < running_.size() || admit(queue_.next(), running_.end()); ++next) {
    Sequence& sequence = running_[next];
    if (next < under_way && sequence.unplanned() == sequence.end) continue;
    if (prepare_logit_processor(sequence) && !plan_piece(sequence)) break;
  }
}

// Frees one slot and its pages for the group whose turn it is, if that needs them and another has too many.
void Scheduler::make_way() {
  RequestGroup* const needy = queue_.next();
  if (needy == nullptr || running_.empty()) return;
  bool& lacks_pages = needy->waiting.front().lacks_pages;
  if (std::ssize(running_) < limits_.sequences && !lacks_pages) return;
  const auto victim = std::ranges::max_element(std::views::reverse(running_), {},
                                               [](const Sequence& one) { return one.group->running; });
  if (!queue_.must_yield(*victim->group, *needy)) return;
  lacks_pages = false;
  preempt(std::prev(victim.base()));
}

// A prompt that has lost its pages once is not overtaken, or newcomers could take them again and again.
void Scheduler::overtake() {
  const auto prompt =
      std::ranges::find_if(running_, [](const Sequence& one) { return one.uncomputed() > 1; });
  if (prompt == running_.end() || prompt->has_lost_pages) return;
  RequestGroup* const newcomer = queue_.newcomer_with_shortest_prompt();
  if (newcomer == nullptr || 2 * std::ssize(newcomer->waiting.front().tokens) > prompt->uncomputed()) return;
  int64_t promised_pages = 0;
  for (const Sequence& sequence : running_)
    promised_pages += pages_to_compute(sequence, sequence.uncomputed());
  admit(newcomer, prompt, promised_pages);
}

// Pages are left for each running sequence that may need more, or the newcomer would soon be preempted.
bool Scheduler::admit(RequestGroup* group, Place place, int64_t promised_pages) {
  if (group == nullptr || std::ssize(running_) == limits_.sequences) return false;
  const int groups = limits_.groups.count();
  const int64_t growing = std::ranges::count_if(running_, [&](const Sequence& sequence) {
    const int64_t stored = sequence.end - 1;  // The last token is not fed back.
    return std::ssize(sequence.lease.pages) / groups * kPageTokens < stored;
  });

  // The row that predicts the first token to report must be computed, whatever the cache holds.
  Sequence& first = group->waiting.front();
  const std::span<const int32_t> reusable = std::span(first.tokens).first(first.unreported - 1);
  first.lease.salt = first.request.cache_salt;
  if (pages_.must_wait(first.lease, reusable)) return false;
  const std::optional<int64_t> cached =
      pages_.start(first.lease, reusable, std::ssize(first.tokens), promised_pages + growing * groups);
  first.lacks_pages = !cached;
  if (!cached) return false;

  first.computed = *cached;
  if (!first.cached_tokens) {
    first.cached_tokens = cached;
    totals_.prompt_tokens += first.prompt_length;
    totals_.cached_prompt_tokens += *cached;
    if (needs_logit_processor(first.request)) {
      end_if_out_of_memory(first, [&] {
        first.logit_processor =
            std::make_unique<LogitProcessor>(first.request, first.tokens, limits_.vocabulary);
      });
    }
  }
  running_.insert(place, queue_.take(*group));
  return true;
}

// Any outputs that it awaits are computed again, with the same result.
void Scheduler::preempt(Place place) {
  pages_.end(place->lease);
  place->awaited = {};
  queue_.put_back(std::move(*place));
  running_.erase(place);
  ++totals_.preemptions;
}

// Finds the sequence's next mask, unless it must sit out this step.
bool Scheduler::prepare_logit_processor(Sequence& sequence) {
  if (!sequence.logit_processor) return true;
  int64_t& paid_at = sequence.group->masks_paid_at;
  paid_at = std::max(paid_at, mask_clock_ - mask_allowance());
  if (paid_at >= mask_clock_) return false;
  end_if_out_of_memory(sequence, [&] { paid_at += sequence.logit_processor->prepare(); });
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
  const bool is_last = &sequence == &running_.back();
  const auto portion = [&](int64_t rest) { return is_last ? rest : ceil_div(rest, 2); };
  const int64_t end =
      std::min({length, begin + portion(step_budget_ - step_.rows), unplanned - 1 + portion(free_outputs),
                PagePool::furthest_end(sequence.lease)});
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
                          .chosen_in = awaits_token ? earlier.first + earlier.count - 1 : -1,
                          .states = pages_.advance_state(sequence.lease, begin, end)});
  step_.rows += end - begin;
  sequence.computed = end;

  // Each layer stores the whole step's keys before it attends, so a later piece of this step can read these.
  // Not so a single token's: in a step of those alone, attention reads all but its own key early.
  if (end - begin > 1) publish(sequence);

  const bool is_replying = length > sequence.prompt_length && begin == length - 1;
  if ((is_replying || (end == length && !is_last)) && limits_.prompt_tokens_beside_replies > 0) {
    step_budget_ = std::min(limits_.step_tokens, step_.rows + limits_.prompt_tokens_beside_replies);
  }
  return (end == length || !is_last) && step_.rows < step_budget_ &&
         being_planned(sequence).count < free_outputs;
}

void Scheduler::publish(Sequence& sequence) {
  const int64_t known = std::min(sequence.computed, std::ssize(sequence.tokens));
  pages_.publish(sequence.lease, std::span(sequence.tokens).first(known));
}

// Preempts the last until the sequence has its pages, or is itself preempted. The first always gets
// them, so all end in turn.
bool Scheduler::make_room(Sequence& sequence, int64_t length) {
  while (!pages_.grow(sequence.lease, length)) {
    const bool is_last = &sequence == &running_.back();
    running_.back().has_lost_pages = true;
    preempt(running_.end() - 1);
    if (is_last) return false;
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
  if (sequence.logit_processor && !in_prompt) sequence.logit_processor->add_to(step_);
  ++being_planned(sequence).count;
}

std::vector<Update> Scheduler::advance(std::vector<Token> outputs) {
  std::vector<Update> updates;
  const int64_t step = finished_steps_++;
  for (Sequence& sequence : running_) {
    Update update{.request = sequence.id, .cached_tokens = *sequence.cached_tokens};
    const auto [first, count] = std::exchange(sequence.awaited[step % 2], {});
    for (Token& output : std::span(outputs).subspan(first, count)) {
      if (!sequence.failure) update.finish = accept(sequence, std::move(output), update.tokens);
    }
    publish(sequence);
    update.failure = sequence.failure;
    if (update.failure) update.finish = Finish::error;
    if (update.finish == Finish::none && sequence.unreported == sequence.end) update.finish = Finish::length;
    if (update.finish == Finish::none) {
      pages_.slide(sequence.lease, sequence.computed);
    } else {
      pages_.end(sequence.lease);
      queue_.retire(sequence);
      sequence.group = nullptr;
    }
    if (update.finish != Finish::none || !update.tokens.empty()) updates.push_back(std::move(update));
  }
  std::erase_if(running_, [](const Sequence& sequence) { return sequence.group == nullptr; });
  make_way();
  return updates;
}

Finish Scheduler::accept(Sequence& sequence, Token token, std::vector<Token>& reported) {
  // A NaN or an infinity in any logit reaches every log-probability of its row.
  if (std::isnan(token.logprob)) {
    sequence.failure = std::make_exception_ptr(
        Error("the model's logits hold NaN: its weights are damaged, or its activations overflow"));
    return Finish::error;
  }
  const int32_t id = token.id;
  const bool in_prompt = sequence.unreported++ < sequence.prompt_length;
  bool is_allowed = true;
  if (!in_prompt && sequence.logit_processor)
    end_if_out_of_memory(sequence, [&] { is_allowed = sequence.logit_processor->accept(id); });
  if (!is_allowed) return Finish::length;
  reported.push_back(std::move(token));
  if (in_prompt) return Finish::none;

  sequence.tokens.push_back(id);
  ++totals_.generated_tokens;
  return std::ranges::count(sequence.request.stop_tokens, id) > 0 ? Finish::stop : Finish::none;
}

}  // namespace tonic
