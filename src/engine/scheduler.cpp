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

}  // namespace

Scheduler::Scheduler(const Limits& limits)
    : limits_(limits),
      pages_(limits),
      queue_(std::max<int64_t>(limits.sequences / kShares, 1)),
      proposer_(limits) {
  joined_tokens_.reserve(limits.step_tokens);  // Pieces point into it.
}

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

// A logit processor needs each token on the host before the next, and how far a sequence with drafts has come
// is known only once they are verified. A step that preempts might be empty.
bool Scheduler::can_plan() const {
  if (unfinished_steps() == 0) return !idle();
  if (unfinished_steps() > 1 || !limits_.overlaps_steps) return false;
  if (latest().ends_round || expects_drafts_) return false;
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
  const int64_t pages = ceil_div(sequence.computed + tokens, kPageTokens) * limits_.groups.count();
  return std::max<int64_t>(pages - std::ssize(sequence.lease.pages), 0);
}

const Step& Scheduler::plan() {
  step_.clear();
  step_.is_ahead = unfinished_steps() > 0;
  if (!step_.is_ahead && latest().drafts_each == 0) propose();
  if (step_.drafts == 0) plan_model_step();

  Planned& planned = planned_[totals_.steps % 2] = {step_.kind, std::ssize(step_.pieces), 0, step_.drafts};
  for (Sequence& sequence : running_) {
    if (being_planned(sequence).count > 0) planned.drafts += sequence.drafts.count;
    planned.ends_round |= sequence.is_speculating && step_.drafts == 0;
  }
  ++totals_.steps;
  return step_;
}

// A prompt would share the step, and its rows leave nothing to gain.
std::vector<Drafts> Scheduler::find_drafts() {
  if (!limits_.drafts.any() || !std::ranges::all_of(running_, &Sequence::is_replying)) return {};
  const RequestGroup* const next = queue_.next();
  if (next != nullptr && std::ssize(running_) < limits_.sequences && !next->waiting.front().lacks_pages)
    return {};
  for (Sequence& sequence : running_) {
    if (!prepare_logit_processor(sequence)) sequence.last_output = -1;
  }
  return proposer_.propose(running_);
}

// Drafts take only pages and slots that are spare, so they preempt nobody.
void Scheduler::propose() {
  expects_drafts_ = false;
  const std::vector<Drafts> proposed = find_drafts();
  const auto grows = [&](Sequence& sequence) {
    return pages_.grow(sequence.lease, std::ssize(sequence.tokens));
  };
  if (proposed.empty() || !std::ranges::all_of(running_, grows)) return;
  for (size_t index = 0; index < proposed.size(); ++index) {
    Sequence& sequence = running_[index];
    Drafts drafts = proposed[index];
    if (drafts.count == 0) continue;
    const bool by_model = drafts.source == DraftSource::model;
    const int64_t length = std::ssize(sequence.tokens);
    const int64_t wanted = length + std::max(drafts.count, by_model ? limits_.drafts.reach - 1 : 0);
    const int64_t granted = pages_.grow_for_drafts(sequence.lease, wanted);
    if (granted < wanted)
      drafts.count = by_model ? 0 : static_cast<int>(std::max<int64_t>(granted - length, 0));
    sequence.drafts = drafts;
    sequence.is_speculating = true;
    if (by_model) step_.drafts = std::max(step_.drafts, drafts.count);
  }
  if (step_.drafts > 0) plan_drafter_step();
}

void Scheduler::plan_drafter_step() {
  step_.kind = StepKind::verify;
  for (Sequence& sequence : running_) {
    Drafts& drafts = sequence.drafts;
    if (drafts.count == 0 || drafts.source != DraftSource::model) continue;
    drafts.chosen_in = static_cast<int32_t>(step_.pieces.size()) * step_.drafts;
    step_.pieces.push_back({.tokens = std::span(sequence.tokens).subspan(sequence.computed),
                            .first_position = static_cast<int32_t>(sequence.computed),
                            .pages = sequence.lease.pages,
                            .states = PagePool::draft_states(sequence.lease)});
    step_.rows += sequence.uncomputed();
    step_.output_rows.push_back(sequence.last_output);
    step_.controls.push_back(controls_for(sequence, std::ssize(sequence.tokens)));
  }
}

