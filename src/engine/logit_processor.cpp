#include "engine/logit_processor.h"

#include <cmath>
#include <utility>

namespace tonic {

LogitProcessor::LogitProcessor(const Request& request, std::span<const int32_t> prompt, int64_t vocabulary)
    : sampling_(request.sampling), tokens_before_stop_(request.min_tokens) {
  for (const int32_t token : request.stop_tokens) {
    if (token >= 0 && token < vocabulary) edit_of(token);
  }
  stop_edits_ = edits_.size();
  for (const auto [token, bias] : request.logit_bias) edit_of(token).offset += bias;
  if (sampling_.repetition_penalty != 1) {
    for (const int32_t token : prompt) edit_of(token).penalty = sampling_.repetition_penalty;
  }
  if (request.grammar) matcher_.emplace(request.grammar, request.stop_tokens);
}

LogitEdit& LogitProcessor::edit_of(int32_t token) {
  const auto [found, is_new] = histories_.try_emplace(token, History{edits_.size()});
  if (is_new) edits_.push_back({token});
  return edits_[found->second.edit];
}

void LogitProcessor::add_to(Step& step) {
  step.adjustments.resize(step.controls.size());
  LogitControls& controls = step.adjustments.back();

  controls.first_edit = static_cast<int32_t>(step.edits.size());
  step.edits.insert(step.edits.end(), edits_.begin(), edits_.end());
  controls.edits = static_cast<int32_t>(edits_.size());
  if (tokens_before_stop_ > supposed_) {
    constexpr float kLastResort = -1e30F;  // Finite, in case a grammar allows nothing but a stop token.
    for (LogitEdit& edit : std::span(step.edits).subspan(controls.first_edit, stop_edits_))
      edit.offset = kLastResort;
  }

  // After the temperature, p / p_best = e^(-gap / temperature).
  if (sampling_.min_p > 0) controls.max_gap = sampling_.temperature * std::abs(std::log(sampling_.min_p));

  if (matcher_) {
    const TokenMask& mask = matcher_->allowed();
    controls.mask = static_cast<int32_t>(step.masks.size() / mask.size());
    step.masks.insert(step.masks.end(), mask.begin(), mask.end());
  }
}

int64_t LogitProcessor::prepare() {
  return matcher_ ? matcher_->prepare() + std::exchange(draft_work_, 0) : 0;
}

bool LogitProcessor::has_penalties() const {
  return sampling_.repetition_penalty != 1 || sampling_.presence_penalty != 0 ||
         sampling_.frequency_penalty != 0;
}

void LogitProcessor::penalise(int32_t token) {
  LogitEdit& edit = edit_of(token);
  edit.penalty = sampling_.repetition_penalty;
  edit.offset -= sampling_.frequency_penalty;
  if (!std::exchange(histories_.at(token).in_reply, true)) edit.offset -= sampling_.presence_penalty;
}

bool LogitProcessor::accept(int32_t token) {
  --tokens_before_stop_;
  if (has_penalties()) penalise(token);
  return !matcher_ || matcher_->accept(token);
}

bool LogitProcessor::suppose(int32_t token) {
  if (matcher_ && !matcher_->suppose(token, draft_work_)) return false;
  ++supposed_;
  if (!has_penalties()) return true;
  const auto found = histories_.find(token);
  undos_.push_back(found == histories_.end() ? Undo{token}
                                             : Undo{token, found->second, edits_[found->second.edit]});
  penalise(token);
  return true;
}

void LogitProcessor::retract() {
  supposed_ = 0;
  for (; !undos_.empty(); undos_.pop_back()) {
    const auto& [token, history, edit] = undos_.back();
    if (history) {
      histories_[token] = *history;
      edits_[history->edit] = edit;
    } else {
      histories_.erase(token);
      edits_.pop_back();
    }
  }
  if (matcher_) matcher_->retract();
}

int LogitProcessor::forced_tokens(std::span<int32_t> drafts) {
  if (!matcher_) return 0;
  int count = 0;
  for (std::optional<int32_t> token; count < std::ssize(drafts) && (token = matcher_->forced_token());) {
    if (!matcher_->suppose(*token, draft_work_)) break;
    drafts[count++] = *token;
  }
  matcher_->retract();
  return count;
}

}  // namespace tonic
