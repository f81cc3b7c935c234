#include "engine/drafts/proposer.h"

#include <algorithm>

namespace tonic {
namespace {

std::shared_ptr<TextIndex> index_for(const Sequence& sequence, std::span<const Sequence> running) {
  for (const Sequence& other : running) {
    if (other.lookup && other.group == sequence.group &&
        std::ranges::equal(other.prompt(), sequence.prompt()))
      return other.lookup->index();
  }
  return std::make_shared<TextIndex>(sequence.prompt());
}

}  // namespace

std::vector<Drafts> Proposer::propose(std::span<Sequence> running) {
  constexpr double kThresholds[] = {0.85, 0.7, 0.55, 0.45, 0.35, 0.27, 0.2, 0.14, 0.09, 0.05};
  constexpr double kLeastGain = 1.03;  // Both estimates are noisy.

  int64_t room = limits_.step_outputs;
  for (const Sequence& sequence : running) room -= sequence.uncomputed();
  if (room <= 0) return {};

  std::vector<Offers> offers;
  for (Sequence& sequence : running) offers.push_back(offers_for(sequence, running));
  const bool has_host = std::ranges::any_of(offers, [](const Offers& one) { return one.host.count > 0; });
  const bool has_model = std::ranges::any_of(offers, [](const Offers& one) { return one.model.count > 0; });
  if (!has_host && !has_model) return {};
  if (limits_.drafts.fixed > 0) return round_of(offers, room, 0, true).drafts;

  Round best;
  double best_rate = kLeastGain * tokens_a_second(round_of(offers, 0, 1, false));
  for (const bool with_model : {false, true}) {
    if (!(with_model ? has_model : has_host)) continue;
    for (const double threshold : kThresholds) {
      Round round = round_of(offers, room, threshold, with_model);
      if (const double rate = tokens_a_second(round); rate > best_rate) {
        best_rate = rate;
        best = std::move(round);
      }
    }
  }
  return best.drafts;
}

Proposer::Offers Proposer::offers_for(Sequence& sequence, std::span<Sequence> running) {
  const DraftLimits& limits = limits_.drafts;
  const int64_t length = std::ssize(sequence.tokens);
  const int most =
      static_cast<int>(std::min<int64_t>({limits.fixed > 0 ? limits.fixed : kMostDrafts,
                                          kMostDrafts - sequence.replayed, sequence.end - length - 1}));
  Offers offers;
  if (most <= 0 || sequence.last_output < 0) return offers;
  if (std::ssize(running) <= limits.sequences && length - 1 + limits.reach <= limits_.context)
    offers.model.count = std::min(most, limits.by_model);
  if (!limits.on_host) return offers;

  offers.host = look_up(sequence, running, most);
  if (sequence.logit_processor) {
    Drafts forced{DraftSource::grammar};
    sequence.with_logit_processor([&](LogitProcessor& processor) {
      forced.count = processor.forced_tokens(std::span(forced.tokens).first(most));
    });
    if (trim(forced, 0) > trim(offers.host, 0)) offers.host = forced;
  }
  return offers;
}

// Lookup is measured at every token, whether or not its guess was verified.
Drafts Proposer::look_up(Sequence& sequence, std::span<Sequence> running, int most) {
  if (!sequence.lookup) sequence.lookup.emplace(index_for(sequence, running));
  Lookup& lookup = *sequence.lookup;
  const auto next_guess = [&] { return Drafts{.source = lookup.source(), .streak = lookup.match_length()}; };
  for (const int32_t token :
       std::span(sequence.tokens).subspan(sequence.prompt_length + lookup.reply_tokens())) {
    const Drafts guess = next_guess();
    const bool was_right = lookup.append(token);
    if (guess.streak > 0) rates_.record(guess.source, guess.streak, was_right);
  }
  Drafts drafts = next_guess();
  drafts.count = lookup.guess(std::span(drafts.tokens).first(most));
  return drafts;
}

// Keeps the drafts that are worth enough, and returns their worth together.
double Proposer::trim(Drafts& drafts, double least_worth) const {
  double total = 0;
  double worth = 1;
  for (int index = 0; index < drafts.count; ++index) {
    worth *= rates_.chance(drafts.source, drafts.streak + index);
    if (worth < least_worth) {
      drafts.count = index;
    } else {
      total += worth;
    }
  }
  return total;
}

Proposer::Round Proposer::round_of(std::span<const Offers> offers, int64_t room, double least_worth,
                                   bool with_model) const {
  Round round;
  round.drafts.reserve(offers.size());
  for (auto [host, model] : offers) {
    host.count = static_cast<int>(std::min<int64_t>(host.count, room - round.count));
    model.count = with_model ? static_cast<int>(std::min<int64_t>(model.count, room - round.count)) : 0;
    const double host_worth = trim(host, least_worth);
    const double model_worth = trim(model, least_worth);
    const bool takes_model = limits_.drafts.fixed > 0 ? model.count > 0 : model_worth > host_worth;
    round.count += round.drafts.emplace_back(takes_model ? model : host).count;
    round.tokens += 1 + (takes_model ? model_worth : host_worth);
    if (takes_model) {
      ++round.by_model;
      round.model_drafts = std::max(round.model_drafts, model.count);
    }
  }
  return round;
}

double Proposer::step_units(int64_t sequences, int64_t drafts) const {
  return static_cast<double>(limits_.drafts.cheap_rows + sequences + drafts);
}

// Some drafters take a pass for each draft, and some a single pass for all.
double Proposer::drafter_units(int64_t sequences, int64_t drafts_each) const {
  return step_units(sequences, 0) * static_cast<double>(3 + drafts_each);
}

// Until the drafter has been timed it seems free, so it gets its try.
double Proposer::tokens_a_second(const Round& round) const {
  const int64_t sequences = std::ssize(round.drafts);
  const std::optional<double> for_step = step_times_.seconds_a_unit(sequences, round.count, steps_);
  double seconds = for_step.value_or(1) * step_units(sequences, round.count);
  if (for_step && round.by_model > 0) {
    seconds += drafter_times_.seconds_a_unit(round.by_model, round.model_drafts, steps_).value_or(0) *
               drafter_units(round.by_model, round.model_drafts);
  }
  return round.tokens / seconds;
}

void Proposer::record_outcome(const Drafts& drafts, int accepted) {
  if (drafts.source < DraftSource::grammar) return;
  for (int index = 0; index < std::min(drafts.count, accepted + 1); ++index)
    rates_.record(drafts.source, index, index < accepted);
}

void Proposer::record_step(int64_t sequences, int64_t drafts, double seconds) {
  step_times_.record(sequences, drafts, seconds / step_units(sequences, drafts), ++steps_);
  if (drafts > 0) return;
  rates_.fade(DraftSource::model);
  rates_.fade(DraftSource::grammar);
}

void Proposer::record_drafter_step(int64_t sequences, int64_t drafts_each, double seconds) {
  drafter_times_.record(sequences, drafts_each, seconds / drafter_units(sequences, drafts_each), steps_);
}

}  // namespace tonic