void Scheduler::take_drafts(std::span<const Token> outputs) {
  for (Sequence& sequence : running_) {
    Drafts& drafts = sequence.drafts;
    if (drafts.chosen_in < 0) continue;
    const std::span<const Token> own = outputs.subspan(std::exchange(drafts.chosen_in, -1), drafts.count);
    std::ranges::transform(own, drafts.tokens.begin(), &Token::id);
  }
}

void Scheduler::plan_model_step() {
  step_budget_ = limits_.step_tokens;
  step_.kind = StepKind::verify;
  joined_tokens_.clear();
  overtake();
  while (step_.pieces.empty()) {  // Every group may be sitting out.
    mask_clock_ += mask_allowance();
    plan_pieces();
  }
  pages_.end_step();
  step_.sort_by_adapter();
  if (!step_.adjustments.empty()) step_.adjustments.resize(step_.controls.size());
  if (step_.rows == std::ssize(step_.pieces)) step_.kind = StepKind::decode;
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
  const auto prompt = std::ranges::find_if(running_, &Sequence::is_prefilling);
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
  first.lease.salt = fmt::format("{}:{}", first.request.adapter, first.request.cache_salt);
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
    try {
      if (needs_logit_processor(first.request))
        first.logit_processor =
            std::make_unique<LogitProcessor>(first.request, first.tokens, limits_.vocabulary);
    } catch (const std::bad_alloc&) {
      first.fail_for_memory();
    }
  }
  running_.insert(place, queue_.take(*group));
  return true;
}

// Any outputs that it awaits are computed again, with the same result.
void Scheduler::preempt(Place place) {
  pages_.end(place->lease);
  place->awaited = {};
  place->drafts = {};
  place->is_speculating = false;
  place->replayed = 0;
  place->last_output = -1;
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
  sequence.with_logit_processor([&](LogitProcessor& processor) { paid_at += processor.prepare(); });
  return true;
}

// Adds as much of the sequence as the budgets allow, and says whether they leave room for another.
bool Scheduler::plan_piece(Sequence& sequence) {
  const int64_t free_outputs = limits_.step_outputs - std::ssize(step_.controls);
  const bool awaits_token = sequence.awaits_token();
  const bool is_replying = sequence.is_replying();
  const int64_t length = std::ssize(sequence.tokens) + awaits_token;
  Drafts& drafts = sequence.drafts;

  const int64_t begin = sequence.computed;
  const bool is_last = &sequence == &running_.back();
  const auto portion = [&](int64_t rest) { return is_last || is_replying ? rest : ceil_div(rest, 2); };
  int64_t end =
      std::min({length + drafts.count, begin + portion(step_budget_ - step_.rows),
                sequence.unplanned() - 1 + portion(free_outputs), PagePool::furthest_end(sequence.lease)});
  if (is_replying && end < length) return false;
  if (!make_room(sequence, end)) return false;
  end = plan_outputs(sequence, end);
  drafts.count = static_cast<int>(std::max<int64_t>(end - length, 0));

  Piece& piece = step_.pieces.emplace_back(Piece{.tokens = tokens_of_piece(sequence, end),
                                                 .first_position = static_cast<int32_t>(begin),
                                                 .pages = sequence.lease.pages,
                                                 .states = pages_.advance_state(sequence.lease, begin, end),
                                                 .adapter = sequence.request.adapter});
  if (end < std::ssize(sequence.tokens)) piece.next_token = sequence.tokens[end];
  if (const Outputs& earlier = sequence.awaited[finished_steps_ % 2]; awaits_token)
    std::tie(piece.awaited, piece.chosen_in) = std::pair(1, earlier.first + earlier.count - 1);
  if (drafts.chosen_in >= 0)
    std::tie(piece.awaited, piece.chosen_in) = std::pair(drafts.count, drafts.chosen_in);
  step_.rows += end - begin;
  sequence.computed = end;
  sequence.replayed = 0;

  // Each layer stores the whole step's keys before it attends, so a later piece of this step can read these.
  // Not so a single token's: in a step of those alone, attention reads all but its own key early.
  if (!is_replying) step_.kind = StepKind::prefill;
  if (!is_replying && end - begin > 1) publish(sequence);

  if ((is_replying || (end == length && !is_last)) && limits_.prompt_tokens_beside_replies > 0) {
    step_budget_ = std::min(limits_.step_tokens, step_.rows + limits_.prompt_tokens_beside_replies);
  }
  return (end >= length || !is_last) && step_.rows < step_budget_ &&
         being_planned(sequence).count < free_outputs;
}

// Adds the outputs of a piece that ends at `end`. Returns that, or less if a grammar rules out a draft.
int64_t Scheduler::plan_outputs(Sequence& sequence, int64_t end) {
  const int64_t length = std::ssize(sequence.tokens) + sequence.awaits_token();
  const int64_t first = sequence.unplanned();
  Outputs& outputs = being_planned(sequence);
  outputs.first = static_cast<int32_t>(step_.controls.size());

  // The row at position p predicts the token at p + 1.
  for (int64_t position = first; position <= end && position < sequence.end; ++position) {
    if (position > length && sequence.logit_processor) {
      bool goes_on = false;
      sequence.with_logit_processor([&](LogitProcessor& processor) {
        goes_on = processor.suppose(sequence.drafts.tokens[position - length - 1]);
      });
      if (!goes_on) {
        end = position - 1;
        break;
      }
    }
    step_.output_rows.push_back(static_cast<int32_t>(step_.rows + position - 1 - sequence.computed));
    step_.controls.push_back(controls_for(sequence, position));
    if (sequence.logit_processor && position >= sequence.prompt_length)
      sequence.logit_processor->add_to(step_);
    ++outputs.count;
  }
  if (sequence.logit_processor) sequence.logit_processor->retract();
  return end;
}

// Any token can stand in for one that is awaited.
std::span<const int32_t> Scheduler::tokens_of_piece(const Sequence& sequence, int64_t end) {
  const std::span<const int32_t> tokens = sequence.tokens;
  const int64_t rows = end - sequence.computed;
  if (sequence.computed == std::ssize(tokens)) return tokens.first(rows);
  if (sequence.drafts.count == 0) return tokens.subspan(sequence.computed, rows);
  for (const std::span<const int32_t> part : {tokens.subspan(sequence.computed), sequence.drafts.list()})
    joined_tokens_.insert(joined_tokens_.end(), part.begin(), part.end());
  return std::span(joined_tokens_).last(rows);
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

SamplingControls Scheduler::controls_for(const Sequence& sequence, int64_t position) const {
  constexpr float kLowestTemperature = 1e-5F;  // Keeps logit / temperature finite.
  const Sampling& sampling = sequence.request.sampling;
  const bool greedy = sampling.temperature < kLowestTemperature || sampling.top_p == 0;
  return {.seed = sampling.seed,
          .position = static_cast<int32_t>(position),
          .forced_token = position < sequence.prompt_length ? sequence.tokens[position] : -1,
          .temperature = greedy ? 0 : sampling.temperature,
          .top_p = greedy ? 1 : sampling.top_p,
          .top_k = sampling.top_k < limits_.vocabulary ? sampling.top_k : 0,
          .top_tokens =
              static_cast<int32_t>(std::min<int64_t>(sequence.request.alternatives, limits_.vocabulary))};
}

std::vector<Update> Scheduler::advance(StepOutputs outputs) {
  const int64_t step = finished_steps_++;
  const Planned& planned = planned_[step % 2];
  if (planned.drafts_each > 0) {
    if (outputs.seconds > 0)
      proposer_.record_drafter_step(planned.sequences, planned.drafts_each, outputs.seconds);
    take_drafts(outputs.tokens);
    return {};
  }
  if (planned.kind != StepKind::prefill && outputs.seconds > 0)
    proposer_.record_step(planned.sequences, planned.drafts, outputs.seconds);

  std::vector<Update> updates;
  for (Sequence& sequence : running_) {
    const auto [first, count] = std::exchange(sequence.awaited[step % 2], {});
    const int64_t unreported = sequence.unreported;
    const Finish finish = commit(sequence, std::span(outputs.tokens).subspan(first, count), updates);
    const auto taken = static_cast<int32_t>(sequence.unreported - unreported);
    sequence.last_output = taken > 0 ? first + taken - 1 : -1;
    if (std::exchange(sequence.is_speculating, false)) roll_back(sequence, taken - 1);
    publish(sequence);
    if (finish == Finish::none) {
      pages_.slide(sequence.lease, sequence.computed);
    } else {
      pages_.end(sequence.lease);
      queue_.retire(sequence);
      sequence.group = nullptr;
    }
  }
  std::erase_if(running_, [](const Sequence& sequence) { return sequence.group == nullptr; });
  make_way();
  expects_drafts_ = unfinished_steps() > 0 && !find_drafts().empty();
  return updates;
}

// An output after a draft counts only if that draft is the token before it.
Finish Scheduler::commit(Sequence& sequence, std::span<Token> outputs, std::vector<Update>& updates) {
  const Update blank{.request = sequence.id, .cached_tokens = *sequence.cached_tokens};
  const std::span<const int32_t> drafts = sequence.drafts.list();
  Update update = blank;
  for (size_t index = 0; index < outputs.size() && !sequence.failure; ++index) {
    update.was_drafted = index < drafts.size() && outputs[index].id == drafts[index];
    update.finish = accept(sequence, std::move(outputs[index]), update.tokens);
    if (update.finish != Finish::none || (!drafts.empty() && !update.was_drafted)) break;
    if (update.was_drafted) updates.push_back(std::exchange(update, blank));
  }
  update.failure = sequence.failure;
  if (update.failure) update.finish = Finish::error;
  if (update.finish == Finish::none && sequence.unreported == sequence.end) update.finish = Finish::length;
  const Finish finish = update.finish;
  if (finish != Finish::none || !update.tokens.empty()) updates.push_back(std::move(update));
  return finish;
}

// `accepted` is negative if the step gave the sequence nothing.
void Scheduler::roll_back(Sequence& sequence, int64_t accepted) {
  const Drafts drafts = std::exchange(sequence.drafts, {});
  if (accepted >= 0 && drafts.count > 0) {
    proposer_.record_outcome(drafts, static_cast<int>(accepted));
    ++totals_.draft_rounds;
    totals_.drafted_tokens += drafts.count;
    totals_.accepted_tokens += accepted;
  }
  const int64_t verified = std::ssize(sequence.tokens) - 1;
  sequence.computed = pages_.keep(sequence.lease, std::min(verified, sequence.computed), sequence.computed);
  sequence.replayed = static_cast<int32_t>(verified - sequence.computed);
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
  if (!in_prompt)
    sequence.with_logit_processor([&](LogitProcessor& processor) { is_allowed = processor.accept(id); });
  if (!is_allowed) return Finish::length;
  reported.push_back(std::move(token));
  if (in_prompt) return Finish::none;

  sequence.tokens.push_back(id);
  ++totals_.generated_tokens;
  return std::ranges::count(sequence.request.stop_tokens, id) > 0 ? Finish::stop : Finish::none;
}

}  // namespace tonic
